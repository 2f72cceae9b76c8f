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

// Multiplies float inputs by int8 weights. Each lane of a panel holds four steps of depth, which
// shifts take out one at a time.
template <int kRows, int kVectors>
[[gnu::noinline]] void MixedBlock(const MixedTile& tile, int64_t row, int64_t column) {
  const int64_t depth = tile.depth, width = tile.panel_width;
  const float* const inputs = tile.inputs + row * depth;
  const int8_t* weights[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const int64_t at = column + v * kLanes;
    weights[v] = tile.weights + at / width * tile.panel_bytes + at % width * 4;
  }
  Floats sums[kRows][kVectors] = {};
  for (int64_t quad = 0; quad < depth / 4; ++quad) {
    const float* const first = inputs + quad / 2 * 8 + quad % 2 * 2;  // See gemm/weights.h.
#pragma GCC unroll 4
    for (int byte = 0; byte < 4; ++byte) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Bits four;
        __builtin_memcpy(&four, weights[v] + quad * 4 * width, sizeof four);
        const Floats w = __builtin_convertvector((Ints)(four << (24 - 8 * byte)) >> 24, Floats);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          sums[r][v] = MulAdd(Splat(first[r * depth + byte / 2 * 4 + byte % 2]), w, sums[r][v]);
        }
      }
    }
  }
  float* const out = tile.sums + row * tile.columns + column;
  const float* const scales = tile.column_scales + column;
  const int64_t stride = tile.columns;
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      Store(out + r * stride + v * kLanes, sums[r][v] * Load(scales + v * kLanes));
    }
  }
}

// The tile's columns are a multiple of 64. A single row takes more of them at once, to keep enough
// sums in flight.
void MultiplyMixed(const MixedTile& tile) {
  if (tile.rows == 1) {
    for (int64_t n = 0; n < tile.columns; n += 4 * kLanes) MixedBlock<1, 4>(tile, 0, n);
    return;
  }
  for (int64_t n = 0; n < tile.columns; n += 2 * kLanes) {
    ForEachRowGroup<4>(tile.rows, [&](auto height, int64_t row) {
      MixedBlock<decltype(height)::value, 2>(tile, row, n);
    });
  }
}
