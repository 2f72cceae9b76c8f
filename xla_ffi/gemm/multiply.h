// Multiplies one tile exactly, for any weight format and on either engine.
#pragma once

#include <cstdint>

#include "gemm/select.h"
#include "gemm/weights.h"
#include "kernels/kernels.h"

namespace jaxint8 {

// Fills the dense sums[rows][columns] for the weights' columns from `first_column`, which start
// a panel or stay within one. Both are multiples of 16, and the codes' stride is the depth rounded
// up to 8, unless they are a band.
void MultiplyTile(const Engine& engine, const uint8_t* codes, int64_t rows, const Weights& weights,
                  int64_t first_column, int64_t columns, int32_t* sums,
                  Destination destination = {}, const Band* band = nullptr);

// Describes MultiplyTile's tile, for a kernel that is called directly. The weights must have a
// plain format and pass IsExactInOnePass.
Int8Tile TileOf(const uint8_t* codes, int64_t rows, const Weights& weights, int64_t first_column,
                int64_t columns, int32_t* sums, Destination destination);
bool IsExactInOnePass(const Engine& engine, const Weights& weights);

// Multiplies a tile whose inputs are not quantized. With integer weights, the input rows are padded
// to a multiple of 8. The columns begin and end at multiples of kFloatPanel.
void MultiplyFloats(const float* inputs, int64_t rows, const Weights& weights, int64_t first_column,
                    int64_t columns, float* sums);

}  // namespace jaxint8
