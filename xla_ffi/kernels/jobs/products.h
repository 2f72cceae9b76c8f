// The arguments of the kernels that quantize, multiply and finish the tiles of a product. Codes are
// uint8 activations, and depth is the contracted dimension, K.
#pragma once

#include <cstdint>

namespace jaxint8 {

// Recurrent weights hold 16 units of one gate, then the same 16 units of the next gate.
constexpr int64_t kGateUnits = 16;
// Float weights are stored as [panel][depth][kFloatPanel].
constexpr int64_t kFloatPanel = 64;
// Quantized rows may be read this many bytes past their end.
constexpr int64_t kRowSlack = 64;
// 4-bit weights have a step and a zero point for each group of inputs: see gemm/int4.cc.
constexpr int64_t kInt4Group = 32, kInt4BlockGroups = 4;
// The size of CodeTotals in int4_tile.h, which is kept for each row and block of groups.
constexpr int64_t kCodeTotalsBytes = 24;

// The functions that an epilogue has built in. Exported programs hold these numbers.
enum class Activation : int32_t {
  kNone,
  kRelu,
  kGelu,
  kTanh,
  kSigmoid,
  kSilu,
  kExactGelu,
  kHardSwish,
  kLast = kHardSwish,
  kLeakyRelu  // Only in a PixelJob, which has its slope.
};

// One row's quantization: value = scale * (code - zero_point). The scale is NaN if the row held a
// NaN or an infinity.
struct RowScale {
  float scale;
  int32_t zero_point;
};

// If a smoothing's first factor is negative, each whole block of this many channels also gets a
// Hadamard rotation.
constexpr int64_t kRotatedChannels = 64;
[[gnu::always_inline]] inline bool Rotates(const float* smoothing, int64_t depth) {
  return smoothing && smoothing[depth] < 0;
}

// Quantizes float rows. Codes are written in depth order 0 1 4 5 2 3 6 7, as the weights are: see
// gemm/weights.h.
struct QuantizeJob {
  const float* const* rows;
  int64_t count;
  int64_t depth;
  const float* range;      // A static {low, high}, or null for per-token dynamic ranges.
  const float* smoothing;  // Centres then factors, `depth` of each, or null.
  uint8_t* codes;
  int64_t stride;
  RowScale* scales;
};

// The float output and residual that a tile's epilogue will touch, which are prefetched as the tile
// is multiplied. Either may be null.
struct Destination {
  const float *out, *residual;
  int64_t out_stride, residual_stride;
};

// sums[rows][columns] = codes[rows][depth] x weights. Both are dense. Depth is a multiple of 8
// and columns of 16.
struct Int8Tile {
  const uint8_t* codes;
  const int8_t* weights;  // The first panel.
  int64_t panel_width;
  int64_t panel_bytes;
  int64_t rows, depth, columns;
  int32_t* sums;
  Destination destination;
  const int32_t* column_sums = nullptr;  // The sum of each column's weights.
  // Whether the weights come from memory. With few rows, that wait is nearly all of the time.
  bool cold = false;
};

// Writes some columns of 4-bit panels as INT8 panels, whose padding below `depth` becomes zeros.
// Depth is a multiple of 8 and columns of 16.
struct UnpackJob {
  const int8_t* weights;  // The first panel.
  int64_t panel_width, panel_bytes;
  int64_t depth, columns;
  int8_t* out;
  int64_t out_panel_bytes;
};

// The counterpart of Int8Tile for float inputs and weights.
struct FloatTile {
  const float* inputs;
  const float* weights;
  int64_t rows, depth, columns;
  float* sums;
};

// A FloatTile whose weights are INT8. Its rows of inputs are padded with zeros to `depth`, which is
// a multiple of 8.
struct MixedTile {
  const float* inputs;
  const int8_t* weights;  // The first panel.
  int64_t panel_width, panel_bytes;
  const float* column_scales;
  int64_t rows, depth, columns;
  float* sums;
};

// out = activation(dequantized sums + bias) + residual. `out` may be `sums`.
struct FinishJob {
  const void* sums;  // int32, or float when `row_scales` is null.
  int64_t sums_stride;
  int64_t rows, columns;
  const RowScale* row_scales;
  const float* column_scales;
  const int32_t* column_sums;
  const float* bias;  // Or null.
  Activation activation;
  const float* residual;  // Or null.
  int64_t residual_stride;
  float* out;
  int64_t out_stride;
};

// A GRU that resets h before its product takes two passes. kReset leaves the reset h in `next` and
// the update gate in `cell`, and kUpdate finishes the step.
enum class GruPass { kWhole, kReset, kUpdate };

// One step of an LSTM or GRU, for `units` units of some rows. Both products are in gate order,
// biases included.
struct GateJob {
  const float* from_input;
  int64_t input_stride;
  const float* from_hidden;
  int64_t hidden_stride;
  int64_t rows, units;
  const float* previous;  // The hidden state h before the step.
  float* next;            // The hidden state h after it.
  float* cell;            // An LSTM's c, updated in place.
  int64_t state_stride;
  GruPass pass = GruPass::kWhole;
  // How many gates `from_hidden` holds. It starts at the first that the pass reads.
  int64_t hidden_gates = 3;
  float update_sign = 1;  // -1 if the update gate weighs the candidate rather than h.
};

template <typename T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;
};

// The element type of a float array. Exported programs hold these numbers.
enum class FloatType : int32_t { kFloat32, kBfloat16, kFloat16 };

// A matrix of any FloatType, whose strides count elements.
struct FloatMatrix {
  void* data;
  int64_t row_stride, column_stride;
  FloatType type;
};

// sums[rows][columns] = inputs[rows][depth] x weights. It may write up to a multiple of kFloatPanel
// columns.
struct StoredTile {
  const float* inputs;
  FloatMatrix weights;  // Their column stride is 1.
  int64_t rows, depth, columns;
  float* sums;
  int64_t sums_stride;
};

}  // namespace jaxint8
