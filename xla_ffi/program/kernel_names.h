// Names the kernel that would run a layer, for the report. It uses the same choices as a real call.
//
// A name is the engine's and then its kernel's, as in "native avx2". Bad sizes throw.
#pragma once

#include <string>

#include "gemm/select.h"
#include "program/window.h"

namespace jaxint8 {

// With `in_blocks`, the product is part of a program or a recurrent layer, which take a few rows at
// a time.
std::string KernelOfProduct(Backend backend, ProductShape shape, bool in_blocks, int threads);

// The arguments are those of ChooseConvolutionTiling.
std::string KernelOfConvolution(Backend backend, const Window& window, int64_t channels,
                                int64_t features, int64_t groups, bool has_codes, int threads);

}  // namespace jaxint8
