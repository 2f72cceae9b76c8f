// Prefetches each panel a little ahead of its reader, and then the panel that will take its place.
// Fetching the whole next strip instead reads memory about a sixth slower on Zen 3. Fetching into
// L1 instead of L2 is a tenth slower on Zen 4.
template <int kPanels>
[[gnu::always_inline]] inline void FetchInPanels(const int8_t* const* panels, int64_t read,
                                                 int64_t panel_bytes) {
  constexpr int64_t kBytesAhead = 6144;  // The panels share this distance.
  const int64_t ahead = read + kBytesAhead / kPanels;
  const int64_t offset = ahead < panel_bytes ? ahead : ahead + (kPanels - 1) * panel_bytes;
#pragma GCC unroll 4
  for (int at = 0; at < kPanels; ++at) FetchLines<1>(panels[at] + offset);
}

// The INT8 tile of x86 without VNNI.
//
// Eight steps of depth cost five instructions, not six: the two vpmaddubsw results hold halves of
// the same groups of four weights, and headroom lets them be added before they are widened.
template <int kRows, int kVectors, int kWidth, bool kInPlace>
[[gnu::always_inline]] inline void Int8Rows(const Int8Tile& tile, const Windows& windows,
                                            int64_t row, uint64_t column, const int8_t* upcoming) {
  constexpr int64_t kQuadBytes = 4 * kWidth;
  const int64_t depth = windows.channels, taps = kInPlace ? windows.taps : 1;
  const int8_t* weights[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const uint64_t at = column + v * kLanes;
    weights[v] = tile.weights + at / kWidth * tile.panel_bytes + at % kWidth * 4;
  }
  Ints sums[kRows][kVectors] = {};
  Fetch(tile.destination, row, kRows, column, kVectors * kLanes);
  const bool streams = !kInPlace && Streams(tile, row);
  int64_t tap = 0;
  do {
    if (kInPlace && AreAllZeros<kRows>(windows, tap, row)) {
      for (int v = 0; v < kVectors; ++v) weights[v] += depth * kWidth;
      continue;
    }
    const uint8_t* codes[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) codes[r] = CodesAt<kInPlace>(tile, windows, tap, row + r);
    int64_t k = 0;
    do {
      if (streams && kWidth == kLanes) {
        FetchInPanels<kVectors>(weights, k * kWidth, tile.panel_bytes);
      } else if (streams) {
        FetchLines<kVectors * kLanes / 8>(upcoming + kVectors * kLanes * k);
      } else if (kRows > 1) {
        __builtin_prefetch(upcoming + 8 * k, 0, 2);
      }
      Ints first[kVectors], second[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        __builtin_memcpy(&first[v], weights[v] + k * kWidth, sizeof(Ints));
        __builtin_memcpy(&second[v], weights[v] + k * kWidth + kQuadBytes, sizeof(Ints));
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const Ints a = Ints{} + LoadFourCodes(codes[r] + k);
        const Ints b = Ints{} + LoadFourCodes(codes[r] + k + 4);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] += AddNeighbours(MulAddBytes(a, first[v]) + MulAddBytes(b, second[v]));
          asm volatile("" : "+v"(sums[r][v]));  // Stops a reordering that spills registers.
        }
      }
    } while ((k += 8) < depth);
    for (int v = 0; v < kVectors; ++v) weights[v] += depth * kWidth;
    if constexpr (kRows > 1) upcoming += 8 * depth;
  } while (++tap < taps);
  float* const out = reinterpret_cast<float*>(tile.sums + row * tile.columns + column);
  const int64_t stride = tile.columns;
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) Store(out + r * stride + v * kLanes, (Floats)sums[r][v]);
  }
}

// Several groups of rows in one call, whose cost would otherwise show at a small depth.
template <int kRows, int kVectors, int kWidth, bool kInPlace>
[[gnu::noinline]] void Int8Block(const Int8Tile& shared_tile, const Windows& shared_windows,
                                 int64_t row, int64_t column, const int8_t* upcoming,
                                 int64_t groups = 1) {
  const Int8Tile tile = shared_tile;  // So that stores cannot alias their fields.
  const Windows windows = shared_windows;
  for (; groups > 0; --groups, row += kRows) {
    Int8Rows<kRows, kVectors, kWidth, kInPlace>(tile, windows, row, column, upcoming);
  }
}
