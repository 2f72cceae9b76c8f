// The schedule of a stage that reads windows: tiles of pixels by channels, which threads share.
#pragma once

#include "program/stage.h"

namespace jaxint8 {

// A head reads one or the other.
struct HeadInput {
  const uint8_t* codes;
  RowScale scale;
  RowOperand floats;
};

// Whether the stage reads its codes in depth order.
bool ReadsInDepthOrder(const Stage& stage);

// Of an INT8 convolution. Without `has_codes` it reads floats, and ranges each window.
Tiling ChooseConvolutionTiling(Backend backend, const Window& window, int64_t channels,
                               int64_t features, int64_t groups, bool has_codes, int threads);

// `follower` is null, or finishes a copy that reads what `finisher` stores. The extents of their
// targets are widened.
void RunByPixels(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                 const HeadInput& input, Backend backend, Team& team);

}  // namespace jaxint8
