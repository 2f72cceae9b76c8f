// u8 x s8 -> s32 tiles on oneDNN, one thread for each tile, on weights that are already packed.
//
// Only this plain product is asked of oneDNN. Per-row scales, post-ops and zero points send some
// CPUs to a reference kernel, and its INT8 RNN shares one scale between x and h.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/kernels.h"

namespace jaxint8::onednn {

// The primitive that suits this CPU, and the operands for which it is not exact.
struct Route {
  std::string implementation;
  int64_t panel_width;
  bool saturates;  // Adds pairs of products in int16.
  bool rounds;     // Passes its sums through float32.
  TileTraits tile;
  int64_t fewest_rows;  // Below this, its density gains nothing.
};

// From its implementation and whether it saturates.
void SetTraits(Route& route);

// Empty in a build without oneDNN.
std::string Version();

// The best instructions that ONEDNN_MAX_CPU_ISA allows. Our own kernels obey it too.
enum class IsaLimit { kBelowAvx2, kAvx2, kAvx512, kNone };
IsaLimit AllowedIsa();

// Found on first use, by checking each candidate against an exact product.
const std::optional<Route>& FindRoute();

void Multiply(const Int8Tile& tile);

// How many primitives are cached, and how many were ever built.
struct CacheCounts {
  int64_t held, built;
};
CacheCounts CountPrimitives();

}  // namespace jaxint8::onednn
