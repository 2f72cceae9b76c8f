// The table of vector kernels that each instruction set fills in.
//
// Per-ISA sources include this header, so it holds plain data and no inline code: the linker
// could otherwise keep an AVX2 copy of a shared function and crash older CPUs.
#pragma once

#include <cstdint>

namespace jaxint8 {

// Recurrent weights hold 16 units of one gate, then the same 16 units of the next gate.
constexpr int64_t kGateUnits = 16;
// Float weights are stored as [panel][depth][kFloatPanel].
constexpr int64_t kFloatPanel = 64;
// Quantized rows may be read this many bytes past their end.
constexpr int64_t kRowSlack = 64;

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

// value = scale * (code - zero_point). The scale is NaN if the row held a NaN or an infinity.
struct RowScale {
  float scale;
  int32_t zero_point;
};

// Codes are written in depth order 0 1 4 5 2 3 6 7, as the weights are: see gemm/weights.h.
struct QuantizeJob {
  const float* const* rows;
  int64_t count;
  int64_t depth;
  const float* range;      // {low, high}, or null for each row's own.
  const float* smoothing;  // Centres then factors, `depth` of each, or null.
  uint8_t* codes;
  int64_t stride;
  RowScale* scales;
};

// Floats, laid out as a tile is, that its epilogue will touch. They are fetched as the tile is
// multiplied. Either may be null.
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
  const int32_t* column_sums = nullptr;  // Of the weights.
  bool cold = false;  // Whether the weights come from memory. With few rows, that is all the time.
};

// Where the rows of a tile lie, when each is a window of pixels that is read in place.
struct Windows {
  const char* const* pixels;  // [tap][stride]
  int64_t taps, stride;
  int64_t offset;  // In bytes, of the first channel.
  int64_t channels;
  const char* zeros = nullptr;  // The padding, if its codes are 0, so that it can be skipped.
};

// A QuantizeJob whose rows are windows of floats. With several taps, channels are a multiple of 8.
struct WindowCodesJob {
  Windows windows;
  int64_t count;
  const float* range;
  const float* factors;  // One for each value of a window, or null.
  uint8_t* codes;
  int64_t stride;
  RowScale* scales;
};

// kWeightedSum has a weight for each tap of each row, as resizing needs.
enum class Reduction { kCodesTimesWeights, kFloatsTimesWeights, kMaximum, kSum, kWeightedSum };

// out[row][channel] = each channel of a window, reduced alone. Codes give int32.
struct WindowJob {
  Reduction reduction;
  Windows windows;
  int64_t rows;
  const void* weights;  // [tap][weight_stride], int8 or float.
  int64_t weight_stride;
  void* out;  // Rows are padded to a multiple of 16.
  int64_t out_stride;
};

// The stride of pairs, and of their sums.
constexpr int64_t kPairedChannels = 64;

// out[i][channel] = the bytes of pixels first + 2i and first + 2i + 1 of a line, as two int16.
// Channels are written up to a multiple of 16, and may be read 4 bytes beyond that.
struct PairsJob {
  const uint8_t* line;
  int64_t stride, size;
  const uint8_t* padding;  // Stands for the pixels outside [0, size).
  int64_t first, pairs, channels;
  bool is_signed;
  int32_t* out;
  int64_t ahead = 0;  // How far the pixels that will be needed next lie from these, if any.
};

// sums[step][phase][channel] = the sum over taps of pairs[tap][step] . weights[phase][tap].
struct SlideJob {
  const int32_t* const* pairs;
  int64_t taps;
  const int32_t* weights;
  int64_t phases, steps, channels;  // One phase or two.
  int32_t* sums;
};

// Of some values and zero. `fault` becomes NaN if a value is not finite.
struct Extent {
  float low, high, fault;
};

// The codes that the next convolution reads, which are y * factors on `scale`.
struct CodeOutput {
  uint8_t* codes;        // Null for no output.
  const float* factors;  // Or null.
  RowScale scale;
  bool in_depth_order;  // That of QuantizeJob. Otherwise the channels keep theirs.
  Extent* extent;       // Widened by y * factors.
  int64_t stride;
};

constexpr int64_t kMostThinDepth = 192;

// Weights, from a column on, that an epilogue multiplies by itself. In place of its sums it gets
// dense rows of codes, whose stride still counts four bytes.
struct ThinWeights {
  const int8_t* panels;  // Or null.
  int64_t panel_width, panel_bytes, column;
};

// y = clamp(activation((dequantized sums + bias) * factors + shifts + residual)).
// Every pointer but `sums` may be null, and `out` may be `residual`.
struct PixelJob {
  const void* sums;  // int32, or float without `column_sums`.
  int64_t sums_stride, rows, columns;
  RowScale input;
  const RowScale* row_scales;  // One for each row, with an `input` of {1, 0}.
  const float* column_scales;
  const int32_t* column_sums;
  const float *bias, *factors, *shifts;
  const float* residual;
  int64_t residual_stride;
  bool residual_last;  // Added after the clamp instead.
  Activation activation;
  float slope, low, high;  // A leaky ReLU's slope is between 0 and 1.
  float* out;
  int64_t out_stride;
  CodeOutput next;
  ThinWeights thin = {};
};

// An Int8Tile in float.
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

// One step for `units` units of some rows. Both products are in gate order, biases included.
struct GateJob {
  const float* from_input;
  int64_t input_stride;
  const float* from_hidden;
  int64_t hidden_stride;
  int64_t rows, units;
  const float* previous;  // h
  float* next;            // h
  float* cell;            // c, updated in place. LSTM only.
  int64_t state_stride;
};

// A stride of 0 gives every row the same values. `repeats` gives every column the row's one value.
struct RowOperand {
  const float* data;
  int64_t stride;
  bool repeats;
};

// out[to + i * to_step] = operand[from + i * from_step], for each i below `count`.
struct ChannelRun {
  int32_t count, to, to_step, from, from_step;
};

// out = operation(operands). An element-wise one may overwrite an operand of its own layout.
struct RowJob {
  RowOperand operands[3];
  int64_t rows, columns;
  float* out;
  int64_t out_stride;
  int64_t operand_columns = 0;                            // Of an operation that changes the width.
  const ChannelRun *runs = nullptr, *runs_end = nullptr;  // Of one that takes channels.
};

// What one value of a result depends on.
enum class Reach {
  kElement,
  kPixel,   // Neighbouring channels become one.
  kRepeat,  // One channel becomes several.
  kTake,    // Each channel is any one of the operand's.
  kItem     // All the rows are combined into the second operand, which gives one row.
};

// A line of the table in kernels/operations.h.
struct Operation {
  const char* name;
  int32_t code;  // A hash of the name, so that an exported program outlives changes to the table.
  int operands;
  Reach reach;
  void (*run)(const RowJob&);
  Activation activation = Activation::kNone;  // If an epilogue has it built in.
};

// Copies between float32 and rows of 16-bit floats, whose strides count those.
struct HalfKernels {
  void (*widen)(const RowJob&);
  void (*narrow)(const RowJob&);
};

// The queries of one attention job, which each have a bit in a word, and the keys taken at once.
constexpr int64_t kQueryBlock = 64;
constexpr int64_t kKeyBlock = 96;
// The most queries and keys of `attend_part`.
constexpr int64_t kMostPartQueries = 8, kPartKeys = 64;

template <typename T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;
};

// Exported programs hold these numbers.
enum class FloatType : int32_t { kFloat32, kBfloat16, kFloat16 };

// Its strides count elements.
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

struct ScoreBias {
  Strided<const float> values;  // [query][key]
  float factor;
  bool after_mask;
};

// scores = scale * q . k, then cap * tanh(scores) if there is a cap, then the biases and the mask.
struct Scoring {
  float scale, cap, fill;
  bool fill_adds;      // Whether `fill` is added to a masked score, or takes its place.
  bool zeroes_masked;  // Whether a masked key gets no weight, though it counts towards the total.
};

// One query's own scale and cap, a score that has no value, and a factor of its result.
struct QueryNumbers {
  float scale, cap, sink, gain;
};

// Rows that will soon be needed, and are fetched a few at a time. Sizes are in bytes.
struct Upcoming {
  const char* data;
  int64_t stride, rows, width;
};
constexpr int kUpcomingCount = 4;

// out = softmax(scores) x values, for at most kQueryBlock queries.
struct AttentionJob {
  Strided<const float> queries;
  FloatMatrix keys, values;  // With a column stride of 1. `attend` takes only float32.
  Strided<float> out;
  int64_t query_count, key_count, depth, value_depth;
  Scoring scoring;
  const QueryNumbers* numbers;
  const ScoreBias* biases;
  int64_t bias_count;
  const uint64_t* allowed;  // For each key, the queries that may see it. Null means all.
  uint64_t blank;           // The queries whose result is zero.
  bool skips;               // Leave out keys that none of a few queries may see.
  float* scratch;           // (depth + value_depth + kKeyBlock + 2) * kQueryBlock, aligned.
  // Keys hold pairs of columns j and j + depth / 2, and values pairs of neighbouring rows.
  bool in_pairs;
  Upcoming* upcoming;  // kUpcomingCount of them, which are used up.
};

// A partial result has its weighted sums, padded to a multiple of this, and then as many floats
// more. The last two are the highest score and the total weight.
constexpr int64_t kPartTail = 16;

// Adds up one query's partial results, and leaves its result in the first.
struct CombineJob {
  float* first;
  int64_t depth, row_floats, parts, apart;
  float sink, gain;
  bool is_blank;
};

// What an engine's INT8 tile can do, and what it costs on one core.
struct TileTraits {
  // Multiply-adds for each vector instruction, which ranks the engines of one CPU.
  double density;
  // Tiles are fastest with a multiple of this many rows.
  int64_t row_group;
};

// Rough times, for deciding how many threads a call is worth.
struct Costs {
  double multiply_adds_per_microsecond;
  double reading_in_rows;    // Reading the weights from L2 takes as long as this many rows.
  double epilogue_in_depth;  // Finishing a tile takes as long as this much more depth.
};

struct Kernels {
  const char* name;
  int64_t panel_width;  // The one that multiply_int8 is fastest on. Only AVX2's reads others.
  // Whether multiply_int8 adds four products in int16, and so needs weights with headroom.
  bool needs_headroom;
  TileTraits tile;
  Costs costs;

  RowScale (*scale_of_range)(float low, float high);
  RowScale (*scale_of_fixed_range)(const float* range);  // NaN unless it is finite and in order.
  void (*quantize)(const QuantizeJob&);
  void (*quantize_windows)(const WindowCodesJob&);
  void (*multiply_int8)(const Int8Tile&);
  // Reads `windows` in place of the tile's codes. Their channels are a multiple of 8.
  void (*multiply_windows)(const Int8Tile&, const Windows& windows);
  void (*multiply_float)(const FloatTile&);
  void (*multiply_mixed)(const MixedTile&);
  void (*multiply_stored_rows)(const StoredTile&);     // By weights [depth][columns].
  void (*multiply_stored_columns)(const StoredTile&);  // By weights [columns][depth].
  void (*finish)(const FinishJob&);
  void (*lstm_gates)(const GateJob&);
  void (*gru_gates)(const GateJob&);
  // NaN if any value is.
  float (*maximum)(const float* values, int64_t count);
  float (*sum_exp)(const float* values, int64_t count, float shift);
  const Operation *operations, *operations_end;
  HalfKernels bfloat16, float16;
  void (*copy_rows)(const RowJob&);
  // Returns the lowest of the highest scores of the queries that are not blank.
  float (*attend)(const AttentionJob&);
  // Each row of `out` is a partial result. Queries have a column stride of 1, and as many keys as
  // values are upcoming.
  void (*attend_part)(const AttentionJob&);
  // Returns the highest score.
  float (*combine_parts)(const CombineJob&);
  // The largest absolute value, or NaN if any value is not finite.
  float (*magnitude)(Strided<const float>, int64_t rows, int64_t columns);
  // Rounds two operands to bfloat16, and stores each pair as one float. See Isa::fast_bfloat16.
  void (*pair)(const RowJob&);
  void (*reduce_windows)(const WindowJob&);
  void (*pair_up)(const PairsJob&);
  void (*slide)(const SlideJob&);
  void (*finish_pixels)(const PixelJob&);
  // The same for a job with `thin` weights, which have headroom. Null where it is not known to pay.
  void (*multiply_pixels)(const PixelJob&);
  // Puts codes into depth order. It may go on for up to kRowSlack bytes more.
  void (*order_depth)(uint8_t* codes, int64_t count);
};

}  // namespace jaxint8
