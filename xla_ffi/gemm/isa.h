// Which of our kernels this CPU can run, and which of them JAXINT8_ISA allows.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace jaxint8 {

struct Isa {
  const Kernels* kernels = nullptr;
  bool runs = false;
  bool fast_bfloat16 = false;  // Whether the kernels multiply pairs of them, at twice float's rate.
  double lead = 1;  // How much faster our tile is than oneDNN's of the same instructions.
};

// Those that run, from the best down. Throws if JAXINT8_ISA names nothing in this build.
std::vector<Isa> AllowedIsas();

}  // namespace jaxint8
