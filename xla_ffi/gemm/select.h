// Every choice that depends on the CPU and the shape: the engine, the tiles and the threads.
// None of them changes a result. benchmarks/sweep.py gives the timings behind the rules.
#pragma once

#include <cstdint>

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

// Tile columns come out as a multiple of `column_step`.
Tiling ChooseTiling(Backend backend, ProductShape shape, int64_t column_step, int threads);

int ChooseThreads(ProductShape shape, int available);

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
