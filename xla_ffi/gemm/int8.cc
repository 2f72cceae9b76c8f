// INT8 panels, as weights.h describes them, and the slow route that keeps their sums exact.
#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "gemm/machine.h"
#include "gemm/multiply.h"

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

// Whether float32 may have rounded a sum of the tile. A sum is rounded only once it is complete, so
// one that comes back small is exact.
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

int64_t PanelBytes(int64_t depth, int64_t width) {
  return RoundUp(depth, std::max<int64_t>(width, 8)) * width;
}

void Multiply(const Engine& engine, const Int8Tile& tile, const Weights& weights,
              const Band* band) {
  const int unsaturated = UnsaturatedBits(engine, weights);
  const int unrounded = UnroundedBits(engine, weights);
  if (unsaturated == 8) {
    engine.Run(tile, band);
    if (unrounded == 8 || !MayBeRounded(tile)) return;
  }
  MultiplyByDigits(engine, tile, band, std::min(unsaturated, unrounded));
}

void MultiplyMixed(const MixedTile& tile) { ThisMachine().kernels->multiply_mixed(tile); }

void ReadColumn(const Weights& weights, int64_t column, int64_t first, int64_t count,
                int8_t* values) {
  const int64_t line = 4 * weights.panel_width;
  const int8_t* from = weights.ColumnAt(column) + first / 4 * line;
  for (int64_t k = 0; k < count; k += 8, from += 2 * line) {
    for (int pair = 0; pair < 4; ++pair) {
      std::memcpy(values + k + 2 * pair, from + pair % 2 * line + pair / 2 * 2, 2);
    }
  }
}

}  // namespace

bool IsExactInOnePass(const Engine& engine, const Weights& weights) {
  return UnsaturatedBits(engine, weights) == 8 && UnroundedBits(engine, weights) == 8;
}

const WeightFormat kInt8Format{
    "int8",   0x3138494a /* JI81 */, /*group=*/0, /*is_plain=*/true, 1, PanelBytes,
    Multiply, MultiplyMixed,         ReadColumn};

}  // namespace jaxint8
