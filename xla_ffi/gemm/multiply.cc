#include "gemm/multiply.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// The widest codes, in bits, that the engine multiplies exactly by these weights.
int ExactCodeBits(Engine engine, const Weights& weights) {
  const Machine& machine = ThisMachine();
  const bool onednn = engine == Engine::kOneDnn;
  const bool saturates = onednn ? machine.onednn->saturates : machine.kernels->needs_headroom;
  const bool rounds = onednn && machine.onednn->rounds;
  int bits = 8;
  for (; bits > 1; bits /= 2) {
    const int64_t largest = (1 << bits) - 1;
    if ((!saturates || largest * weights.group_bound <= INT16_MAX) &&
        (!rounds || largest * weights.column_bound <= 1 << 24)) {
      break;
    }
  }
  return bits;
}

// The slow exact route: one pass for each `bits`-wide digit of the codes.
void MultiplyByDigits(void (*multiply)(const Int8Tile&), const Int8Tile& tile, int bits) {
  const int64_t code_count = tile.rows * tile.depth, sum_count = tile.rows * tile.columns;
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
    multiply(pass);
    for (int64_t i = 0; i < sum_count; ++i) sums[i] += pass.sums[i] * (1 << shift);
  }
}

}  // namespace

bool IsExactInOnePass(Engine engine, const Weights& weights) {
  return ExactCodeBits(engine, weights) == 8;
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

void MultiplyTile(Engine engine, const uint8_t* codes, int64_t rows, const Weights& weights,
                  int64_t first_column, int64_t columns, int32_t* sums, Destination destination) {
  const Int8Tile tile = TileOf(codes, rows, weights, first_column, columns, sums, destination);
  for (int64_t n = first_column; tile.cold && n < first_column + columns; n += 16) {
    __builtin_prefetch(weights.scales + n);  // The epilogue would wait for these.
    __builtin_prefetch(weights.sums + n);
  }
  const auto multiply =
      engine == Engine::kOneDnn ? onednn::Multiply : ThisMachine().kernels->multiply_int8;
  const int bits = ExactCodeBits(engine, weights);
  bits == 8 ? multiply(tile) : MultiplyByDigits(multiply, tile, bits);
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
