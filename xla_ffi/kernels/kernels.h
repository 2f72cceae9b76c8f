// The table of vector kernels that each instruction set fills in.
//
// Per-ISA sources include this header and jobs/, so those hold plain data and no inline code: the
// linker could otherwise keep an AVX2 copy of a shared function and crash older CPUs.
#pragma once

#include <cstdint>

#include "kernels/jobs/attention.h"
#include "kernels/jobs/pixels.h"
#include "kernels/jobs/products.h"
#include "kernels/jobs/rows.h"
#include "kernels/jobs/winograd.h"

namespace jaxint8 {

// What an engine's INT8 tile can do, and what it costs on one core.
struct TileTraits {
  // Multiply-adds for each vector instruction, which ranks the engines of one CPU.
  double density;
  // Tiles are fastest with a multiple of this many rows.
  int64_t row_group;
};

// Rough times, for deciding how many threads a call is worth.
struct Costs {
  double multiply_adds_per_microsecond;
  double reading_in_rows;    // Reading the weights from L2 takes as long as this many rows.
  double epilogue_in_depth;  // Finishing a tile takes as long as this much more depth.
};

// Kernels for layers with few multiply-adds per output. Each is null where it is not known to pay.
struct ThinKernels {
  // As `finish_pixels`, for a job with `thin` weights, and whether that beats a tile of sums.
  void (*multiply_pixels)(const PixelJob&) = nullptr;
  bool (*pays)(int64_t depth, int64_t columns) = nullptr;
  void (*slide_quads)(const DepthwiseJob&) = nullptr;
};

struct Kernels {
  const char* name;
  int64_t panel_width;  // The width that multiply_int8 is fastest on. Only AVX2's reads others.
  // Whether multiply_int8 adds four products in int16, and so needs weights with headroom.
  bool needs_headroom;
  TileTraits tile;
  Costs costs;
  const WinogradKernels* winograd;  // Null where int16 is too slow for it to pay.
  ThinKernels thin;

  RowScale (*scale_of_range)(float low, float high);
  // Returns a scale of NaN unless the range is finite and in order.
  RowScale (*scale_of_fixed_range)(const float* range);
  void (*quantize)(const QuantizeJob&);
  void (*rotate)(float* row, int64_t depth);  // A Hadamard rotation, which is its own inverse.
  void (*quantize_windows)(const WindowCodesJob&);
  void (*multiply_int8)(const Int8Tile&);
  // Reads `windows` in place of the tile's codes. Their channels are a multiple of 8.
  void (*multiply_windows)(const Int8Tile&, const Windows& windows);
  // Multiplies a tile whose weights are 4-bit. `spare` has room for an INT8 panel, and as well for
  // kCodeTotalsBytes for each row and block.
  void (*multiply_int4)(const Int8Tile&, void* spare);
  void (*unpack_int4)(const UnpackJob&);
  void (*multiply_float)(const FloatTile&);
  void (*multiply_mixed)(const MixedTile&);
  void (*multiply_stored_rows)(const StoredTile&);     // For weights [depth][columns].
  void (*multiply_stored_columns)(const StoredTile&);  // For weights [columns][depth].
  void (*finish)(const FinishJob&);
  void (*lstm_gates)(const GateJob&);
  void (*gru_gates)(const GateJob&);
  // Returns the largest value, or NaN if any is NaN.
  float (*maximum)(const float* values, int64_t count);
  float (*sum_exp)(const float* values, int64_t count, float shift);
  const Operation *operations, *operations_end;
  HalfKernels bfloat16, float16;
  void (*copy_rows)(const RowJob&);
  // Returns the lowest of the highest scores of the queries that are not blank.
  float (*attend)(const AttentionJob&);
  // Attends to one part of the keys, and writes a partial result to each row of `out`. Queries have
  // a column stride of 1, and `upcoming` has as many keys as values.
  void (*attend_part)(const AttentionJob&);
  // Returns the highest score.
  float (*combine_parts)(const CombineJob&);
  // The largest absolute value, or NaN if any value is not finite.
  float (*magnitude)(Strided<const float>, int64_t rows, int64_t columns);
  // Rounds two operands to bfloat16, and stores each pair as one float. See Isa::fast_bfloat16.
  void (*pair)(const RowJob&);
  void (*reduce_windows)(const WindowJob&);
  void (*pair_up)(const PairsJob&);
  void (*slide)(const SlideJob&);
  void (*slide_floats)(const DepthwiseJob&);
  void (*finish_pixels)(const PixelJob&);
  // Puts codes into the order of QuantizeJob. It may touch up to kRowSlack bytes past the end.
  void (*order_depth)(uint8_t* codes, int64_t count);
};

}  // namespace jaxint8
