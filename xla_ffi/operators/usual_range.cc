#include "operators/usual_range.h"

#include <algorithm>
#include <cstdlib>

namespace jaxint8 {
namespace {

constexpr int64_t kSampledCodes = 4096, kFewestSamples = 16, kMostSamples = 128;
constexpr float kLeastUse = 0.25f;  // Of the range, where no least detail is known.

// Multiples of the golden ratio spread evenly, and line up with no image's rows.
int64_t SampledPixel(uint32_t sample, int64_t samples, int64_t pairs) {
  return samples == pairs ? sample : uint64_t{sample * 2654435769u} * pairs >> 32;
}

}  // namespace

bool Suits(const UsualRange& usual, const ImageCodes& image) {
  const float low = std::min(usual.low, 0.0f), high = std::max(usual.high, 0.0f);
  const float width = image.extent.high - image.extent.low;
  const bool is_used = usual.least_detail > 0 || width >= kLeastUse * (high - low);
  if (!(image.extent.low >= low && image.extent.high <= high && is_used)) return false;
  const int64_t channels = image.channels, pairs = image.pixels - 1;
  const int64_t samples =
      std::min(pairs, std::clamp(kSampledCodes / channels, kFewestSamples, kMostSamples));
  const auto pixel = [&](int64_t sample) {
    return image.codes + SampledPixel(sample, samples, pairs) * channels;
  };
  // Other threads wrote many of them.
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (int64_t at = 0; at < 2 * channels; at += 64) __builtin_prefetch(pixel(sample) + at);
  }
  int64_t detail = 0, faint = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const uint8_t* const own = pixel(sample);
    uint32_t differences = 0;
    uint8_t least = 255, most = 0;
    for (int64_t n = 0; n < channels; ++n) differences += std::abs(own[n] - own[channels + n]);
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
