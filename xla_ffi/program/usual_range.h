// The run-time check of a convolution's usual range, which is its checked static range. It decides
// whether that one calibrated range serves a whole image.
//
// The range suits an image that lies within it, whose contrast is not much lower than that of the
// calibration's images, and that has no region of low magnitude. The code calls contrast `detail`,
// and a pixel of low magnitude `faint`. Both are judged on a fixed sample of the image's codes
// (uint8 activations). jaxint8/_numerics/usual_range.py has the same rule.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/kernels.h"
#include "program/window.h"

namespace jaxint8 {

// A calibrated range and the limits of its check, in the units of the smoothed input. Format
// version 2 has only the first two fields, and the rest are 0.
struct UsualRange {
  float low, high;
  float least_detail;  // The least mean absolute difference between neighbouring pixels.
  float faint_peak;    // A pixel is faint if all of its magnitudes are smaller.
};

// The shape and scale of a quantized image. It is judged with the window's margins of zeros around
// it, as calibration saw it.
struct ImageCodes {
  const Window& window;
  int64_t channels;
  RowScale scale;
};

// What the samples in some parts of an image show. A sample is two neighbouring pixels.
struct Tally {
  int64_t detail = 0, faint = 0;  // Detail is counted only until there is enough.
  // The sampled pixels whose neighbour lay in another part. Each has an entry of twice the sample's
  // number plus its side, and its codes in `loose_codes`.
  std::vector<int32_t> loose;
  std::vector<uint8_t> loose_codes;

  void Add(const Tally& other);
};

class Samples {
 public:
  Samples(const UsualRange& usual, const ImageCodes& image);
  // Tallies the samples among pixels [first, end), which `codes` holds. Give it each pixel once.
  void Add(const uint8_t* codes, int64_t first, int64_t end, Tally& tally) const;

  static constexpr int64_t kMost = 128;

 private:
  const UsualRange usual_;
  const ImageCodes image_;
  const int64_t count_;
  int64_t pixels_[kMost][2];    // Each sample's two pixels, or -1 for one in the margins.
  std::vector<uint8_t> zeros_;  // The codes of a pixel in the margins.
};

// The part of the check that needs only `extent`, the range of the values before they were rounded
// and clipped.
bool Holds(const UsualRange& usual, Extent extent);

bool Suits(const UsualRange& usual, const ImageCodes& image, Extent extent, const Tally& tally);
bool Suits(const UsualRange& usual, const ImageCodes& image, Extent extent, const uint8_t* codes);

}  // namespace jaxint8
