// The vector type of AVX-512, with VNNI or without.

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
inline Floats LoadBfloat16(const uint16_t* from) {
  return (Floats)((Bits)_mm512_cvtepu16_epi32(
                      _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)))
                  << 16);
}
inline Floats LoadFloat16(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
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

// Stores a vector as uint8 codes at row[k], in depth order. Writes only eight codes if no more are
// `wanted`: the next row may be another thread's.
inline void StoreCodes(uint8_t* row, int64_t k, Ints codes, int64_t wanted) {
  const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
  const __m128i bytes = _mm_shuffle_epi8(_mm512_cvtepi32_epi8((__m512i)codes), order);
  __m128i* const at = reinterpret_cast<__m128i*>(row + k);
  wanted > 8 ? _mm_storeu_si128(at, bytes) : _mm_storel_epi64(at, bytes);
}

constexpr int kDepthwiseRows = 4;
// Interleaves the lanes of the lower (kHalf = 0) or upper halves of a and b.
template <int kHalf>
inline Ints Zip(Ints a, Ints b) {
  const Ints lanes = Ints{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + 8 * kHalf;
  return (Ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)lanes, (__m512i)b);
}

// Each lane gets a byte of `a` and a byte of `b`, as two int16.
inline Ints LoadBytePairs(const uint8_t* a, const uint8_t* b) {
  const auto load = [](const uint8_t* from) {
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  };
  return load(a) | load(b) << 16;
}

using Shorts = int16_t __attribute__((vector_size(64)));
inline Shorts MulAddBytes(Ints codes, Ints weights) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)weights);
}

// Shuffles the bytes within each 16 by the indices in `places`. An index of 128 gives 0.
inline Bits ShuffleBytes(Bits x, Bits places) {
  return (Bits)_mm512_shuffle_epi8((__m512i)x, (__m512i)places);
}

// Each four bytes become two lanes of int16: the even ones, and then the odd ones.
inline Ints LoadEvenAndOdd(const char* from) {
  const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  const __m512i order = _mm512_set4_epi32(0x0f0e0b0a, 0x0d0c0908, 0x07060302, 0x05040100);
  return (Ints)_mm512_shuffle_epi8(_mm512_cvtepu8_epi16(bytes), order);
}

// Packs four vectors into one of bytes, in order, saturating after the zero point is added.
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

constexpr int64_t kPanelWidth = 64;
// The prefetch distance is a page, since the CPU's own prefetcher stops at each page's end.
constexpr int64_t kStreamAhead = 4096;

#include "kernels/x86.h"
