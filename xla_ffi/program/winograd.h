// 3 x 3 convolutions at stride 1 by Winograd's F(4 x 4, 3 x 3), with exact integer sums.
//
// It needs a quarter of the multiplications, but in int16, which is slower than int8. Transformed
// weights have eight times the bytes, so they are never kept. Each block of patches makes a few at
// a time in L1, which costs as much as three or four more patches, so small maps do not gain.
#pragma once

#include <optional>

#include "program/by_pixels.h"

namespace jaxint8 {

// How many patches of an image are taken at once, or nothing if the direct product is about as
// fast. The input is codes, and has one group.
std::optional<int64_t> ChooseWinogradBlock(Backend backend, const Window& window, int64_t channels,
                                           int64_t features, int threads);

// The same choice for any stage. It also declines weights whose sums could be too large to be
// exact.
std::optional<int64_t> ChooseWinogradBlock(Backend backend, const Stage& stage,
                                           const HeadInput& input, int threads);

// Runs a stage as RunByPixels does, with `block` patches at a time.
void RunByWinograd(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                   const HeadInput& input, int64_t block, Team& team);

}  // namespace jaxint8
