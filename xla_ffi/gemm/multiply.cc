#include "gemm/multiply.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr int32_t kExactInFloat = 1 << 24;

// The widest codes, in bits, whose product with `bound` is at most `limit`.
int CodeBits(int64_t bound, int64_t limit) {
  int bits = 8;
  while (bits > 1 && ((1 << bits) - 1) * bound > limit) bits /= 2;
  return bits;
}

int UnsaturatedBits(const Engine& engine, const Weights& weights) {
  return engine.traits.saturates ? CodeBits(weights.group_bound, INT16_MAX) : 8;
}

int UnroundedBits(const Engine& engine, const Weights& weights) {
  return engine.traits.rounds ? CodeBits(weights.column_bound, kExactInFloat) : 8;
}

// A sum is rounded only once it is complete, so one that comes back small is exact.
bool MayBeRounded(const Int8Tile& tile) {
  const int32_t* const sums = tile.sums;
  int large = 0;
  for (int64_t i = 0, count = tile.rows * tile.columns; i < count; ++i) {
    large |= (sums[i] >= kExactInFloat) | (sums[i] <= -kExactInFloat);
  }
  return large;
}

// The slow exact route: one pass for each `bits`-wide digit of the codes.
void MultiplyByDigits(const Engine& engine, const Int8Tile& tile, const Band* band, int bits) {
  const int64_t code_count = band ? band->Bytes() : tile.rows * tile.depth;
  const int64_t sum_count = tile.rows * tile.columns;
  const Scratch<uint8_t> digit_block(code_count + kRowSlack);
  const Scratch<int32_t> partial_block(sum_count);
  const uint8_t* const codes = tile.codes;
  uint8_t* const digits = digit_block.data();
  int32_t* const sums = tile.sums;
  Int8Tile pass = tile;
  pass.codes = digits;
  pass.sums = partial_block.data();
  std::fill_n(sums, sum_count, 0);
  for (int shift = 0; shift < 8; shift += bits) {
    for (int64_t i = 0; i < code_count; ++i) digits[i] = codes[i] >> shift & ((1 << bits) - 1);
    engine.Run(pass, band);
    for (int64_t i = 0; i < sum_count; ++i) sums[i] += pass.sums[i] * (1 << shift);
  }
}

}  // namespace

bool IsExactInOnePass(const Engine& engine, const Weights& weights) {
  return UnsaturatedBits(engine, weights) == 8 && UnroundedBits(engine, weights) == 8;
}

Int8Tile TileOf(const uint8_t* codes, int64_t rows, const Weights& weights, int64_t first_column,
                int64_t columns, int32_t* sums, Destination destination) {
  const int8_t* const first = weights.panels +
                              first_column / weights.panel_width * weights.panel_bytes +
                              first_column % weights.panel_width * 4;
  const int64_t depth = RoundUp(weights.depth, 8);
  Int8Tile tile{codes,   first, weights.panel_width, weights.panel_bytes, rows, depth,
                columns, sums,  destination};
  tile.column_sums = weights.sums + first_column;
  tile.cold = weights.cold || !StaysInL2({rows, depth, weights.columns});
  return tile;
}

void MultiplyTile(const Engine& engine, const uint8_t* codes, int64_t rows, const Weights& weights,
                  int64_t first_column, int64_t columns, int32_t* sums, Destination destination,
                  const Band* band) {
  const Int8Tile tile = TileOf(codes, rows, weights, first_column, columns, sums, destination);
  for (int64_t n = first_column; tile.cold && n < first_column + columns; n += 16) {
    __builtin_prefetch(weights.scales + n);  // The epilogue would wait for these.
    __builtin_prefetch(weights.sums + n);
  }
  const int unsaturated = UnsaturatedBits(engine, weights);
  const int unrounded = UnroundedBits(engine, weights);
  if (unsaturated == 8) {
    engine.Run(tile, band);
    if (unrounded == 8 || !MayBeRounded(tile)) return;
  }
  MultiplyByDigits(engine, tile, band, std::min(unsaturated, unrounded));
}

void MultiplyFloats(const float* inputs, int64_t rows, const Weights& weights, int64_t first_column,
                    int64_t columns, float* sums) {
  const Kernels& kernels = *ThisMachine().kernels;
  if (weights.floats) {
    return kernels.multiply_float({inputs, weights.floats + first_column * weights.depth, rows,
                                   weights.depth, columns, sums});
  }
  const Int8Tile own = TileOf(nullptr, rows, weights, first_column, columns, nullptr, {});
  kernels.multiply_mixed({inputs, own.weights, own.panel_width, own.panel_bytes,
                          weights.scales + first_column, rows, own.depth, columns, sums});
}

}  // namespace jaxint8
