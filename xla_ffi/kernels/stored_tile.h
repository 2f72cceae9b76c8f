// Products with a model's own float weights, in the order and the type in which it stores them.

// Adds some rows of weights to all the sums, so that the weights are read in their own order.
template <int kSteps, typename Matrix>
[[gnu::always_inline]] inline void AddStoredRows(const StoredTile& tile, const Matrix& matrix,
                                                 int64_t k) {
  const auto add = [&](int64_t n, const auto& read) __attribute__((always_inline)) {
    Floats weights[kSteps];
#pragma GCC unroll 4
    for (int i = 0; i < kSteps; ++i) weights[i] = read(matrix.data + (k + i) * matrix.stride + n);
    for (int64_t row = 0; row < tile.rows; ++row) {
      float* const sums = tile.sums + row * tile.sums_stride + n;
      Floats sum = k ? Load(sums) : Floats{};
#pragma GCC unroll 4
      for (int i = 0; i < kSteps; ++i) {
        sum = MulAdd(Splat(tile.inputs[row * tile.depth + k + i]), weights[i], sum);
      }
      Store(sums, sum);
    }
  };
  int64_t n = 0;
  for (; n + kLanes <= tile.columns; n += kLanes) {
    __builtin_prefetch(matrix.data + (k + kSteps + n / kLanes % kSteps) * matrix.stride + n);
    add(n, [](const auto* from) { return Matrix::Read(from); });
  }
  if (n < tile.columns)
    add(n, [&](const auto* from) { return Matrix::Read(from, tile.columns - n); });
}

void MultiplyStoredRows(const StoredTile& shared) {
  const StoredTile tile = shared;  // So that stores cannot alias its fields.
  WithStored(tile.weights, [&](const auto& matrix) {
    int64_t k = 0;
    for (; k + 4 <= tile.depth; k += 4) AddStoredRows<4>(tile, matrix, k);
    for (; k < tile.depth; ++k) AddStoredRows<1>(tile, matrix, k);
  });
}

// Multiplies kRows rows by four columns. Columns past the end repeat the last.
template <int kRows, typename Matrix>
[[gnu::noinline]] void StoredColumnsBlock(const StoredTile& tile, const Matrix& matrix, int64_t row,
                                          int64_t column) {
  const int64_t depth = tile.depth;
  const float* const inputs = tile.inputs + row * depth;
  decltype(+matrix.data) columns[4];
  for (int n = 0; n < 4; ++n) {
    columns[n] = matrix.data + Least(column + n, tile.columns - 1) * matrix.stride;
  }
  Floats sums[kRows][4] = {};
  const auto add = [&](int64_t k, auto... count) __attribute__((always_inline)) {
    Floats x[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r)
      x[r] = Stored<float, Load>::Read(inputs + r * depth + k, count...);
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) {
      const Floats weights = Matrix::Read(columns[n] + k, count...);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[r][n] = MulAdd(x[r], weights, sums[r][n]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) add(k);
  if (k < depth) add(k, depth - k);
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n)
      tile.sums[(row + r) * tile.sums_stride + column + n] = Sum(sums[r][n]);
  }
}

void MultiplyStoredColumns(const StoredTile& tile) {
  WithStored(tile.weights, [&](const auto& matrix) {
    for (int64_t column = 0; column < tile.columns; column += 4) {
      ForEachRowGroup<3>(tile.rows, [&](auto height, int64_t row) {
        StoredColumnsBlock<decltype(height)::value>(tile, matrix, row, column);
      });
    }
  });
}
