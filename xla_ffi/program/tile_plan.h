// How a stage that reads windows is cut into tiles, and how those get at their windows.
#pragma once

#include "program/stage.h"

namespace jaxint8 {

// The input of a stage's head: `codes` (uint8 activations) with their `scale`, or else `floats`.
struct HeadInput {
  const uint8_t* codes;
  RowScale scale;
  RowOperand floats;
};

// Whether the stage reads its codes in depth order, as packed weights are: see gemm/weights.h.
bool ReadsInDepthOrder(const Stage& stage);

// Whether dense rows of codes are multiplied inside their epilogue, and not by an engine's tile.
bool IsThinProduct(Backend backend, int64_t depth, int64_t columns);

// Chooses an INT8 convolution's engine and tile size. Without `has_codes` it reads floats, and
// gives each window a dynamic range.
Tiling ChooseConvolutionTiling(Backend backend, const Window& window, int64_t channels,
                               int64_t features, int64_t groups, bool has_codes, int threads,
                               bool pads_with_zeros = true);

enum class Access { kDirect, kTable, kTableOfLines, kBand, kGathered };

// The tile of a block of pixels and a strip of channels. Its sums are `stride` apart.
struct PixelTile : Area {
  int64_t block, stride;
};

struct TilePlan {
  // `weights` are the stage's own, or stand for them.
  TilePlan(const Finisher& finisher, const Weights& weights, const HeadInput& input, int64_t items,
           Backend backend, int threads);

  int64_t Blocks() const { return CeilDiv(pixels, tiling.rows); }
  int64_t Strips() const { return CeilDiv(features, tiling.columns); }
  PixelTile TileAt(int64_t block, int64_t strip) const {
    const int64_t row = block * tiling.rows, column = strip * tiling.columns;
    const int64_t columns = std::min(tiling.columns, features - column);
    return {
        {row, std::min(tiling.rows, pixels - row), column, columns}, block, RoundUp(columns, 16)};
  }

  bool RangesEachWindow() const { return weights.panels && !input.codes; }
  // Whether each group of a window has its own scale. The epilogue knows one scale for each row, so
  // these sums become floats before it.
  bool ScalesEachGroup() const { return RangesEachWindow() && stage.groups > 1; }

  const Stage& stage;
  const Weights& weights;
  const HeadInput input;
  const Window window;  // Several items are one image, with a new outer axis.
  const int64_t pixels, taps, channels, features, element_bytes, row_bytes;
  Tiling tiling;
  Access access;
  bool is_thin;  // Whether the epilogue multiplies too.
};

}  // namespace jaxint8
