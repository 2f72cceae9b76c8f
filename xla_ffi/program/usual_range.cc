#include "program/usual_range.h"

#include <algorithm>
#include <cstdlib>

namespace jaxint8 {
namespace {

constexpr int64_t kSampledCodes = 4096, kFewestSamples = 16, kFirstLook = 64;
// The least share of the range that an image must span, if `least_detail` is unknown.
constexpr float kLeastUse = 0.25f;

// Returns a sample's first pixel. Multiples of the golden ratio spread evenly, and line up with no
// image's rows.
int64_t SampledPixel(uint32_t sample, int64_t samples, int64_t pairs) {
  return samples == pairs ? sample : uint64_t{sample * 2654435769u} * pairs >> 32;
}

int64_t PixelsWithMargins(const Window& window) {
  int64_t pixels = 1;
  for (const WindowAxis& a : window.axes) pixels *= a.margin_before + a.size + a.margin_after;
  return pixels;
}

int64_t SampleCount(const ImageCodes& image) {
  return std::min(PixelsWithMargins(image.window) - 1,
                  std::clamp(kSampledCodes / image.channels, kFewestSamples, Samples::kMost));
}

// Turns a pixel's index with the margins into its index without, or -1 if it lies in them.
int64_t WithoutMargins(const Window& window, uint32_t pixel) {
  int64_t own = 0, stride = 1;
  for (auto axis = window.axes.rbegin(); axis != window.axes.rend(); ++axis) {
    const uint32_t size = axis->margin_before + axis->size + axis->margin_after;
    const int64_t at = pixel % size - axis->margin_before;
    if (at < 0 || at >= axis->size) return -1;
    own += at * stride, stride *= axis->size, pixel /= size;
  }
  return own;
}

bool HasDetail(const UsualRange& usual, const ImageCodes& image, int64_t samples, int64_t detail) {
  return detail * image.scale.scale >= usual.least_detail * (samples * image.channels);
}

// Adds one sample, a pixel and its neighbour, to the tally. Each of the two counts stops once its
// answer is certain.
void Count(const UsualRange& usual, const ImageCodes& image, int64_t samples, const uint8_t* own,
           const uint8_t* next, Tally& tally) {
  const int64_t channels = image.channels;
  if (!HasDetail(usual, image, samples, tally.detail)) {
    uint32_t differences = 0;
    for (int64_t n = 0; n < channels; ++n) differences += std::abs(own[n] - next[n]);
    tally.detail += differences;
  }
  const auto is_faint = [&](const uint8_t* codes, int64_t count) {
    uint8_t least = 255, most = 0;
    for (int64_t n = 0; n < count; ++n)
      least = std::min(least, codes[n]), most = std::max(most, codes[n]);
    const int32_t peak = std::max(most - image.scale.zero_point, image.scale.zero_point - least);
    return peak * image.scale.scale < usual.faint_peak;
  };
  tally.faint += (channels <= kFirstLook || is_faint(own, kFirstLook)) && is_faint(own, channels);
}

}  // namespace

bool Holds(const UsualRange& usual, Extent extent) {
  const float low = std::min(usual.low, 0.0f), high = std::max(usual.high, 0.0f);
  const bool is_used =
      usual.least_detail > 0 || extent.high - extent.low >= kLeastUse * (high - low);
  return extent.low >= low && extent.high <= high && is_used;
}

void Tally::Add(const Tally& other) {
  detail += other.detail, faint += other.faint;
  loose.insert(loose.end(), other.loose.begin(), other.loose.end());
  loose_codes.insert(loose_codes.end(), other.loose_codes.begin(), other.loose_codes.end());
}

Samples::Samples(const UsualRange& usual, const ImageCodes& image)
    : usual_(usual), image_(image), count_(SampleCount(image)) {
  const int64_t pixels = PixelsWithMargins(image.window);
  const bool has_margins = pixels > image.window.Inputs();
  if (has_margins) zeros_.assign(image.channels, image.scale.zero_point);
  for (int64_t sample = 0; sample < count_; ++sample) {
    for (int side = 0; side < 2; ++side) {
      const int64_t pixel = SampledPixel(sample, count_, pixels - 1) + side;
      pixels_[sample][side] = has_margins ? WithoutMargins(image.window, pixel) : pixel;
    }
  }
}

void Samples::Add(const uint8_t* codes, int64_t first, int64_t end, Tally& tally) const {
  const int64_t channels = image_.channels;
  const auto is_here = [&](int64_t pixel) { return pixel >= first && pixel < end; };
  const auto codes_of = [&](int64_t pixel) {
    return pixel < 0 ? zeros_.data() : codes + (pixel - first) * channels;
  };
  for (int64_t i = 0; first == 0 && end == image_.window.Inputs() && i < 2 * count_; ++i) {
    // Other threads wrote many of a whole image's.
    const uint8_t* const own = codes_of(pixels_[i / 2][i % 2]);
    for (int64_t at = 0; at < channels; at += 64) __builtin_prefetch(own + at);
  }
  for (int64_t sample = 0; sample < count_; ++sample) {
    const auto [own, next] = pixels_[sample];
    // One in the margins goes with its neighbour, and two go with the image's first pixel.
    const bool has_own = is_here(own < 0 ? std::max<int64_t>(next, 0) : own);
    const bool has_next = next < 0 ? has_own : is_here(next);
    if (has_own && has_next) {
      Count(usual_, image_, count_, codes_of(own), codes_of(next), tally);
    } else if (has_own || has_next) {
      const uint8_t* const pixel = codes_of(pixels_[sample][has_next]);
      tally.loose.push_back(2 * sample + has_next);
      tally.loose_codes.insert(tally.loose_codes.end(), pixel, pixel + channels);
    }
  }
}

bool Suits(const UsualRange& usual, const ImageCodes& image, Extent extent, const Tally& tally) {
  const int64_t samples = SampleCount(image);
  Tally all{tally.detail, tally.faint, {}, {}};
  const std::vector<int32_t>& loose = tally.loose;
  for (size_t own = 0; own < loose.size(); ++own) {
    const size_t next = std::find(loose.begin(), loose.end(), loose[own] + 1) - loose.begin();
    if (loose[own] % 2 || next == loose.size()) continue;
    const uint8_t* const codes = tally.loose_codes.data();
    Count(usual, image, samples, codes + own * image.channels, codes + next * image.channels, all);
  }
  // A few faint pixels are chance.
  return Holds(usual, extent) && HasDetail(usual, image, samples, all.detail) &&
         all.faint <= 1 + samples / 32;
}

bool Suits(const UsualRange& usual, const ImageCodes& image, Extent extent, const uint8_t* codes) {
  if (!Holds(usual, extent)) return false;
  Tally tally;
  Samples(usual, image).Add(codes, 0, image.window.Inputs(), tally);
  return Suits(usual, image, extent, tally);
}

}  // namespace jaxint8
