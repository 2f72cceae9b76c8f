// Which of our kernels this CPU can run, and which of them JAXINT8_ISA allows.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace jaxint8 {

struct Isa {
  const Kernels* kernels = nullptr;
  bool runs = false;
  // Whether the kernels multiply bfloat16 pairs, at twice float32's rate.
  bool fast_bfloat16 = false;
  double lead = 1;  // How much faster our tile is than oneDNN's of the same instructions.
};

// Returns the usable ISAs, best first. Throws if JAXINT8_ISA names nothing in this build.
std::vector<Isa> AllowedIsas();

}  // namespace jaxint8
