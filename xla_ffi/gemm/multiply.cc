#include "gemm/multiply.h"

#include "base/arithmetic.h"
#include "gemm/machine.h"

namespace jaxint8 {

Int8Tile TileOf(const uint8_t* codes, int64_t rows, const Weights& weights, int64_t first_column,
                int64_t columns, int32_t* sums, Destination destination) {
  const int8_t* const first = weights.ColumnAt(first_column);
  const int64_t depth = RoundUp(weights.depth, 8);
  Int8Tile tile{codes,   first, weights.panel_width, weights.panel_bytes, rows, depth,
                columns, sums,  destination};
  tile.column_sums = weights.sums + first_column;
  tile.cold = weights.cold || !StaysInL2(ShapeOf(rows, weights));
  return tile;
}

void MultiplyTile(const Engine& engine, const uint8_t* codes, int64_t rows, const Weights& weights,
                  int64_t first_column, int64_t columns, int32_t* sums, Destination destination,
                  const Band* band) {
  const Int8Tile tile = TileOf(codes, rows, weights, first_column, columns, sums, destination);
  for (int64_t n = first_column; tile.cold && n < first_column + columns; n += 16) {
    __builtin_prefetch(weights.scales + n);  // The epilogue would wait for these.
    __builtin_prefetch(weights.sums + n);
  }
  weights.format->multiply(engine, tile, weights, band);
}

void MultiplyFloats(const float* inputs, int64_t rows, const Weights& weights, int64_t first_column,
                    int64_t columns, float* sums) {
  const Kernels& kernels = *ThisMachine().kernels;
  if (weights.floats) {
    return kernels.multiply_float({inputs, weights.floats + first_column * weights.depth, rows,
                                   weights.depth, columns, sums});
  }
  const Int8Tile own = TileOf(nullptr, rows, weights, first_column, columns, nullptr, {});
  weights.format->multiply_floats({inputs, own.weights, own.panel_width, own.panel_bytes,
                                   weights.scales + first_column, rows, own.depth, columns, sums});
}

}  // namespace jaxint8
