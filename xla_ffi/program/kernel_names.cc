#include "program/kernel_names.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/require.h"
#include "gemm/machine.h"
#include "program/bands.h"
#include "program/by_pixels.h"
#include "program/winograd.h"

namespace jaxint8 {
namespace {

void Check(ProductShape shape) {
  Require(ThisMachine().kernels, "this CPU has no tuned kernels");
  Require(std::min({shape.rows, shape.depth, shape.columns}) > 0 && shape.depth <= kMostDepth &&
              std::max(shape.rows, shape.columns) <= INT32_MAX,
          "no kernel takes a product of ", shape.rows, " x ", shape.depth, " x ", shape.columns);
}

// Names the kernel of the first tile.
std::string NameOf(const Tiling& tiling, ProductShape shape, const Band* band = nullptr) {
  Int8Tile tile{};
  tile.panel_width = ThisMachine().panel_width;
  tile.rows = std::min(tiling.rows, shape.rows);
  tile.depth = RoundUp(shape.depth, 8);
  tile.columns = RoundUp(std::min(tiling.columns, shape.columns), 16);
  return tiling.engine->traits.name + " " + tiling.engine->Prepare(tile, band);
}

}  // namespace

std::string KernelOfProduct(Backend backend, ProductShape shape, bool in_blocks, int threads) {
  Check(shape);
  int sharers = ChooseThreads(backend, shape, threads);
  if (in_blocks) {
    const RowSplit split = ChooseRowSplit(backend, {shape}, threads);
    shape.rows = split.block_rows, sharers = split.by_rows ? 1 : split.threads;
  }
  return NameOf(ChooseTiling(backend, shape, 64, sharers), shape);
}

std::string KernelOfConvolution(Backend backend, const Window& window, int64_t channels,
                                int64_t features, int64_t groups, bool has_codes, int threads) {
  window.Check();
  Require(groups > 0 && threads > 0 && channels > 0 && channels <= INT32_MAX,
          "a convolution needs channels, groups and threads");
  const ProductShape shape{window.Outputs(), window.Taps() * (channels / groups), features};
  Check(shape);
  if (has_codes && groups == 1 &&
      ChooseWinogradBlock(backend, window, channels, features, threads)) {
    const Engine::Traits& own = ThisMachine().native->traits;
    return own.name + " " + own.kernel + " winograd";
  }
  const bool has_dense_rows = window.IsPointwise() || channels % 8 != 0;
  if (has_codes && groups == 1 && has_dense_rows &&
      IsThinProduct(backend, RoundUp(shape.depth, 8), features)) {
    backend = Backend::kNative;
  }
  const Tiling tiling =
      ChooseConvolutionTiling(backend, window, channels, features, groups, has_codes, threads);
  if (!tiling.in_bands) return NameOf(tiling, shape);
  const Band band = Bands(window, channels, /*pads_with_zeros=*/true).Of(0, tiling.rows);
  return NameOf(tiling, shape, &band);
}

}  // namespace jaxint8
