// Products over a vocabulary that are reduced tile by tile, so the logits never leave the cache.
#pragma once

#include <vector>

#include "operators/product.h"

namespace jaxint8 {

// An element-wise operation on the logits. An operand with no data is the logits themselves, and
// any other is one number, one for each row, or one for each column that is kept.
struct LogitStep {
  void (*run)(const RowJob&);
  RowOperand operands[3];
};

// The logits to reduce: some columns of a product, after some element-wise steps. Indices count
// from `first_column`.
struct Logits {
  Product product;
  int64_t first_column = 0, columns = product.weights.columns;
  std::vector<LogitStep> steps = {};
};

// The log-softmax of each row at its target. A target outside the columns gives NaN.
void DenseLogProb(const Rows& rows, const Logits& logits, const int32_t* targets, float* out,
                  Backend backend, Pool& pool);

// The k largest logits of each row, largest first, and the lower index first among equals.
// A row with a NaN gives NaN values at indices 0 to k - 1.
void DenseTopK(const Rows& rows, const Logits& logits, int64_t k, float* values, int32_t* indices,
               Backend backend, Pool& pool);

}  // namespace jaxint8
