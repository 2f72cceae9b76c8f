// NEON with the dot-product instructions: the vector type, and an INT8 tile over panels of 16
// columns. It has been verified under emulation, and never timed.
#include <arm_neon.h>

#include "kernels/kernels.h"

namespace jaxint8 {
namespace {

constexpr int kLanes = 4;
constexpr int kFloatTileVectors = 4;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));

// Load and Store also move uint8 codes, so they accept any alignment.
inline Floats Load(const float* from) {
  return (Floats)vld1q_u8(reinterpret_cast<const uint8_t*>(from));
}
inline void Store(float* to, Floats x) { vst1q_u8(reinterpret_cast<uint8_t*>(to), (uint8x16_t)x); }
inline Floats LoadFirst(const float* from, int64_t count) {
  Floats x{};
  for (int lane = 0; lane < kLanes; ++lane) {
    float own = 0;
    if (lane < count) __builtin_memcpy(&own, from + lane, sizeof own);
    x[lane] = own;
  }
  return x;
}
inline Floats LoadBfloat16(const uint16_t* from) { return (Floats)vshll_n_u16(vld1_u16(from), 16); }
inline Floats LoadFloat16(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
inline void StoreFirst(float* to, Floats x, int64_t count) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) to[lane] = x[lane];
  }
}
inline Floats MulAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// NEON's own minimum and maximum would not return the second operand for a NaN.
inline Floats Min(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
inline Floats Max(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
inline Floats Root(Floats x) { return vsqrtq_f32(x); }
inline Ints Round(Floats x) { return vcvtnq_s32_f32(x); }
inline bool Any(Ints x) { return vmaxvq_u32((uint32x4_t)x) != 0; }
inline float Largest(Floats x) { return vmaxvq_f32(x); }
inline float Sum(Floats x) { return vaddvq_f32(x); }

// Stores four codes in depth order. They are half of a group of eight, whose pairs alternate with
// the other half's.
inline void StoreCodes(uint8_t* row, int64_t k, Ints codes, int64_t /*wanted*/) {
  uint8_t* const to = row + k / 8 * 8 + k % 8 / 2;
  to[0] = codes[0], to[1] = codes[1], to[4] = codes[2], to[5] = codes[3];
}

// SDOT multiplies signed by signed, so codes lose 128, and 128 times the weights is added back.
inline int8x16_t Signed(uint8x16_t codes) { return (int8x16_t)veorq_u8(codes, vdupq_n_u8(0x80)); }

constexpr int kDepthwiseRows = 4;
inline void MulAddOneByte(Ints codes, Ints weights, Ints& sums) {
  const Ints lost = vdotq_s32(Ints{}, vdupq_n_s8(-128), (int8x16_t)weights);
  sums = vdotq_s32(sums - lost, Signed((uint8x16_t)codes), (int8x16_t)weights);
}
template <int kHalf>
inline Ints Zip(Ints a, Ints b) {
  return kHalf ? vzip2q_s32(a, b) : vzip1q_s32(a, b);
}
// Shuffles bytes by the indices in `places`. An index of 128 gives 0.
inline Bits ShuffleBytes(Bits x, Bits places) {
  return (Bits)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)places);
}

// Each lane gets a byte of `a` and a byte of `b`, as two int16.
inline Ints LoadBytePairs(const uint8_t* a, const uint8_t* b) {
  return (Ints)vmovl_u8(vzip1_u8(vld1_u8(a), vld1_u8(b)));
}
inline void MulAddShorts(Ints a, Ints b, Ints& sums) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  sums += vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

constexpr bool kHasPairs = false;
inline Floats Pair(Floats, Floats) { __builtin_unreachable(); }
inline Floats MulAddPairs(Floats, Floats, Floats) { __builtin_unreachable(); }

inline Ints PackCodes(const Ints (&x)[4], int32_t zero_point, bool in_depth_order) {
  const auto half = [&](Ints a, Ints b) {
    return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(a), b), vdupq_n_s16(zero_point));
  };
  const uint8x16_t bytes = vqmovun_high_s16(vqmovun_s16(half(x[0], x[1])), half(x[2], x[3]));
  const uint8x16_t order{0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
  return (Ints)(in_depth_order ? vqtbl1q_u8(bytes, order) : bytes);
}

inline void TransposeEight(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for (int corner = 0; corner < 4; ++corner) {
    const int row = corner / 2 * 4, column = corner % 2 * 4;
    const auto at = [&](int i) { return (Ints)Load(from + (row + i) * from_stride + column); };
    const Ints even[] = {Zip<0>(at(0), at(2)), Zip<1>(at(0), at(2))};
    const Ints odd[] = {Zip<0>(at(1), at(3)), Zip<1>(at(1), at(3))};
    for (int i = 0; i < 4; ++i) {
      const Ints turned = i % 2 ? Zip<1>(even[i / 2], odd[i / 2]) : Zip<0>(even[i / 2], odd[i / 2]);
      Store(to + (column + i) * to_stride + row, (Floats)turned);
    }
  }
}

inline Floats Held(Floats x) { return x; }

// The shared kernels come last: they are written over everything above.
#include "kernels/vector_kernels.h"

constexpr int64_t kPanelWidth = 16, kStreamAhead = 2048;
constexpr int kTileRows = 4;

// Multiplies four steps of depth, whose codes are lane kLane of each row's vector.
template <int kLane, int kRows>
[[gnu::always_inline]] inline void MultiplyQuad(const int8_t* weights,
                                                const int8x16_t (&codes)[kRows],
                                                int32x4_t (&sums)[kRows][4]) {
#pragma GCC unroll 4
  for (int v = 0; v < 4; ++v) {
    const int8x16_t quads = vld1q_s8(weights + (kLane * 4 + v) * 16);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r)
      sums[r][v] = vdotq_laneq_s32(sums[r][v], quads, codes[r], kLane);
  }
}

template <int kRows, bool kInPlace>
[[gnu::noinline]] void Int8Block(const Int8Tile& tile, const Windows& windows, int64_t row,
                                 int64_t column) {
  const int64_t depth = windows.channels, taps = kInPlace ? windows.taps : 1;
  const int8_t* weights = tile.weights + column / kPanelWidth * tile.panel_bytes;
  int32x4_t sums[kRows][4];
#pragma GCC unroll 16
  for (int i = 0; i < 4 * kRows; ++i) {
    sums[i / 4][i % 4] = vshlq_n_s32(vld1q_s32(tile.column_sums + column + i % 4 * kLanes), 7);
  }
  Fetch(tile.destination, row, kRows, column, kPanelWidth);
  const bool streams = !kInPlace && Streams(tile, row);
  for (int64_t tap = 0; tap < taps; ++tap) {
    const uint8_t* rows[kRows];
    int8x16_t codes[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) rows[r] = CodesAt<kInPlace>(tile, windows, tap, row + r);
    int64_t k = 0;
    for (; k + 16 <= depth; k += 16, weights += 16 * kPanelWidth) {
      if (streams) FetchLines<4>(weights + kStreamAhead);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) codes[r] = Signed(vld1q_u8(rows[r] + k));
      MultiplyQuad<0>(weights, codes, sums), MultiplyQuad<1>(weights, codes, sums);
      MultiplyQuad<2>(weights, codes, sums), MultiplyQuad<3>(weights, codes, sums);
    }
    if (k == depth) continue;
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r)
      codes[r] = Signed(vcombine_u8(vld1_u8(rows[r] + k), vdup_n_u8(0)));
    MultiplyQuad<0>(weights, codes, sums), MultiplyQuad<1>(weights, codes, sums);
    weights += 8 * kPanelWidth;
  }
  int32_t* const out = tile.sums + row * tile.columns + column;
  const int64_t stride = tile.columns;
#pragma GCC unroll 16
  for (int i = 0; i < 4 * kRows; ++i)
    vst1q_s32(out + i / 4 * stride + i % 4 * kLanes, sums[i / 4][i % 4]);
}

template <bool kInPlace>
void MultiplyInt8(const Int8Tile& tile, const Windows& windows) {
  for (int64_t column = 0; column < tile.columns; column += kPanelWidth) {
    ForEachRowGroup<kTileRows>(tile.rows, [&](auto height, int64_t row) {
      Int8Block<decltype(height)::value, kInPlace>(tile, windows, row, column);
    });
  }
}

// What int4_strips.h needs.
template <int kRows>
inline void DenseBlock(const Int8Tile& tile, int64_t row, int64_t column, const int8_t*) {
  Int8Block<kRows, false>(tile, {nullptr, 1, 0, 0, tile.depth}, row, column);
}
inline Ints FirstSums(const Int8Tile& tile, int64_t column) {
  return vshlq_n_s32(vld1q_s32(tile.column_sums + column), 7);
}
inline void MulAddQuads(Ints codes, Ints weights, Ints& sums) {
  sums = vdotq_s32(sums, Signed((uint8x16_t)codes), (int8x16_t)weights);
}
// Nibbles are unsigned, so the codes can stay so.
inline void MulAddNibbles(Ints codes, Ints nibbles, Ints& sums) {
  sums = (Ints)vdotq_u32((uint32x4_t)sums, (uint8x16_t)codes, (uint8x16_t)nibbles);
}
// The NEON version of the function of this name in x86.h.
inline uint32x4_t SumHalvesOfGroups(const uint8_t* codes) {
  const auto pairs = [&](int group) {
    const uint8_t* const own = codes + group * kInt4Group;
    return (uint32x4_t)vpadalq_u8(vpaddlq_u8(vld1q_u8(own)), vld1q_u8(own + 16));
  };
  return vpaddq_u32(vpaddq_u32(pairs(0), pairs(1)), vpaddq_u32(pairs(2), pairs(3)));
}
#include "kernels/int4_strips.h"
#include "kernels/table.h"

}  // namespace

// The costs are those of two dot products a cycle at 3 GHz.
extern const Kernels kNeonKernels =
    MakeKernels("neon", kPanelWidth, /*needs_headroom=*/false, TileTraits{16, kTileRows},
                Costs{90e3, 1.0, 32}, /*winograd=*/nullptr);

}  // namespace jaxint8
