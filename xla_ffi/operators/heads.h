// Products over a vocabulary that are reduced tile by tile, so the logits never leave the cache.
#pragma once

#include "operators/product.h"

namespace jaxint8 {

// The log-softmax of each row at its target. A target outside the columns gives NaN.
void DenseLogProb(const Rows& rows, const Product& product, const int32_t* targets, float* out,
                  Backend backend, Pool& pool);

// The k largest logits of each row, largest first, and the lower index first among equals.
// A row with a NaN gives NaN values at indices 0 to k - 1.
void DenseTopK(const Rows& rows, const Product& product, int64_t k, float* values, int32_t* indices,
               Backend backend, Pool& pool);

}  // namespace jaxint8
