// The kernels, engines and cache size of this CPU, which are detected once.
#pragma once

#include <cstdint>

#include "gemm/engine.h"
#include "kernels/kernels.h"

namespace jaxint8 {

struct Machine {
  const Kernels* kernels = nullptr;  // Null where there is no tuned path.
  const Engine* native = nullptr;    // Null where `kernels` is.
  const Engine* onednn = nullptr;    // Null without a oneDNN primitive that passed its check.
  int64_t panel_width = 0;           // The columns in a panel of weights, for both engines.
  int64_t l2_bytes = 0;
  bool fast_bfloat16 = false;  // See Isa::fast_bfloat16.
};

const Machine& ThisMachine();

// Multiply-adds a second that our INT8 tile reaches on one core, with its operands in L1.
double MeasurePeak();

}  // namespace jaxint8
