// u8 x s8 -> s32 tiles on oneDNN, one thread for each tile, on weights that are already packed.
//
// Only integer sums are asked of oneDNN, of a product or of a convolution. Per-row scales and zero
// points send some CPUs to a reference kernel, and its INT8 RNN shares one scale between x and h.
// On AVX2 its uint8 outputs are no faster than sums and our epilogue, and round differently.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "gemm/band.h"
#include "kernels/kernels.h"

namespace jaxint8::onednn {

// The primitive that suits this CPU, and the operands for which it is not exact.
struct Route {
  std::string implementation;
  int64_t panel_width;
  bool saturates;                   // Whether it adds pairs of products in int16.
  bool rounds;                      // Whether it passes its sums through float32.
  std::string band_implementation;  // The name of the convolution for bands, or empty if none.
};

// Returns oneDNN's version, or "" in a build without it.
std::string Version();

// The best instructions that ONEDNN_MAX_CPU_ISA allows. Our own kernels obey it too.
enum class IsaLimit { kBelowAvx2, kAvx2, kAvx512, kNone };
IsaLimit AllowedIsa();

// Returns this CPU's route, if any. The first call checks each candidate against an exact product.
const std::optional<Route>& FindRoute();

// These implement the methods of the same names in Engine.
bool Takes(const Int8Tile& tile, const Band& band);
std::string Prepare(const Int8Tile& tile, const Band* band);
void Run(const Int8Tile& tile, const Band* band);

// How many primitives are cached, and how many were ever built.
struct CacheCounts {
  int64_t held, built;
};
CacheCounts CountPrimitives();

}  // namespace jaxint8::onednn
