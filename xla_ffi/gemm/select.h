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

// For a product that runs `repeats` times, with the threads meeting after each.
int ChooseThreads(ProductShape shape, int64_t repeats, int available);

// Whether threads should each take whole sequences, rather than share every step's columns.
bool SplitsSequencesByRow(ProductShape step, int threads);

// How many rows of input a recurrent layer projects at once.
int64_t ChooseProjectedRows(ProductShape projection);

}  // namespace jaxint8
