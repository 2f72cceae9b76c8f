// A checked view of packed weights. jaxint8/_numerics/layout.py writes them.
//
// INT8 weights are one array: a header, then the panels, then a float32 scale and an int32 sum for
// each column. A panel is [depth / 4][width][4], which is oneDNN's own blocked layout, so oneDNN
// and our tiles read the same bytes. Each eight steps of depth are stored in the order 0 1 4 5 2 3
// 6 7. Two consecutive quads then hold matching halves of the same groups of four.
// SmoothQuant-style smoothing, a bias and a usual range (a convolution's checked static range) may
// be bundled after the sums. The size tells which.
//
// Depthwise weights are one panel of [depth][columns], with the columns padded to 16.
//
// 4-bit weights differ only in their panels, which int4.cc describes.
#pragma once

#include <cstdint>
#include <string_view>

#include "gemm/format.h"

namespace jaxint8 {

// The bits of a header's stamp, which says what its weights were made to be used with.
enum Stamp : int32_t {
  kWithBias = 1,
  kWithRange = 2,
  kWithSmoothing = 4,
  kStamped = 8,
  kFloatSlice = 16  // The weights are one layer of a stack, and its input is not quantized.
};

struct Weights {
  int64_t depth = 0;
  int64_t columns = 0;            // Includes the padding between gates.
  const float* floats = nullptr;  // Set for a product that stays in float, and then nothing below.

  const WeightFormat* format = &kInt8Format;
  const int8_t* panels = nullptr;
  int64_t panel_width = 0;
  int64_t panel_bytes = 0;
  const float* scales = nullptr;
  const int32_t* sums = nullptr;
  // The arrays that are bundled with the weights. Each may be null.
  const float *smoothing = nullptr, *bias = nullptr, *usual_range = nullptr;
  // The largest total of the weights of one sign: in a group of four, and in a column.
  int64_t group_bound = 0;
  int64_t column_bound = 0;
  bool cold = false;  // Whether they will have left L2 by their next use.
  int32_t stamp = 0;  // Bits of `Stamp`, or 0 for weights that go with anything.

  bool TakesFloats() const { return floats || stamp & kFloatSlice; }
  const int8_t* ColumnAt(int64_t column) const {
    return panels + column / panel_width * panel_bytes + column % panel_width * 4;
  }
};

// Names the weights in a profile by their first floats, which survive the copies that a scan makes.
inline std::string_view ProfileKey(const Weights& weights) {
  return {reinterpret_cast<const char*>(weights.floats ? weights.floats : weights.scales), 64};
}

// What the call expects: `units` outputs for each of `gates` gates.
struct WeightShape {
  int64_t depth = 0, units = 0, gates = 0;
  int64_t channels = depth;  // The inputs that a smoothing has entries for.
  bool has_windows = false;  // Whether a convolution reads them.
};

constexpr int64_t kMostDepth = 65536;  // 255 * 128 * depth must fit int32.

// The panel width that marks a header as that of depthwise weights.
constexpr int64_t kDepthwisePanel = 4;

Weights ViewPackedWeights(const WeightFormat& format, const int8_t* data, int64_t bytes,
                          WeightShape shape, int64_t panel_width);
Weights ViewFloatWeights(const float* data, int64_t count, WeightShape shape);

}  // namespace jaxint8
