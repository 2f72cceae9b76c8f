// One step of a network on one image, cut into tiles of pixels by channels.
#pragma once

#include <vector>

#include "operators/network.h"

namespace jaxint8 {

struct StepArrays {
  const uint8_t* codes;  // Of the input, or null.
  RowScale scale;        // Of those.
  const float* floats;   // The input, if it has no codes.
  const float *residual, *gates;
  float* out;  // Or null.
};

// Whether the step reads its codes in depth order.
bool ReadsInDepthOrder(const NetworkStep& step);

// Each output's extent is widened by what the step makes.
void RunStep(const NetworkStep& step, const StepArrays& arrays,
             const std::vector<CodeOutput>& outputs, Backend backend, Team& team);

void QuantizePixels(const float* floats, int64_t pixels, int64_t channels, CodeOutput output,
                    Team& team);

}  // namespace jaxint8
