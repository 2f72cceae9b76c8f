// Makes each pixel a weighted sum of a few others, as resizing, padding, cropping and flipping do.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "program/window.h"

namespace jaxint8 {

// An input pixel's number is the sum of an offset from each axis, and its weight their product.
struct ResampledAxis {
  int64_t outputs = 0, taps = 0;
  std::vector<int32_t> offsets;  // [output][tap], and negative for the padding.
  std::vector<float> weights;
};

struct Resampling {
  std::array<ResampledAxis, 2> axes;

  int64_t Outputs() const { return axes[0].outputs * axes[1].outputs; }
  int64_t Taps() const { return axes[0].taps * axes[1].taps; }
  // Throws unless the resampling stays within an image of `inputs` pixels.
  void Check(int64_t inputs) const;
};

// As FindPixels, with weights[tap][i] beside the table. Outputs go on from one image to the next.
void FindSamples(const Resampling& resampling, const Pixels& images, int64_t inputs, int64_t first,
                 int64_t count, const char** table, float* weights);

}  // namespace jaxint8
