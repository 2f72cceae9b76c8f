// AVX2 with FMA and F16C: the vector type, and an INT8 tile for CPUs without VNNI.
#include "kernels/kernels.h"
#include "kernels/x86_intrinsics.h"

namespace jaxint8 {
namespace {

constexpr int kLanes = 8;
constexpr int kFloatTileVectors = 2;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));

inline __m256i FirstLanes(int64_t count) {
  return (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count));
}
inline Floats Load(const float* from) { return _mm256_loadu_ps(from); }
inline Floats LoadFirst(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, FirstLanes(count));
}
// The shuffle reads its indices from memory. GCC would spill a sum to keep them in a register.
inline Floats LoadBfloat16(const uint16_t* from) {
  static constexpr Bits kPlaces{0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  __m256i x = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  asm("vpshufb %1, %0, %0" : "+x"(x) : "m"(kPlaces));
  return (Floats)x;
}
inline Floats LoadFloat16(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
inline void Store(float* to, Floats x) { _mm256_storeu_ps(to, x); }
inline void StoreFirst(float* to, Floats x, int64_t count) {
  _mm256_maskstore_ps(to, FirstLanes(count), x);
}
inline Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats Root(Floats x) { return _mm256_sqrt_ps(x); }
inline Ints Round(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
inline bool Any(Ints x) { return !_mm256_testz_si256((__m256i)x, (__m256i)x); }

template <typename Combine>
inline float Reduce(Floats x, const Combine& combine) {
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0x4e));
  return combine(x, _mm256_permute_ps(x, 0xb1))[0];
}
inline float Largest(Floats x) { return Reduce(x, Max); }
inline float Sum(Floats x) {
  return Reduce(x, [](Floats a, Floats b) { return a + b; });
}

// Lane i gets the sum of x[i]. Only the last step crosses the halves, which is slow.
inline Floats SumEach(Floats* x) {
  const auto two = [](Floats a, Floats b) {
    return _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  };
  const auto four = [&](const Floats* own) {
    const Floats a = two(own[0], own[1]), b = two(own[2], own[3]);
    return _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
  };
  const Floats low = four(x), high = four(x + 4);
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
}

inline void StoreCodes(uint8_t* row, int64_t k, Ints codes, int64_t /*wanted*/) {
  const __m256i spread = _mm256_shuffle_epi8(
      (__m256i)codes, _mm256_setr_epi64x(0x80800c0880800400, 0, 0x0c08808004008080, 0));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(row + k),
                   _mm256_castsi256_si128(spread) | _mm256_extracti128_si256(spread, 1));
}

constexpr int kDepthwiseRows = 2;
template <int kHalf>
inline Ints Zip(Ints a, Ints b) {
  return (Ints)_mm256_permute2x128_si256(_mm256_unpacklo_epi32((__m256i)a, (__m256i)b),
                                         _mm256_unpackhi_epi32((__m256i)a, (__m256i)b),
                                         kHalf ? 0x31 : 0x20);
}

using Shorts = int16_t __attribute__((vector_size(32)));
inline Shorts MulAddBytes(Ints codes, Ints weights) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)weights);
}
inline Ints AddNeighbours(Shorts x) {
  return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
}
inline void MulAddOneByte(Ints codes, Ints weights, Ints& sums) {
  sums += AddNeighbours(MulAddBytes(codes, weights));
}
// Shuffles the bytes within each 16 by the indices in `places`. An index of 128 gives 0.
inline Bits ShuffleBytes(Bits x, Bits places) {
  return (Bits)_mm256_shuffle_epi8((__m256i)x, (__m256i)places);
}

// Each lane gets a byte of `a` and a byte of `b`, as two int16.
inline Ints LoadBytePairs(const uint8_t* a, const uint8_t* b) {
  const auto load = [](const uint8_t* from) {
    return _mm256_broadcastq_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
  };
  const Bits places = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x00020002 + 0x80018000;
  return (Ints)_mm256_shuffle_epi8(_mm256_unpacklo_epi8(load(a), load(b)), (__m256i)places);
}
// Each four bytes become two lanes of int16: the even ones, and then the odd ones.
inline Ints LoadEvenAndOdd(const char* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  const Bits places = Bits{0, 1, 4, 5, 8, 9, 12, 13} * 0x00010001 + 0x80028000;
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), (__m256i)places);
}
inline void MulAddShorts(Ints a, Ints b, Ints& sums) {
  sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+v"(sums));  // Or GCC copies every sum in every iteration.
}

constexpr bool kHasPairs = false;
inline Floats Pair(Floats, Floats) { __builtin_unreachable(); }
inline Floats MulAddPairs(Floats, Floats, Floats) { __builtin_unreachable(); }

// Packs four vectors into one of bytes, in order, saturating after the zero point is added.
inline Ints PackCodes(const Ints (&x)[4], int32_t zero_point, bool in_depth_order) {
  const auto half = [&](Ints a, Ints b) {
    const __m256i shorts = _mm256_packs_epi32((__m256i)a, (__m256i)b);
    if (__builtin_constant_p(zero_point) && zero_point == 0) return shorts;
    return _mm256_adds_epi16(shorts, _mm256_set1_epi16(zero_point));
  };
  const __m256i bytes =
      _mm256_permutevar8x32_epi32(_mm256_packus_epi16(half(x[0], x[1]), half(x[2], x[3])),
                                  (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7});
  const __m128i order = _mm_setr_epi32(0x05040100, 0x07060302, 0x0d0c0908, 0x0f0e0b0a);
  return (Ints)(in_depth_order ? _mm256_shuffle_epi8(bytes, _mm256_set_m128i(order, order))
                               : bytes);
}

#include "kernels/x86.h"
// The shared kernels come last: they are written over everything above.
#include "kernels/vector_kernels.h"
// The tile uses their helpers.
#include "kernels/headroom_tile.h"
#include "kernels/thin_tile.h"
#include "kernels/winograd.h"

// A strip of 16 columns stays in L1 while all the rows pass over it.
template <int kPanelWidth, bool kInPlace>
void MultiplyPanels(const Int8Tile& tile, const Windows& windows) {
  int64_t column = 0;
  if (tile.rows == 1) {
    for (; column + 32 <= tile.columns; column += 32) {
      const int8_t* const next = tile.weights + (column + 32) * (tile.panel_bytes / kPanelWidth);
      Int8Block<1, 4, kPanelWidth, kInPlace>(tile, windows, 0, column, next);
    }
  }
  for (; column < tile.columns; column += 16) {
    // The first two groups of rows each fetch half of the next strip as they work.
    const int8_t* const strip = tile.weights + column * (tile.panel_bytes / kPanelWidth);
    const int8_t* const next = strip + 16 * (tile.panel_bytes / kPanelWidth);
    const int64_t later = tile.rows >= 9 ? tile.rows / 3 - 2 : 0, first = tile.rows - 3 * later;
    int64_t group = 0;
    ForEachRowGroup<3>(first, [&](auto height, int64_t row) {
      const int8_t* const upcoming = group < 2 ? next + group++ * 8 * tile.depth : strip;
      Int8Block<decltype(height)::value, 2, kPanelWidth, kInPlace>(tile, windows, row, column,
                                                                   upcoming);
    });
    if (later) Int8Block<3, 2, kPanelWidth, kInPlace>(tile, windows, first, column, strip, later);
  }
}

template <bool kInPlace>
void MultiplyInt8(const Int8Tile& tile, const Windows& windows) {
  if (tile.panel_width == 8) return MultiplyPanels<8, kInPlace>(tile, windows);
  if (tile.panel_width == 16) return MultiplyPanels<16, kInPlace>(tile, windows);
  MultiplyPanels<64, kInPlace>(tile, windows);
}

// clang-format off
#include "kernels/partial_shorts.h"
#include "kernels/int4_tile.h"
// clang-format on

void MultiplyInt4(const Int8Tile& tile, void* spare) {
  if (tile.panel_width == 8) return MultiplyNibbles<2, 5, 8>(tile, spare);
  if (tile.panel_width == 16) return MultiplyNibbles<2, 5, 16>(tile, spare);
  MultiplyNibbles<2, 5, 64>(tile, spare);
}

#include "kernels/table.h"

}  // namespace

extern const Kernels kAvx2Kernels =
    MakeKernels("avx2", /*panel_width=*/8, /*needs_headroom=*/true, TileTraits{64.0 / 5, 6},
                Costs{110e3, 0.5, 24}, &kWinograd<2>, {FinishPixels<ThinSums>, ThinSumsPay});

}  // namespace jaxint8
