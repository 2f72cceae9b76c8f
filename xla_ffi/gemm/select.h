// Every choice that depends on the CPU and the shape: the engine, the tiles and the threads.
// None of them changes a result. benchmarks/sweep.py gives the timings behind the rules.
#pragma once

#include <cstdint>
#include <vector>

#include "gemm/engine.h"
#include "gemm/weights.h"

namespace jaxint8 {

enum class Backend : int32_t { kAuto, kOneDnn, kNative };

// Under kAuto, oneDNN gets every step on which its cost is at most this many times ours.
constexpr double kOneDnnAllowance = 1.03;

struct Tiling {
  int64_t rows, columns;
  const Engine* engine;
  bool in_bands = false;  // Whether the engine gets bands. The rows are then whole rows of pixels.
};

inline ProductShape ShapeOf(int64_t rows, const Weights& weights) {
  return {rows,         weights.depth, weights.columns, !weights.TakesFloats(),
          weights.cold, weights.format};
}

// A rough time on one core, on the engine that it gets.
double Microseconds(Backend backend, ProductShape shape);

// Tile columns come out as a multiple of `column_step`.
Tiling ChooseTiling(Backend backend, ProductShape shape, int64_t column_step, int threads);

// The windows of one image.
struct WindowShape {
  ProductShape product;  // The depth is in bytes, and 0 where channels are not mixed.
  int64_t taps;
  bool is_grouped = false;
  bool has_table = false;  // Whether an engine that reads no table must copy the windows.
  int64_t band_width = 0;  // The outputs in a row, or 0 if they cannot be laid out as bands.
};

Tiling ChooseWindowTiling(Backend backend, const WindowShape& shape, int threads);

int ChooseThreads(Backend backend, ProductShape shape, int available);

// `head` is queries by the depths of keys and values together by keys.
int ChooseAttentionThreads(int64_t heads, ProductShape head, int available);

// For work that only reads so many bytes from memory.
int ChooseReadingThreads(int64_t bytes, int available);

// The threads of a segment take blocks of rows of their own, or share the columns of every block.
struct RowSplit {
  int threads;
  bool by_rows;
  int64_t block_rows;
};

// The products all have the same rows, and there is at least one.
RowSplit ChooseRowSplit(Backend backend, const std::vector<ProductShape>& products, int available);

// What a recurrent layer's threads divide among themselves: whole sequences, the columns of the
// input projection and of every step, or those of the projection alone.
enum class Share { kRows, kEveryProduct, kProjection };

struct SequenceThreads {
  int count;
  Share share;
};

SequenceThreads ChooseSequenceThreads(Backend backend, ProductShape step, int64_t input_depth,
                                      int64_t steps, int available);

// How many rows of input a recurrent layer projects at once.
int64_t ChooseProjectedRows(ProductShape projection);

}  // namespace jaxint8
