// AVX-512 without VNNI, as on Skylake: the tile of AVX2, over panels of 64 columns.
#include "kernels/kernels.h"
#include "kernels/x86_intrinsics.h"

namespace jaxint8 {
namespace {

#include "kernels/avx512_vectors.h"

inline Ints AddNeighbours(Shorts x) {
  return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
}
inline void MulAddOneByte(Ints codes, Ints weights, Ints& sums) {
  sums += AddNeighbours(MulAddBytes(codes, weights));
}
inline void MulAddShorts(Ints a, Ints b, Ints& sums) {
  sums += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  asm("" : "+v"(sums));  // Or GCC copies every sum in every iteration.
}

constexpr bool kHasPairs = false;
inline Floats Pair(Floats, Floats) { __builtin_unreachable(); }
inline Floats MulAddPairs(Floats, Floats, Floats) { __builtin_unreachable(); }

// The shared kernels come last: they are written over everything above.
#include "kernels/vector_kernels.h"
// The tile uses their helpers.
#include "kernels/headroom_tile.h"
#include "kernels/winograd.h"

template <bool kInPlace>
void MultiplyInt8(const Int8Tile& tile, const Windows& windows) {
  for (int64_t column = 0; column < tile.columns; column += kPanelWidth) {
    WithConstant<4>(Least(tile.columns - column, kPanelWidth) / kLanes, [&](auto vectors) {
      // Eight groups of rows each fetch an eighth of the next panel into L2 as they work.
      const int8_t* const panel = tile.weights + column / kPanelWidth * tile.panel_bytes;
      int64_t group = 0;
      ForEachRowGroup<4>(tile.rows, [&](auto height, int64_t row) {
        const int8_t* const upcoming =
            !kInPlace && Streams(tile, row)
                ? panel + kStreamAhead
                : panel + tile.panel_bytes + group++ % 8 * (tile.panel_bytes / 8);
        Int8Block<decltype(height)::value, decltype(vectors)::value, kPanelWidth, kInPlace>(
            tile, windows, row, column, upcoming);
      });
    });
  }
}

// clang-format off
#include "kernels/partial_shorts.h"
#include "kernels/int4_tile.h"
// clang-format on

void MultiplyInt4(const Int8Tile& tile, void* spare) {
  MultiplyNibbles<6, 6, kPanelWidth>(tile, spare);
}

#include "kernels/table.h"

}  // namespace

extern const Kernels kAvx512BwKernels =
    MakeKernels("avx512_bw", kPanelWidth, /*needs_headroom=*/true, TileTraits{128.0 / 5, 4},
                Costs{120e3, 1.0, 32}, &kWinograd<2>);

}  // namespace jaxint8
