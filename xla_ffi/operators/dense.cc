#include "operators/dense.h"

#include "base/pages.h"

namespace jaxint8 {

void Dense(const Rows& rows, const Product& product, Activation activation, const float* residual,
           float* out, Backend backend, Pool& pool) {
  const int64_t columns = product.weights.columns;
  Team team(pool, ChooseThreads(backend, ShapeOf(rows.count, product.weights), pool.Threads()));
  PreferHugePages(out, rows.count * columns * sizeof(float));
  TiledProduct tiles(product, backend, rows.count, team);
  tiles.Run(rows, [&](const Tile& tile) {
    const int64_t corner = tile.first_row * columns + tile.first_column;
    tiles.Finish(tile, out + corner, columns, activation, residual ? residual + corner : nullptr);
  });
}

void Matmul(const Rows& rows, const Weights& weights, int32_t* out, Backend backend, Pool& pool) {
  Team team(pool, ChooseThreads(backend, ShapeOf(rows.count, weights), pool.Threads()));
  PreferHugePages(out, rows.count * weights.columns * sizeof(int32_t));
  TiledProduct(Product{weights}, backend, rows.count, team).Run(rows, [&](const Tile& tile) {
    const int32_t* const column_sums = weights.sums + tile.first_column;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const uint32_t* const sums = static_cast<const uint32_t*>(tile.sums) + row * tile.stride;
      const uint32_t zero_point = tile.scales[row].zero_point;
      int32_t* const to = out + (tile.first_row + row) * weights.columns + tile.first_column;
      for (int64_t n = 0; n < tile.columns; ++n) to[n] = sums[n] - zero_point * column_sums[n];
    }
  });
}

}  // namespace jaxint8
