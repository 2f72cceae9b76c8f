// AVX-512 with VNNI: an INT8 tile over panels of 64 columns, and products of bfloat16 pairs.
#include "kernels/kernels.h"
#include "kernels/x86_intrinsics.h"

namespace jaxint8 {
namespace {

#include "kernels/avx512_vectors.h"

// Adds each lane's uint8 codes times its four int8 weights, of which only one is not zero.
inline void MulAddOneByte(Ints codes, Ints weights, Ints& sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
}
inline void MulAddQuads(Ints codes, Ints weights, Ints& sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
}
inline void MulAddShorts(Ints a, Ints b, Ints& sums) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}
// Products of bfloat16 pairs. They are assembly, so that this file still builds for CPUs without
// bfloat16, which never run them.
constexpr bool kHasPairs = true;
inline Floats Pair(Floats a, Floats b) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(b), "v"(a));
  const Ints lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Floats)_mm512_permutexvar_epi16((__m512i)(lanes * 0x10001 + 0x100000), halves);
}
inline Floats MulAddPairs(Floats a, Floats b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// The shared kernels come last: they are written over everything above.
#include "kernels/vector_kernels.h"
// These use their helpers.
#include "kernels/depthwise_quads.h"
#include "kernels/thin_quads.h"
#include "kernels/winograd.h"

template <int kRows, int kVectors, bool kInPlace>
[[gnu::noinline]] void Int8Block(const Int8Tile& tile, const Windows& windows, int64_t row,
                                 int64_t column, const int8_t* upcoming) {
  // One row or one vector has too few accumulators to cover vpdpbusd's latency, so it keeps two
  // sets.
  constexpr int kSets = kRows == 1 || kVectors == 1 ? 2 : 1;
  const int64_t depth = windows.channels, taps = kInPlace ? windows.taps : 1;
  const int8_t* weights = tile.weights + column / kPanelWidth * tile.panel_bytes;
  Ints sums[kSets][kRows][kVectors] = {};
  Fetch(tile.destination, row, kRows, column, kVectors * kLanes);
  const bool streams = !kInPlace && Streams(tile, row);
  int64_t tap = 0;
  do {
    if (kInPlace && AreAllZeros<kRows>(windows, tap, row)) {
      weights += depth * kPanelWidth;
      continue;
    }
    const uint8_t* codes[kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) codes[r] = CodesAt<kInPlace>(tile, windows, tap, row + r);
    int64_t k = 0;
    do {
      if (streams) {
        FetchLines<4 * kSets>(weights + kStreamAhead);
      } else if (kRows > 1 &&
                 kVectors * kLanes == kPanelWidth) {  // Only the last panel is narrower.
        __builtin_prefetch(upcoming += 64, 0, 2);
      }
#pragma GCC unroll 2
      for (int set = 0; set < kSets; ++set, weights += 4 * kPanelWidth) {
        __m512i quads[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) quads[v] = _mm512_loadu_si512(weights + v * 64);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const __m512i a = _mm512_set1_epi32(LoadFourCodes(codes[r] + k + 4 * set));
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            // With the intrinsic, GCC copies every accumulator in every iteration.
            asm("vpdpbusd %2, %1, %0" : "+v"(sums[set][r][v]) : "v"(a), "v"(quads[v]));
          }
        }
      }
    } while ((k += 4 * kSets) < depth);
  } while (++tap < taps);
  int32_t* const out = tile.sums + row * tile.columns + column;
  const int64_t stride = tile.columns;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Ints total = kSets == 1 ? sums[0][r][v] : sums[0][r][v] + sums[kSets - 1][r][v];
      _mm512_storeu_si512(out + r * stride + v * kLanes, (__m512i)total);
    }
  }
}

template <bool kInPlace>
void MultiplyInt8(const Int8Tile& tile, const Windows& windows) {
  for (int64_t column = 0; column < tile.columns; column += kPanelWidth) {
    WithConstant<4>(Least(tile.columns - column, kPanelWidth) / kLanes, [&](auto vectors) {
      // Four groups of rows each fetch a quarter of the next panel into L2 as they work.
      const int8_t* const next = tile.weights + (column / kPanelWidth + 1) * tile.panel_bytes;
      int64_t group = 0;
      ForEachRowGroup<6>(tile.rows, [&](auto height, int64_t row) {
        Int8Block<decltype(height)::value, decltype(vectors)::value, kInPlace>(
            tile, windows, row, column, next + group++ % 4 * (tile.panel_bytes / 4));
      });
    });
  }
}

// What int4_strips.h needs.
constexpr int kTileRows = 6;
template <int kRows>
inline void DenseBlock(const Int8Tile& tile, int64_t row, int64_t column, const int8_t* upcoming) {
  WithConstant<4>(Least(tile.columns - column, kPanelWidth) / kLanes, [&](auto vectors) {
    Int8Block<kRows, decltype(vectors)::value, false>(tile, {nullptr, 1, 0, 0, tile.depth}, row,
                                                      column, upcoming);
  });
}
inline Ints FirstSums(const Int8Tile&, int64_t /*column*/) { return Ints{}; }
inline void MulAddNibbles(Ints codes, Ints nibbles, Ints& sums) {
  MulAddQuads(codes, nibbles, sums);
}
#include "kernels/int4_strips.h"
#include "kernels/table.h"

}  // namespace

extern const Kernels kAvx512VnniKernels = MakeKernels(
    "avx512_vnni", kPanelWidth, /*needs_headroom=*/false, TileTraits{64, 6}, Costs{400e3, 2.0, 64},
    &kWinograd<1>, {FinishPixels<QuadSums>, QuadSumsPay, SlideQuads});

}  // namespace jaxint8
