#include "gemm/stored.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// Long runs of each row of weights come from memory faster, and their sums must stay in L1.
constexpr int64_t kMostStreamedSums = 4096;

FloatMatrix From(const StoredWeights& weights, int64_t column) {
  const int64_t at =
      column / weights.inner * weights.depth * weights.inner + column % weights.inner;
  const int64_t bytes = weights.type == FloatType::kFloat32 ? 4 : 2;
  return {static_cast<char*>(weights.data) + at * bytes,
          weights.inner == 1 ? weights.depth : weights.inner, 1, weights.type};
}

}  // namespace

Tiling ChooseStoredTiling(const StoredWeights& weights, int64_t rows, int64_t columns,
                          int threads) {
  if (weights.inner == 1) return {rows, kFloatPanel, ThisMachine().native};
  const int64_t tiles = RoundUp(CeilDiv(columns * rows, kMostStreamedSums), threads);
  return {rows, RoundUp(CeilDiv(columns, tiles), kFloatPanel), ThisMachine().native};
}

void MultiplyStored(const float* inputs, int64_t rows, const StoredWeights& weights,
                    int64_t first_column, int64_t columns, float* sums, int64_t stride) {
  const Kernels& kernels = *ThisMachine().kernels;
  StoredTile tile{inputs, From(weights, first_column), rows, weights.depth, columns, sums, stride};
  if (weights.inner == 1) return kernels.multiply_stored_columns(tile);
  for (int64_t at = first_column, end = at + columns; at < end; at += tile.columns) {
    tile.weights = From(weights, at), tile.sums = sums + (at - first_column);
    tile.columns = std::min(end - at, weights.inner - at % weights.inner);
    kernels.multiply_stored_rows(tile);
  }
}

}  // namespace jaxint8
