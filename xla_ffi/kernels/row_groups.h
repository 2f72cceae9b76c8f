// Splits a tile's rows into groups whose accumulators fit the registers.
// The blocks that it calls are never inlined: GCC then keeps some accumulators on the stack.

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>) for a run-time count in [1, kMost].
template <int kMost, typename Body>
inline void WithConstant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

// Calls body(Constant<height>, first_row). The last two groups share their rows evenly, since a
// group of one row is limited by loading the weights.
template <int kMost, typename Body>
inline void ForEachRowGroup(int64_t rows, const Body& body) {
  for (int64_t row = 0; row < rows;) {
    const int64_t left = rows - row;
    const int64_t height = left <= kMost ? left : left < 2 * kMost ? (left + 1) / 2 : kMost;
    WithConstant<kMost>(height, [&](auto constant) { body(constant, row); });
    row += height;
  }
}

[[maybe_unused]] inline int32_t LoadFourCodes(const uint8_t* from) {
  int32_t codes;
  __builtin_memcpy(&codes, from, sizeof codes);
  return codes;
}

// The codes of one tap of a row. A dense row is a single tap.
template <bool kInPlace>
inline const uint8_t* CodesAt(const Int8Tile& tile, const Windows& windows, int64_t tap,
                              int64_t row) {
  if constexpr (!kInPlace) return tile.codes + row * tile.depth;
  return reinterpret_cast<const uint8_t*>(windows.pixels[tap * windows.stride + row]) +
         windows.offset;
}

template <int kRows>
inline bool AreAllZeros(const Windows& windows, int64_t tap, int64_t row) {
  for (int r = 0; r < kRows; ++r) {
    if (windows.pixels[tap * windows.stride + row + r] != windows.zeros) return false;
  }
  return true;
}

// Prefetches the output and residual of some rows. It is always inlined, or the compiler drops it
// as having no effect.
[[gnu::always_inline]] inline void Fetch(const Destination& destination, int64_t row, int rows,
                                         int64_t column, int columns) {
  const auto fetch = [&](const float* data, int64_t stride) __attribute__((always_inline)) {
    for (int r = 0; data && r < rows; ++r) {
      for (int n = 0; n < columns; n += 16) {
        __builtin_prefetch(data + (row + r) * stride + column + n, 0, 2);
      }
    }
  };
  fetch(destination.out, destination.out_stride);
  if (destination.residual != destination.out)
    fetch(destination.residual, destination.residual_stride);
}

// Whether this group of rows prefetches all the weights. In a taller tile, the groups share that.
inline bool Streams(const Int8Tile& tile, int64_t row) {
  return tile.cold && row == 0 && tile.rows <= 12;
}

template <int kLines>
[[gnu::always_inline]] inline void FetchLines(const int8_t* first) {
#pragma GCC unroll 8
  for (int line = 0; line < kLines; ++line) __builtin_prefetch(first + 64 * line, 0, 2);
}
