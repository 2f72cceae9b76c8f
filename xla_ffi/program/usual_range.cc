#include "program/usual_range.h"

#include <algorithm>
#include <cstdlib>

#include "base/scratch.h"

namespace jaxint8 {
namespace {

constexpr int64_t kSampledCodes = 4096, kFewestSamples = 16, kMostSamples = 128;
constexpr float kLeastUse = 0.25f;  // Of the range, where no least detail is known.

// Multiples of the golden ratio spread evenly, and line up with no image's rows.
int64_t SampledPixel(uint32_t sample, int64_t samples, int64_t pairs) {
  return samples == pairs ? sample : uint64_t{sample * 2654435769u} * pairs >> 32;
}

// Null in the margins.
const uint8_t* PixelWithMargins(const ImageCodes& image, uint32_t pixel) {
  int64_t offset = 0, stride = image.channels;
  for (auto axis = image.window.axes.rbegin(); axis != image.window.axes.rend(); ++axis) {
    const uint32_t size = axis->margin_before + axis->size + axis->margin_after;
    const int64_t at = pixel % size - axis->margin_before;
    if (at < 0 || at >= axis->size) return nullptr;
    offset += at * stride, stride *= axis->size, pixel /= size;
  }
  return image.codes + offset;
}

}  // namespace

bool Suits(const UsualRange& usual, const ImageCodes& image) {
  const float low = std::min(usual.low, 0.0f), high = std::max(usual.high, 0.0f);
  const float width = image.extent.high - image.extent.low;
  const bool is_used = usual.least_detail > 0 || width >= kLeastUse * (high - low);
  if (!(image.extent.low >= low && image.extent.high <= high && is_used)) return false;
  int64_t pixels = 1;
  for (const WindowAxis& a : image.window.axes) pixels *= a.margin_before + a.size + a.margin_after;
  const int64_t channels = image.channels, pairs = pixels - 1;
  const int64_t samples =
      std::min(pairs, std::clamp(kSampledCodes / channels, kFewestSamples, kMostSamples));
  const bool has_margins = pixels > image.window.Inputs();
  const Scratch<uint8_t> zeros(has_margins ? channels : 0);
  if (has_margins) std::fill_n(zeros.data(), channels, image.scale.zero_point);
  const uint8_t* sampled[kMostSamples][2];
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (int side = 0; side < 2; ++side) {
      const int64_t pixel = SampledPixel(sample, samples, pairs) + side;
      const uint8_t* const own =
          has_margins ? PixelWithMargins(image, pixel) : image.codes + pixel * channels;
      sampled[sample][side] = own ? own : zeros.data();
      // Other threads wrote many of them.
      for (int64_t at = 0; own && at < channels; at += 64) __builtin_prefetch(own + at);
    }
  }
  int64_t detail = 0, faint = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const uint8_t *const own = sampled[sample][0], *const next = sampled[sample][1];
    uint32_t differences = 0;
    uint8_t least = 255, most = 0;
    for (int64_t n = 0; n < channels; ++n) differences += std::abs(own[n] - next[n]);
    for (int64_t n = 0; n < channels; ++n) {
      least = std::min(least, own[n]), most = std::max(most, own[n]);
    }
    detail += differences;
    const int32_t peak = std::max(most - image.scale.zero_point, image.scale.zero_point - least);
    faint += peak * image.scale.scale < usual.faint_peak;
  }
  // A few faint pixels are chance.
  return detail * image.scale.scale >= usual.least_detail * (samples * channels) &&
         faint <= 1 + samples / 32;
}

}  // namespace jaxint8
