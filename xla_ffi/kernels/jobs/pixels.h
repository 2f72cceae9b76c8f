// The arguments of the convolution, pool and epilogue kernels. Codes are uint8 activations.
#pragma once

#include <cstdint>

#include "kernels/jobs/products.h"

namespace jaxint8 {

// Where the rows of a tile lie, when each is a window of pixels that is read in place.
struct Windows {
  const char* const* pixels;  // A pointer to each pixel, as [tap][stride].
  int64_t taps, stride;
  int64_t offset;  // The byte offset of the first channel within a pixel.
  int64_t channels;
  const char* zeros = nullptr;  // The padding pixel, if its codes are 0, so that it can be skipped.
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

// How a window is reduced. kWeightedSum has a weight for each tap of each row, as resizing needs.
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

// The channel stride of the pairs in a PairsJob, and of the sums in a SlideJob.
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
  int64_t ahead = 0;  // The byte offset from these pixels to those to prefetch, or 0.
};

// sums[step][phase][channel] = the sum over taps of pairs[tap][step] . weights[phase][tap].
struct SlideJob {
  const int32_t* const* pairs;
  int64_t taps;
  const int32_t* weights;
  int64_t phases, steps, channels;  // `phases` is 1 or 2.
  int32_t* sums;
};

// A depthwise convolution into sums[line][output][channel], for a square window of 3, 5 or 7 taps
// and up to 64 channels. Codes give int32, and may be read and written as if each pixel had 64.
// Floats give floats.
struct DepthwiseJob {
  const void* image;
  int64_t height, width, stride;
  int32_t zero_point;   // Stands for the codes outside the image.
  const void* weights;  // [tap][weight_stride]
  int64_t weight_stride, taps;
  int64_t step;       // The convolution's stride along both axes: 1 or 2.
  int64_t top, left;  // The position of the first window.
  int64_t lines, outputs, channels;
  void* sums;
  int64_t sums_stride;
  // For an image of floats, the factors of int8 weights. Without `scales`, the weights are floats.
  const float *scales, *smoothing;
};

// The observed range of some values, which includes zero. `fault` becomes NaN if one is not finite.
struct Extent {
  float low, high, fault;
};

// Where an epilogue writes the next convolution's codes: y * factors, quantized with `scale`.
struct CodeOutput {
  uint8_t* codes;        // Null for no output.
  const float* factors;  // The next layer's smoothing for each channel, or null.
  RowScale scale;
  bool in_depth_order;  // Whether channels are reordered as in QuantizeJob.
  Extent* extent;       // Widened to include y * factors.
  int64_t stride;
};

// The weights, from `column` on, of a small-K product that the epilogue multiplies itself. The
// job's `sums` are then dense rows of codes, and `sums_stride` still counts units of four bytes.
struct ThinWeights {
  const int8_t* panels;  // Null if the job has real sums.
  int64_t panel_width, panel_bytes, column;
};

// y = clamp(activation((dequantized sums + bias) * factors + shifts + residual)).
// Every pointer but `sums` may be null, and `out` may be `residual`.
struct PixelJob {
  const void* sums;  // int32, or float without `column_sums`.
  int64_t sums_stride, rows, columns;
  RowScale input;
  const RowScale* row_scales;  // A scale for each row, in which case `input` is {1, 0}.
  const float* column_scales;
  const int32_t* column_sums;
  const float *bias, *factors, *shifts;
  const float* residual;
  int64_t residual_stride;
  bool residual_last;  // Whether the residual is added after the clamp instead.
  Activation activation;
  float slope, low, high;  // A leaky ReLU's slope is between 0 and 1.
  float* out;
  int64_t out_stride;
  CodeOutput next;
  ThinWeights thin = {};
};

}  // namespace jaxint8
