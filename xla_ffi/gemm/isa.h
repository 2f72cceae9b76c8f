// Which of our kernels this CPU can run, and which of them JAXINT8_ISA allows.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace jaxint8 {

// From the best down. Throws if JAXINT8_ISA names nothing in this build.
std::vector<const Kernels*> AllowedKernels();

}  // namespace jaxint8
