#include "gemm/weights.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/arithmetic.h"
#include "base/require.h"
#include "kernels/kernels.h"

namespace jaxint8 {
namespace {

struct Header {
  int32_t magic, depth, units, gates, panel_width, group_bound, column_bound, stamp;
};

constexpr int32_t kMagic = 0x3138494a;  // "JI81"
constexpr int64_t kHeaderBytes = 256;
constexpr int64_t kColumnPadding = 64;

int64_t Columns(WeightShape shape) {
  Require(shape.depth > 0 && shape.units > 0, "weights need at least one row and one column");
  return shape.gates == 1 ? shape.units : RoundUp(shape.units, kGateUnits) * shape.gates;
}

// As `Layout.bundle_bytes`: the sizes are such that no two sets of them have the same total.
bool FindBundle(const int8_t* data, int64_t bytes, int64_t channels, int64_t stored_columns,
                Weights& weights) {
  const int64_t bias = 4 * stored_columns;
  int64_t smoothing = RoundUp(8 * channels, kHeaderBytes), usual = kHeaderBytes;
  if (smoothing == bias) smoothing += kHeaderBytes;
  while (usual == smoothing || usual == bias || usual == smoothing + bias ||
         usual == std::abs(smoothing - bias)) {
    usual += kHeaderBytes;
  }
  for (int set = 1; set < 8; ++set) {
    const int64_t sizes[] = {set & 1 ? smoothing : 0, set & 2 ? bias : 0, set & 4 ? usual : 0};
    if (sizes[0] + sizes[1] + sizes[2] != bytes) continue;
    const float** const fields[] = {&weights.smoothing, &weights.bias, &weights.usual_range};
    for (int i = 0; i < 3; data += sizes[i++]) {
      if (sizes[i]) *fields[i] = reinterpret_cast<const float*>(data);
    }
    return true;
  }
  return false;
}

}  // namespace

Weights ViewInt8Weights(const int8_t* data, int64_t bytes, WeightShape shape, int64_t panel_width) {
  Header header{};
  if (bytes >= kHeaderBytes) std::memcpy(&header, data, sizeof header);
  Require(header.magic == kMagic,
          "the weights are not packed, or are damaged. Make them with ops.quantize_weights, "
          "ops.pack or jaxint8.load, and do not cast or update them.");
  Require(header.depth == shape.depth && header.units == shape.units && header.gates == shape.gates,
          "the weights were packed as [", header.depth, ", ", header.gates, " x ", header.units,
          "], but the call needs [", shape.depth, ", ", shape.gates, " x ", shape.units, "]");
  Require(header.panel_width == panel_width, "the weights were packed in panels of ",
          header.panel_width, " columns, but this CPU needs ", panel_width,
          ". Move models between machines with jaxint8.save and jaxint8.load.");
  Require(shape.depth <= kMostDepth, "a depth of ", shape.depth, " could overflow int32");

  Weights weights;
  weights.depth = shape.depth;
  weights.columns = Columns(shape);
  const bool depthwise = panel_width == kDepthwisePanel;
  const int64_t columns = RoundUp(weights.columns, depthwise ? 16 : kColumnPadding);
  const int64_t depth =
      depthwise ? shape.depth : RoundUp(shape.depth, std::max<int64_t>(panel_width, 8));
  if (depthwise) panel_width = columns;
  const int64_t expected = kHeaderBytes + columns * (depth + 8);
  Require(bytes == expected || (bytes > expected && FindBundle(data + expected, bytes - expected,
                                                               shape.channels, columns, weights)),
          "the packed weights have ", bytes, " bytes instead of ", expected);
  weights.panels = data + kHeaderBytes;
  weights.panel_width = panel_width;
  weights.panel_bytes = depth * panel_width;
  weights.scales = reinterpret_cast<const float*>(weights.panels + columns * depth);
  weights.sums = reinterpret_cast<const int32_t*>(weights.scales + columns);
  weights.group_bound = header.group_bound;
  weights.column_bound = header.column_bound;
  weights.stamp = header.stamp;
  return weights;
}

Weights ViewFloatWeights(const float* data, int64_t count, WeightShape shape) {
  Weights weights;
  weights.depth = shape.depth;
  weights.columns = Columns(shape);
  const int64_t expected = RoundUp(weights.columns, kFloatPanel) * shape.depth;
  Require(count == expected, "the float weights have ", count, " values instead of ", expected);
  weights.floats = data;
  return weights;
}

}  // namespace jaxint8
