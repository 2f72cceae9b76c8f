// Convolutions and the work between them, in one call.
//
// Each step's epilogue writes the codes that the next convolution reads, so activations stay in
// uint8. Floats are stored only where something else reads them, as a residual does.
//
// That needs a range before the step has run, so the epilogue quantizes on the one that is usual
// for that input, and measures as it goes. Where an image does not suit it, or there is none, the
// convolution reads floats and gives each window its own range: see window_codes.h.
#pragma once

#include <optional>
#include <vector>

#include "operators/product.h"
#include "operators/usual_range.h"
#include "operators/window.h"

namespace jaxint8 {

// Each reads one array of every image and makes another. Arrays are numbered: first the network's
// inputs, then what each step makes. See PixelJob for the epilogue.
struct NetworkStep {
  // jaxint8/_ops/network.py numbers these too.
  enum class Source : int32_t { kPixels, kConvolution, kDepthwise, kMaximum, kSum };
  static constexpr int32_t kAbsent = -1;

  Source source = Source::kPixels;
  int32_t input = 0;
  int64_t channels = 0, features = 0, groups = 1;
  Window window;
  Product product;  // Its smoothing has no centres, since padding must stay zero.
  std::optional<UsualRange> usual_range;

  const float* affine = nullptr;                // Factors, then shifts.
  int32_t gates = kAbsent, residual = kAbsent;  // Gates are an array of one pixel.
  bool residual_last = false;
  Activation activation = Activation::kNone;
  float low = -__builtin_inff(), high = __builtin_inff();
  float* result = nullptr;
  bool gives_sums = false;  // The result is the exact int32 sums, with no epilogue.

  bool IsInt8() const { return product.weights.panels; }
  // Whether it first tries one range for the whole image.
  bool TakesCodes() const { return IsInt8() && (product.range || usual_range); }
  const float* Smoothing() const {
    return product.smoothing ? product.smoothing + channels : nullptr;
  }
  int64_t Size() const { return window.Outputs() * features; }
};

struct NetworkInput {
  const float* data;
  int64_t size;  // Of one image.
};

struct Network {
  int64_t images;
  std::vector<NetworkInput> inputs;
  std::vector<NetworkStep> steps;
};

// Appends a step that lacks only its operands. Throws unless it stays within its arrays.
NetworkStep& AddStep(Network& network, const NetworkStep& step);

void RunNetwork(const Network& network, Backend backend, Pool& pool);

}  // namespace jaxint8
