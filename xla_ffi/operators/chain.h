// A chain of products and the row-wise work around them, in one call.
//
// Everything between two attentions treats each row alone. So a block of rows goes through the
// whole chain while it is in cache, and threads that have blocks of their own never meet. With few
// rows, the threads share the columns of each product instead.
#pragma once

#include <vector>

#include "operators/product.h"

namespace jaxint8 {

// Where the steps read and write: `width` floats for each row.
struct Slot {
  // jaxint8/_fusion/chain_call.py numbers these too.
  enum class Kind : int32_t {
    kInput,
    kOutput,
    kShared,    // An input that is the same for every row.
    kConstant,  // One number.
    kBlock,     // Scratch.
    kPassing,   // Scratch that no product comes between, so that a few rows of it are enough.
  };
  Kind kind;
  int64_t width;
  float* data = nullptr;  // Of an input or an output.
  float constant = 0;
};

// Either out = activation(a x product) + b, or out = operation(a from column `offset` on, b).
struct Step {
  static constexpr int32_t kAbsent = -1;
  int32_t product;  // An index, or kAbsent.
  RowOperation operation;
  Activation activation;
  int32_t out, a, b;  // Slots. `b` may be kAbsent.
  int64_t offset;
};

struct Chain {
  int64_t rows;
  std::vector<Slot> slots;
  std::vector<Step> steps;
  std::vector<Product> products;
};

// Throws unless every step stays within its slots.
void CheckStep(const Chain& chain, const Step& step);

void RunChain(const Chain& chain, Backend backend, Pool& pool);

}  // namespace jaxint8
