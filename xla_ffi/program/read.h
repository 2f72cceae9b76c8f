// Reads a program from its attribute, which jaxint8/_program/encode.py writes. It has three lists,
// each after its length: the buffers, the products and the stages. The operands are the arrays
// that buffers name by number, and then those of each product in turn.
#pragma once

#include "base/numbers.h"
#include "program/program.h"

namespace jaxint8 {

// Stands in place of a product's number if the weights stay in float. Their buffer follows it.
constexpr int32_t kStoredProduct = -1;

struct Argument {
  void* data;
  std::optional<Type> type;   // Empty for a dtype that no buffer can have.
  int64_t rank, items, size;  // `items` is the first axis and `size` the last.
};

// The operands and the results of a call. Asking for one that it lacks throws.
class Arguments {
 public:
  virtual Argument NextArray(const char* name) = 0;
  virtual Product NextProduct(WeightShape shape, bool depthwise) = 0;
  virtual Argument Result(int64_t number) = 0;

 protected:
  ~Arguments() = default;
};

// Runs the program in `numbers`, and throws if it does not fit its arguments. A thread reads and
// checks a program once, and on later calls only the arguments.
void ReadAndRunProgram(Numbers numbers, Arguments& arguments, Backend backend, Pool& pool);

}  // namespace jaxint8
