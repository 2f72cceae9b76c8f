// 4-bit weights on an ISA with dot products of bytes, whose panels are four vectors wide.
//
// A few rows multiply the bare nibbles. With more rows, each would pay for applying the groups'
// steps. So the first group of rows unpacks the panel as it multiplies, and leaves it in cache as
// an INT8 strip for the other rows.

// The partial sums of int4_tile.h.
struct Partial {
  static constexpr int16_t kCentre = 0;
  static constexpr uint32_t kOne = 1;

  static void Add(Ints codes, Ints nibbles, Ints& sums) { MulAddNibbles(codes, nibbles, sums); }
  static Bits Times(Ints sums, Bits step) { return (Bits)sums * step; }
};

#include "kernels/int4_tile.h"

constexpr int kMostNibbleRows = 4;
static_assert(2 * kMostNibbleRows >= kTileRows);  // So a first group is over half full.

// Multiplies the first kRows rows by a panel, which it unpacks into `strip`. If other rows follow,
// it prefetches half a panel from `upcoming` on.
template <int kRows>
[[gnu::noinline]] void UnpackingBlock(const Int8Tile& tile, int64_t column, int8_t* strip,
                                      const int8_t* upcoming) {
  constexpr int64_t kLine = 4 * kPanelWidth;
  const int64_t depth = tile.depth, columns = Least(tile.columns - column, kPanelWidth);
  const int64_t kept = tile.rows > kRows ? 2 * kLine : 0;  // Else no other rows need the strip.
  const uint8_t* const codes = tile.codes;
  const int8_t *line = tile.weights + column / kPanelWidth * tile.panel_bytes, *group_bytes = line;
  Fetch(tile.destination, 0, kRows, column, columns);
  Ints sums[kRows][4];
#pragma GCC unroll 32
  for (int i = 0; i < 4 * kRows; ++i) sums[i / 4][i % 4] = FirstSums(tile, column + i % 4 * kLanes);
  const auto advance = [&]() __attribute__((always_inline)) {
    FetchLines<kLine / 64>(line + kAheadOfPanel);
    FetchLines<(kLine + 64) / 128>(upcoming);
    line += kLine, upcoming += kept / 4;
  };
  for (int64_t k = 0, group = 0; k < depth; group = (group + 1) % kInt4BlockGroups) {
    if (group == 0) group_bytes = line, advance();
    Grid grids[4];
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) grids[v] = Grid::Of(LoadBits(group_bytes + 4 * v * kLanes), group);
    const int64_t end = Least(k + kInt4Group, depth);
    do {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        asm volatile("" : "+m"(grids), "+r"(line));  // No register is free to hold either.
        Ints values[4];
#pragma GCC unroll 4
        for (int v = 0; v < 4; ++v) {
          const Bits both = LoadBits(line + 4 * v * kLanes);
          values[v] = grids[v].Values(half ? HighNibbles(both) : LowNibbles(both));
          __builtin_memcpy(strip + half * kLine + 4 * v * kLanes, &values[v], sizeof(Ints));
        }
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const Ints four = Splat(LoadFourCodes(codes + r * depth + k + 4 * half));
#pragma GCC unroll 4
          for (int v = 0; v < 4; ++v) MulAddQuads(four, values[v], sums[r][v]);
        }
      }
      advance(), strip += kept;
    } while ((k += 8) < end);
  }
  float* const out = reinterpret_cast<float*>(tile.sums + column);
  const int64_t stride = tile.columns;
#pragma GCC unroll 32
  for (int i = 0; i < 4 * kRows; ++i) {
    const int64_t n = i % 4 * kLanes;
    if (n < columns) Store(out + i / 4 * stride + n, (Floats)sums[i / 4][i % 4]);
  }
}

void MultiplyInt4(const Int8Tile& tile, void* spare) {
  if (tile.rows <= kMostNibbleRows) {
    return MultiplyNibbles<kMostNibbleRows, kMostNibbleRows, kPanelWidth>(tile, spare);
  }
  int8_t* const strip = static_cast<int8_t*>(spare);
  Int8Tile plain = tile;
  plain.weights = strip, plain.panel_bytes = 0, plain.cold = false;
  const int64_t groups = (tile.rows + kTileRows - 1) / kTileRows;
  const int64_t share = tile.panel_bytes / Least(groups, 4);
  for (int64_t column = 0; column < tile.columns; column += kPanelWidth) {
    // The first groups of rows each fetch a share of the next panel.
    const int8_t* const next = tile.weights + (column / kPanelWidth + 1) * tile.panel_bytes;
    int64_t group = 0;
    ForEachRowGroup<kTileRows>(tile.rows, [&](auto height, int64_t row) {
      constexpr int kRows = decltype(height)::value;
      const int8_t* const upcoming = next + group++ % 4 * share;
      if (row > 0) return DenseBlock<kRows>(plain, row, column, upcoming);
      if constexpr (2 * kRows > kTileRows) UnpackingBlock<kRows>(tile, column, strip, upcoming);
    });
  }
}
