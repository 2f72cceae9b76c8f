// A product in which each row chooses its own weights, as in a mixture of experts.
//
// Rows are grouped by expert, so an expert's weights are read once however many rows chose it, and
// not at all if none did. The groups are cut into pieces of similar cost for one parallel loop:
// by columns for a token, which has few rows, and also by rows for a prompt.
#pragma once

#include <functional>

#include "operators/product.h"

namespace jaxint8 {

struct ExpertStack {
  int64_t count, columns;
  std::function<Product(int64_t expert)> product;  // Asked once for each expert that has rows.
};

// out[i] = rows[i] x expert ids[i], for rows of floats. A negative id gives zeros, and one past the
// last expert gives NaN.
void Experts(const Rows& rows, const int32_t* ids, const ExpertStack& experts, float* out,
             Backend backend, Pool& pool);

}  // namespace jaxint8
