// The float product, which lets a layer stay in float inside a fused call.

template <int kRows, int kVectors>
[[gnu::noinline]] void FloatBlock(const FloatTile& tile, int64_t row, int64_t column) {
  const int64_t depth = tile.depth;
  const float* const inputs = tile.inputs + row * depth;
  const float* weights =
      tile.weights + column / kFloatPanel * depth * kFloatPanel + column % kFloatPanel;
  Floats sums[kRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k, weights += kFloatPanel) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats x = Splat(inputs[r * depth + k]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = MulAdd(x, Load(weights + v * kLanes), sums[r][v]);
      }
    }
  }
  float* const out = tile.sums + row * tile.columns + column;
  const int64_t stride = tile.columns;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) Store(out + r * stride + v * kLanes, sums[r][v]);
  }
}

void MultiplyFloat(const FloatTile& tile) {
  for (int64_t column = 0; column < tile.columns; column += kFloatTileVectors * kLanes) {
    WithConstant<kFloatTileVectors>((tile.columns - column) / kLanes, [&](auto vectors) {
      ForEachRowGroup<6>(tile.rows, [&](auto height, int64_t row) {
        FloatBlock<decltype(height)::value, decltype(vectors)::value>(tile, row, column);
      });
    });
  }
}
