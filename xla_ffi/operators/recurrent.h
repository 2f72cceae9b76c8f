// The time loop of the LSTM and the GRU.
//
// Inputs are projected for many steps at once, in chunks of bounded size. Each step is then one
// product, with the gate maths applied to each tile as it comes out. As in Flax, every step runs
// whatever the lengths: they only set the reversed order and the carry that is returned. As in
// Keras, a step that a mask leaves out keeps the state, and outputs the h that it kept.
#pragma once

#include "operators/product.h"

namespace jaxint8 {

enum class Cell { kLstm, kGru };

constexpr int64_t GateCount(Cell cell) { return cell == Cell::kLstm ? 4 : 3; }

struct Recurrence {
  Cell cell;
  Product input, hidden;  // Biases are in Flax's order: all of one gate, then the next.
  int64_t batch, steps, units;
  bool time_major, reverse, keep_order;
  const float* x;
  const int32_t* lengths;  // Or null.
  const float* initial_h;
  const float* initial_c;  // LSTM only, like final_c.
  float* y;
  float* final_h;
  float* final_c;
  const int32_t* mask = nullptr;  // [batch][steps] in any layout of x. 0 leaves a step out.
  bool resets_first = false;      // Whether a GRU's reset gate scales h, not its product.
  bool update_writes = false;     // Whether a GRU's update gate weighs the candidate, not h.
};

void Recur(const Recurrence& recurrence, Backend backend, Pool& pool);

}  // namespace jaxint8
