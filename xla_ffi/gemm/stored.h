// Products with the weights of a layer that stays in float, which are read where the model has
// them. Nothing is packed, so they are meant for few rows.
#pragma once

#include "gemm/select.h"
#include "kernels/kernels.h"

namespace jaxint8 {

// Float weights as an array [outer][depth][inner], which has outer * inner columns. So [K, N] has
// an outer size of 1 and [N, K] an inner one. If neither is 1, `inner` is a multiple of
// kFloatPanel.
struct StoredWeights {
  void* data;
  FloatType type;
  int64_t depth, inner;
};

Tiling ChooseStoredTiling(const StoredWeights& weights, int64_t rows, int64_t columns, int threads);

// Multiplies float inputs by some columns of stored weights. `first_column` and the stride of
// `sums` are multiples of kFloatPanel.
void MultiplyStored(const float* inputs, int64_t rows, const StoredWeights& weights,
                    int64_t first_column, int64_t columns, float* sums, int64_t stride);

}  // namespace jaxint8
