// Decides whether one calibrated range serves a whole image.
//
// The range suits an image that lies within it, that is not much fainter or smoother than the
// calibration's images, and that has no faint region. The last two are judged on a fixed sample of
// the image's codes. jaxint8/_numerics/usual_range.py has the same rule.
#pragma once

#include <cstdint>
#include <vector>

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
  const Window& window;
  int64_t channels;
  RowScale scale;
};

// What the samples in some parts of an image show. A sample is two neighbouring pixels.
struct Tally {
  int64_t detail = 0, faint = 0;  // Detail is counted only until there is enough.
  // Pixels whose neighbour lay in another part: twice the sample's number plus the side, and codes.
  std::vector<int32_t> loose;
  std::vector<uint8_t> loose_codes;

  void Add(const Tally& other);
};

class Samples {
 public:
  Samples(const UsualRange& usual, const ImageCodes& image);
  // `codes` are those of the pixels [first, end). Give it each pixel once.
  void Add(const uint8_t* codes, int64_t first, int64_t end, Tally& tally) const;

  static constexpr int64_t kMost = 128;

 private:
  const UsualRange usual_;
  const ImageCodes image_;
  const int64_t count_;
  int64_t pixels_[kMost][2];    // Or -1 in the margins.
  std::vector<uint8_t> zeros_;  // A pixel of those.
};

// `extent` is that of the values, before they were rounded and clipped. This looks at nothing else.
bool Holds(const UsualRange& usual, Extent extent);

bool Suits(const UsualRange& usual, const ImageCodes& image, Extent extent, const Tally& tally);
bool Suits(const UsualRange& usual, const ImageCodes& image, Extent extent, const uint8_t* codes);

}  // namespace jaxint8
