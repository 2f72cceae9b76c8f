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

// Each target's extent is widened by what the stage makes. See Finisher for `kept`.
void RunByPixels(const Stage& stage, const Frame& frame, const HeadInput& input,
                 const std::vector<CodeTarget>& targets, float* kept, Backend backend, Team& team);

}  // namespace jaxint8
