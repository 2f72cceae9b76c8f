// The arguments of the float steps between products, and the entries of their table.
#pragma once

#include <cstdint>

#include "kernels/jobs/products.h"

namespace jaxint8 {

// An operand of a RowJob. A stride of 0 gives every row the same values. `repeats` gives every
// column the row's one value.
struct RowOperand {
  const float* data;
  int64_t stride;
  bool repeats;
};

// out[to + i * to_step] = operand[from + i * from_step], for each i below `count`.
struct ChannelRun {
  int32_t count, to, to_step, from, from_step;
};

// out = operation(operands). An element-wise one may overwrite an operand of its own layout.
struct RowJob {
  RowOperand operands[3];
  int64_t rows, columns;
  float* out;
  int64_t out_stride;
  int64_t operand_columns = 0;  // The operand's width, if the operation changes it.
  const ChannelRun *runs = nullptr, *runs_end = nullptr;  // The channels to copy, for Reach::kTake.
};

// What one value of a result depends on.
enum class Reach {
  kElement,
  kPixel,   // Neighbouring channels become one.
  kRepeat,  // One channel becomes several.
  kTake,    // Each channel is any one of the operand's.
  kItem     // All the rows are combined into the second operand, which gives one row.
};

// An entry of the table in kernels/operations.h.
struct Operation {
  const char* name;
  int32_t code;  // A hash of the name, so that an exported program outlives changes to the table.
  int operands;
  Reach reach;
  void (*run)(const RowJob&);
  Activation activation = Activation::kNone;  // Set if an epilogue has the operation built in.
};

// Converts rows between float32 and a 16-bit float type. The 16-bit rows' strides count elements.
struct HalfKernels {
  void (*widen)(const RowJob&);
  void (*narrow)(const RowJob&);
};

}  // namespace jaxint8
