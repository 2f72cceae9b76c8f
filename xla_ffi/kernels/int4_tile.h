// The tile that multiplies 4-bit weights as they are stored.
//
// A weight is (nibble - zero point) * step. The codes, which are the uint8 activations, are
// multiplied by the bare nibbles, and each group's partial sum by its step. The zero points then
// cost one more small product, with each group's total of codes.
//
// `Partial` is the ISA's type for a group's sum. Without VNNI each lane is two int16, with 16
// products in each. Those fit if the nibbles are centred on 8, so a partial sum starts at -8 times
// its codes' total. Such weights need no headroom.

constexpr int64_t kInt4Block = kInt4BlockGroups * kInt4Group;

// The totals of one row's codes in each group of one block.
struct CodeTotals {
  int32_t starts[kInt4BlockGroups];  // The first value of each group's partial sum.
  int32_t even, odd;  // Minus the totals of groups 0 and 2, and of 1 and 3, as int16.
};
static_assert(sizeof(CodeTotals) == kCodeTotalsBytes);

// Fills totals[block][row].
inline void TotalCodes(const Int8Tile& tile, CodeTotals* const totals) {
  using Eight = int16_t __attribute__((vector_size(16)));
  using Four = int32_t __attribute__((vector_size(16)));
  const int64_t rows = tile.rows, depth = tile.depth;
  const auto total = [](const uint8_t* codes, CodeTotals& to) {
    const Eight halves = -(Eight)SumHalvesOfGroups(codes), starts = halves * Partial::kCentre;
    const Eight whole = halves + (Eight)((Four)halves >> 16);
    const Eight pairs{whole[0], whole[4], whole[2], whole[6],
                      whole[0], whole[4], whole[2], whole[6]};
    if (Partial::kCentre) __builtin_memcpy(to.starts, &starts, sizeof starts);
    to.even = ((Four)pairs)[0], to.odd = ((Four)pairs)[1];
  };
  for (int64_t row = 0; row < rows; ++row) {
    const uint8_t* const codes = tile.codes + row * depth;
    CodeTotals* to = totals + row;
    int64_t k = 0;
    for (; k + kInt4Block <= depth; k += kInt4Block, to += rows) total(codes + k, *to);
    if (k == depth) continue;
    uint8_t last[kInt4Block] = {};
    __builtin_memcpy(last, codes + k, depth - k);
    total(last, *to);
  }
}

// What a pass over some columns prefetches. For each line of weights that it reads, it fetches a
// few cache lines from `next` on, `apart` bytes from each other, and `next` grows by `step`. At the
// block that starts at depth `turn`, `next` also grows by `jump`, to reach the following panels.
struct Lookahead {
  const int8_t* next;
  int64_t apart, step, turn = -1, jump = 0;
};

template <int kRows, int kVectors, int kWidth>
[[gnu::noinline]] void Int4Block(const Int8Tile& tile, const CodeTotals* totals, int64_t row,
                                 uint64_t column, Lookahead ahead) {
  constexpr int kFetches = kWidth == kLanes ? kVectors : (kVectors * kLanes + 15) / 16;
  const int64_t depth = tile.depth, rows = tile.rows, panel_bytes = tile.panel_bytes;
  const int8_t* line = tile.weights + column / kWidth * panel_bytes + column % kWidth * 4;
  const auto load = [&](int v) __attribute__((always_inline)) {
    return LoadBits(line + v * kLanes / kWidth * panel_bytes + v * kLanes % kWidth * 4);
  };
  const auto advance = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int i = 0; i < kFetches; ++i) FetchLines<1>(ahead.next + i * ahead.apart);
    line += 4 * kWidth, ahead.next += ahead.step;
  };
  const uint8_t* const codes = tile.codes + row * depth;
  Fetch(tile.destination, row, kRows, column, kVectors * kLanes);
  // The partial sums need the registers, so these stay in memory unless they are few.
  Bits sums[kRows][kVectors], steps[kVectors];
  const auto settle = [&]() __attribute__((always_inline)) {
    if constexpr (kRows > 1) asm("" : "+m"(sums), "+m"(steps));
  };
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Bits{};
  for (int64_t k = 0; k < depth; totals += rows) {
    if (k == ahead.turn) ahead.next += ahead.jump;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Bits own = load(v);
      steps[v] = StepsOf(own);
      const HalfBits step = (HalfBits)steps[v], bytes = (HalfBits)own;
      const Ints even = (Ints)((step & 255) * ((bytes >> 4 & 15) - Partial::kCentre));
      const Ints odd = (Ints)((step >> 8) * ((bytes >> 12) - Partial::kCentre));
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        Ints offsets{};
        MulAddShorts(even, Splat(totals[row + r].even), offsets);
        MulAddShorts(odd, Splat(totals[row + r].odd), offsets);
        sums[r][v] += (Bits)offsets;
      }
    }
    settle(), advance();
    for (int64_t group = 0; group < kInt4BlockGroups && k < depth; ++group) {
      Ints partial[kRows][kVectors];
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = i / kVectors;
        partial[r][i % kVectors] = Partial::kCentre ? Splat(totals[row + r].starts[group]) : Ints{};
      }
      const int64_t end = Least(k + kInt4Group, depth);
      do {
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          Bits nibbles[kVectors];
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            nibbles[v] = half ? HighNibbles(load(v)) : LowNibbles(load(v));
          }
#pragma GCC unroll 8
          for (int r = 0; r < kRows; ++r) {
            const Ints four = Splat(LoadFourCodes(codes + r * depth + k + 4 * half));
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v) Partial::Add(four, (Ints)nibbles[v], partial[r][v]);
          }
          // Loads the line again for its high nibbles, as no register is free to hold it.
          if constexpr (kRows > 2) asm volatile("" : "+r"(line));
        }
        advance();
      } while ((k += 8) < end);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Bits step = SpreadByte<Partial::kOne>(steps[v], group);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r][v] += Partial::Times(partial[r][v], step);
      }
      settle();
    }
  }
  float* const out = reinterpret_cast<float*>(tile.sums + row * tile.columns + column);
  const int64_t stride = tile.columns;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    Store(out + r * stride + v * kLanes, (Floats)sums[r][v]);
  }
}

// How many bytes the prefetches into L2 run ahead of the reads. Narrow panels are read several at a
// time, and share their distance. On Zen 4, a wide panel is 6% slower at 4096 and 3% at 8192.
constexpr int64_t kAheadOfPanel = 6144, kAheadOfNarrowPanels = 16384;

// Returns what to prefetch during one of the passes over `kColumns` columns, of which each group of
// rows makes one. A lone pass over whole panels fetches a little ahead of itself. Otherwise the
// passes share the fetching of the next panels.
template <int kColumns, int kWidth>
inline Lookahead LookaheadOf(const Int8Tile& tile, uint64_t column, int64_t pass, int64_t passes) {
  constexpr int64_t kPanels = (kColumns + kWidth - 1) / kWidth, kLine = 4 * kWidth;
  constexpr int64_t kBlockBytes = (1 + kInt4Block / 8) * kLine;
  const int64_t bytes = tile.panel_bytes;
  const int8_t* const own = tile.weights + column / kWidth * bytes;
  if constexpr (kColumns < kWidth) {
    pass += column % kWidth / kColumns * passes, passes *= kWidth / kColumns;
  }
  if (passes == 1 && kPanels == 1) return {own + kAheadOfPanel, 64, kLine};
  if (passes == 1) {
    const int64_t lead = (kAheadOfNarrowPanels / kPanels + kBlockBytes - 1) / kBlockBytes;
    const int64_t turn = bytes / kBlockBytes - lead;
    if (turn > 0) {
      return {own + bytes - turn * kBlockBytes, bytes, kLine, turn * kInt4Block,
              (kPanels - 1) * bytes};
    }
  }
  const int64_t step = (kLine + passes - 1) / passes;
  const int8_t* const next = own + kPanels * bytes + pass * (bytes / kLine) * step;
  return {next, kPanels > 1 ? bytes : (step * 16 + kColumns - 1) / kColumns, step};
}

// Takes `kVectors` vectors of columns at a time from `column` on, and returns where it stopped.
template <int kMostRows, int kVectors, int kWidth>
int64_t MultiplyNibbles(const Int8Tile& tile, const CodeTotals* totals, int64_t column = 0) {
  constexpr int kColumns = kVectors * kLanes;
  const int64_t passes = (tile.rows + kMostRows - 1) / kMostRows;
  for (; column + kColumns <= tile.columns; column += kColumns) {
    int64_t pass = 0;
    ForEachRowGroup<kMostRows>(tile.rows, [&](auto height, int64_t row) {
      Int4Block<decltype(height)::value, kVectors, kWidth>(
          tile, totals, row, column, LookaheadOf<kColumns, kWidth>(tile, column, pass++, passes));
    });
  }
  return column;
}

// Multiplies a whole tile. It takes four vectors of columns at a time if there are at most
// `kWideRows` rows, and otherwise 16 columns by `kNarrowRows` rows.
template <int kWideRows, int kNarrowRows, int kWidth>
void MultiplyNibbles(const Int8Tile& tile, void* spare) {
  CodeTotals* const totals = static_cast<CodeTotals*>(spare);
  TotalCodes(tile, totals);
  const bool is_wide = tile.rows <= kWideRows || kWideRows >= kNarrowRows;
  const int64_t done = is_wide ? MultiplyNibbles<kWideRows, 4, kWidth>(tile, totals, 0) : 0;
  MultiplyNibbles<kNarrowRows, 16 / kLanes, kWidth>(tile, totals, done);
}
