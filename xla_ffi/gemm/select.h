// Every choice that depends on the CPU and the shape: the engine, the tiles and the threads.
// None of them changes a result. benchmarks/sweep.py gives the timings behind the rules.
#pragma once

#include <cstdint>
#include <vector>

namespace jaxint8 {

enum class Backend : int32_t { kAuto, kOneDnn, kNative };
enum class Engine { kOneDnn, kNative };

struct ProductShape {
  int64_t rows, depth, columns;
};

struct Tiling {
  int64_t rows, columns;
  Engine engine;
};

bool StaysInL2(ProductShape shape);

// Tile columns come out as a multiple of `column_step`.
Tiling ChooseTiling(Backend backend, ProductShape shape, int64_t column_step, int threads);

// For one image's pixels. The depth is in bytes, and 0 where channels are not mixed.
Tiling ChooseWindowTiling(Backend backend, ProductShape shape, int64_t taps, int threads);

// Inside a model the weights come from afar. Our tile fetches them ahead, and so wins a tie.
Backend ForColdWeights(Backend backend);

int ChooseThreads(ProductShape shape, int available);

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

SequenceThreads ChooseSequenceThreads(ProductShape step, int64_t input_depth, int64_t steps,
                                      int available);

// How many rows of input a recurrent layer projects at once.
int64_t ChooseProjectedRows(ProductShape projection);

}  // namespace jaxint8
