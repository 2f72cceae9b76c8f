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
  bool in_bands = false;  // Whether the engine reads bands. A tile is then whole lines of pixels.
};

inline ProductShape ShapeOf(int64_t rows, const Weights& weights) {
  return {rows,         weights.depth, weights.columns, !weights.TakesFloats(),
          weights.cold, weights.format};
}

// Estimates a product's time on one core, on the engine that is chosen for it.
double Microseconds(Backend backend, ProductShape shape);

// Chooses a product's engine and tile size. The tile's columns are a multiple of `column_step`.
Tiling ChooseTiling(Backend backend, ProductShape shape, int64_t column_step, int threads);

// The shape of a convolution or pool over one image, with a row for each window.
struct WindowShape {
  ProductShape product;  // The depth is in bytes, and 0 where channels are not mixed.
  int64_t taps;
  bool is_grouped = false;
  bool has_table = false;  // Whether an engine that reads no table must copy the windows.
  int64_t band_width = 0;  // The outputs in a row, or 0 if they cannot be laid out as bands.
};

Tiling ChooseWindowTiling(Backend backend, const WindowShape& shape, int threads);

int ChooseThreads(Backend backend, ProductShape shape, int available);

// `head` has a row for each query and a column for each key. Its depth is that of the keys plus
// that of the values.
int ChooseAttentionThreads(int64_t heads, ProductShape head, int available);

// Chooses the threads for work that only reads `bytes` from memory.
int ChooseReadingThreads(int64_t bytes, int available);

// How threads share a run of products over the same rows. With `by_rows`, each takes its own blocks
// of rows. Otherwise they share the columns of every block.
struct RowSplit {
  int threads;
  bool by_rows;
  int64_t block_rows;
};

// `products` is not empty, and all of them have the same number of rows.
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
