#include "program/window_codes.h"

#include <cstring>
#include <vector>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// For each step of depth, whether any of its weights is not zero. See gemm/weights.h for the order.
std::vector<uint8_t> InputsRead(const Weights& weights) {
  std::vector<uint8_t> read(RoundUp(weights.depth, 8));
  const int64_t width = weights.panel_width;
  for (size_t quad = 0; quad < read.size() / 4; ++quad) {
    uint32_t found = 0;
    const auto lacks_a_byte = [&] { return (found - 0x01010101) & ~found & 0x80808080; };
    const int8_t* panel = weights.panels + quad * 4 * width;
    for (int64_t column = 0; column < weights.columns && lacks_a_byte(); column += width) {
      for (int64_t n = 0; n < width; ++n) {
        uint32_t four;
        std::memcpy(&four, panel + 4 * n, sizeof four);
        found |= four;
      }
      panel += weights.panel_bytes;
    }
    uint8_t* const own = &read[quad / 2 * 8 + quad % 2 * 2];
    own[0] = found, own[1] = found >> 8, own[4] = found >> 16, own[5] = found >> 24;
  }
  read.resize(weights.depth);
  return read;
}

// Returns the factor for each value of a window, or none if all are 1. An input whose weights are
// all zero, as under a mask, gets a factor of zero so that it cannot widen the window's range.
std::vector<float> WindowFactors(const Stage& stage) {
  const std::vector<uint8_t> read = InputsRead(stage.product.weights);
  const float* const smoothing = stage.Smoothing();
  if (!smoothing && !std::memchr(read.data(), 0, read.size())) return {};
  const int64_t channels = stage.input->width / stage.groups, depth = read.size();
  std::vector<float> factors(stage.groups * depth, 1);
  for (int64_t group = 0; group < stage.groups; ++group) {
    float* const own = &factors[group * depth];
    for (int64_t k = 0; smoothing && k < depth; k += channels) {
      std::copy_n(smoothing + group * channels, channels, own + k);
    }
    for (int64_t k = 0; k < depth; ++k) own[k] *= read[k] != 0;
  }
  return factors;
}

}  // namespace

WindowCodes::WindowCodes(const Stage& stage, const Window& window, const Pixels& image,
                         int64_t rows, int members)
    : stage_(stage),
      window_(window),
      image_(image),
      rows_(rows),
      taps_(window.Taps()),
      channels_(stage.input->width / stage.groups),
      in_place_(taps_ == 1 || channels_ % 8 == 0),
      scales_(members * rows),
      tables_(members * rows * taps_),
      copies_(in_place_ ? 0 : members * rows * taps_ * channels_) {
  const std::vector<float> factors = WindowFactors(stage);
  if (factors.empty()) return;
  // Scratch is aligned, and loads that cross cache lines take twice as long.
  std::copy(factors.begin(), factors.end(), factors_.emplace(factors.size()).data());
}

void WindowCodes::Write(int64_t first, int64_t count, int64_t group, int member,
                        uint8_t* codes) const {
  const int64_t depth = taps_ * channels_, bytes = channels_ * sizeof(float);
  const char** const table = &tables_[member * rows_ * taps_];
  Windows windows{table, taps_, count, group * bytes, channels_};
  if (in_place_) {
    FindPixels(window_, image_, first, count, table);
  } else {
    char* const copies = reinterpret_cast<char*>(&copies_[member * rows_ * depth]);
    GatherWindows(window_, image_, first, count,
                  {group * bytes, bytes, copies, taps_ * bytes, false});
    for (int64_t row = 0; row < count; ++row) table[row] = copies + row * taps_ * bytes;
    windows = {table, 1, count, 0, depth};
  }
  ThisMachine().kernels->quantize_windows({windows, count, stage_.product.range,
                                           factors_ ? &(*factors_)[group * depth] : nullptr, codes,
                                           RoundUp(depth, 8), Scales(member)});
}

InFloat::InFloat(const Stage& depthwise)
    : floats_(RoundUp(depthwise.out->width, kFloatPanel) * depthwise.window.Taps()) {
  const Weights& int8 = depthwise.product.weights;
  const float* const smoothing = depthwise.Smoothing();
  float* to = floats_.data();
  for (int64_t first = 0; first < depthwise.out->width; first += kFloatPanel) {
    const int64_t count = std::min(kFloatPanel, depthwise.out->width - first);
    float scales[kFloatPanel];
    for (int64_t n = 0; n < count; ++n) {
      scales[n] = int8.scales[first + n] * (smoothing ? smoothing[first + n] : 1);
    }
    for (int64_t tap = 0; tap < int8.depth; ++tap, to += kFloatPanel) {
      const int8_t* const values = int8.panels + tap * int8.panel_width + first;
      for (int64_t n = 0; n < count; ++n) to[n] = values[n] * scales[n];
      std::fill(to + count, to + kFloatPanel, 0);
    }
  }
  weights = {int8.depth, int8.columns, floats_.data()};
}

}  // namespace jaxint8
