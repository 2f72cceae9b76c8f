// What this process can run, found once.
#pragma once

#include <cstdint>

#include "gemm/engine.h"
#include "kernels/kernels.h"

namespace jaxint8 {

struct Machine {
  const Kernels* kernels = nullptr;  // Null where there is no tuned path.
  const Engine* native = nullptr;    // Likewise.
  const Engine* onednn = nullptr;    // Null without a oneDNN primitive that passed its check.
  int64_t panel_width = 0;           // Of the weights, for both engines.
  int64_t l2_bytes = 0;
  bool fast_bfloat16 = false;  // As in Isa.
};

const Machine& ThisMachine();

// Multiply-adds a second that our INT8 tile reaches on one core, with its operands in L1.
double MeasurePeak();

}  // namespace jaxint8
