// AVX-512 with VNNI: the vector type, and an INT8 tile over panels of 64 columns.

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/kernels.h"

namespace jaxint8 {
namespace {

constexpr int kLanes = 16;
constexpr int kFloatTileVectors = 4;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Bits = uint32_t __attribute__((vector_size(64)));

inline __mmask16 FirstLanes(int64_t count) { return (1u << count) - 1; }
inline Floats Load(const float* from) { return _mm512_loadu_ps(from); }
inline Floats LoadFirst(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps(FirstLanes(count), from);
}
inline void Store(float* to, Floats x) { _mm512_storeu_ps(to, x); }
inline void StoreFirst(float* to, Floats x, int64_t count) {
  _mm512_mask_storeu_ps(to, FirstLanes(count), x);
}
inline Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats Min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats Max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats Root(Floats x) { return _mm512_sqrt_ps(x); }
inline Ints Round(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
inline bool Any(Ints x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x) != 0; }
inline float Largest(Floats x) { return _mm512_reduce_max_ps(x); }
inline float Sum(Floats x) { return _mm512_reduce_add_ps(x); }

// Writes only eight codes if no more are `wanted`: the next row may be another thread's.
inline void StoreCodes(uint8_t* row, int64_t k, Ints codes, int64_t wanted) {
  const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
  const __m128i bytes = _mm_shuffle_epi8(_mm512_cvtepi32_epi8((__m512i)codes), order);
  __m128i* const at = reinterpret_cast<__m128i*>(row + k);
  wanted > 8 ? _mm_storeu_si128(at, bytes) : _mm_storel_epi64(at, bytes);
}

constexpr int kDepthwiseRows = 4;
// Each lane's unsigned codes times its signed weights, of which only one is not zero.
inline void MulAddOneByte(Ints codes, Ints weights, Ints& sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
}
// The lanes of one half of a and b, in turn.
template <int kHalf>
inline Ints Zip(Ints a, Ints b) {
  const Ints lanes = Ints{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + 8 * kHalf;
  return (Ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)lanes, (__m512i)b);
}

// As assembly, so that this file still builds for CPUs without bfloat16, which never run it.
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

// Four vectors as bytes, one after another, saturated once the zero point is added.
inline Ints PackCodes(const Ints (&x)[4], int32_t zero_point, bool in_depth_order) {
  const auto half = [&](Ints a, Ints b) {
    return _mm512_adds_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b),
                             _mm512_set1_epi16(zero_point));
  };
  const __m512i bytes =
      _mm512_permutexvar_epi32((__m512i)Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15},
                               _mm512_packus_epi16(half(x[0], x[1]), half(x[2], x[3])));
  const __m512i order = _mm512_set4_epi32(0x0f0e0b0a, 0x0d0c0908, 0x07060302, 0x05040100);
  return (Ints)(in_depth_order ? _mm512_shuffle_epi8(bytes, order) : bytes);
}

#include "kernels/x86.h"
// The shared kernels come last: they are written over everything above.
#include "kernels/vector_kernels.h"

constexpr int64_t kPanelWidth = 64;
constexpr int64_t kStreamAhead = 4096;  // A page: the CPU's own prefetcher stops at each one's end.

template <int kRows, int kVectors, bool kInPlace>
[[gnu::noinline]] void Int8Block(const Int8Tile& tile, const Windows& windows, int64_t row,
                                 int64_t column, const int8_t* upcoming) {
  // One row has too few accumulators to cover vpdpbusd's latency, so it keeps two sets.
  constexpr int kSets = kRows == 1 ? 2 : 1;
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
      } else if (kRows > 1) {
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

#include "kernels/table.h"

}  // namespace

const Kernels kAvx512Kernels = MakeKernels("avx512_vnni", kPanelWidth, /*needs_headroom=*/false,
                                           TileTraits{64, 6}, Costs{400e3, 2.0, 64});

}  // namespace jaxint8
