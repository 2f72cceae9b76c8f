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
  int32_t magic, depth, units, gates, panel_width, group_bound, column_bound, stamp, group;
};

constexpr int64_t kHeaderBytes = 256;
constexpr int64_t kColumnPadding = 64;

int64_t Columns(WeightShape shape) {
  Require(shape.depth > 0 && shape.units > 0, "weights need at least one row and one column");
  return shape.gates == 1 ? shape.units : RoundUp(shape.units, kGateUnits) * shape.gates;
}

// Finds the optional arrays after the column sums from their total size, or returns false. As in
// `Layout.bundle_bytes`, the sizes are such that no two sets of them have the same total.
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

Weights ViewPackedWeights(const WeightFormat& format, const int8_t* data, int64_t bytes,
                          WeightShape shape, int64_t panel_width) {
  Header header{};
  if (bytes >= kHeaderBytes) std::memcpy(&header, data, sizeof header);
  Require(header.magic == format.magic && header.group == format.group,
          "the weights are not packed, or are damaged. Make them with ops.quantize_weights, "
          "ops.pack or jaxint8.load, and do not cast or update them.");
  Require(header.depth == shape.depth && header.units == shape.units && header.gates == shape.gates,
          "the weights were packed as [", header.depth, ", ", header.gates, " x ", header.units,
          "], but the call needs [", shape.depth, ", ", shape.gates, " x ", shape.units, "]");
  Require(header.panel_width == panel_width, "the weights were packed in panels of ",
          header.panel_width, " columns, but this CPU needs ", panel_width,
          ". Move models between machines with jaxint8.save and jaxint8.load.");
  Require(shape.depth <= kMostDepth, "a depth of ", shape.depth, " could overflow int32");
  const bool depthwise = panel_width == kDepthwisePanel;
  Require(format.is_plain || (shape.gates == 1 && !shape.has_windows && !depthwise), format.name,
          " weights serve only dense products and tables. Use int8 for this layer.");

  Weights weights;
  weights.format = &format;
  weights.depth = shape.depth;
  weights.columns = Columns(shape);
  const int64_t columns = RoundUp(weights.columns, depthwise ? 16 : kColumnPadding);
  weights.panel_width = depthwise ? columns : panel_width;
  weights.panel_bytes =
      depthwise ? shape.depth * columns : format.panel_bytes(shape.depth, panel_width);
  const int64_t all_panels = columns / weights.panel_width * weights.panel_bytes;
  const int64_t expected = kHeaderBytes + all_panels + 8 * columns;
  Require(bytes == expected || (bytes > expected && FindBundle(data + expected, bytes - expected,
                                                               shape.channels, columns, weights)),
          "the packed weights have ", bytes, " bytes instead of ", expected);
  weights.panels = data + kHeaderBytes;
  weights.scales = reinterpret_cast<const float*>(weights.panels + all_panels);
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
