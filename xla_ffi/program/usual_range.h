// Decides whether one calibrated range serves a whole image.
//
// The range suits an image that lies within it, that is not much fainter or smoother than the
// calibration's images, and that has no faint region. The last two are judged on a fixed sample of
// the image's codes. jaxint8/_numerics/usual_range.py has the same rule.
#pragma once

#include <cstdint>

#include "kernels/kernels.h"
#include "program/window.h"

namespace jaxint8 {

// In the units of the smoothed input. Format version 2 has only the first two, and the rest are 0.
struct UsualRange {
  float low, high;
  float least_detail;  // Of the mean difference between neighbouring pixels.
  float faint_peak;    // A pixel is faint if all of its values are smaller.
};

// The image is judged with the window's margins of zeros around it, as calibration saw it.
struct ImageCodes {
  const uint8_t* codes;
  const Window& window;
  int64_t channels;
  RowScale scale;
  Extent extent;  // Of the values, before they were rounded and clipped.
};

bool Suits(const UsualRange& usual, const ImageCodes& image);

}  // namespace jaxint8
