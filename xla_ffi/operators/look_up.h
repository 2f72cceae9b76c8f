// Embedding look-up. A table is held as packed weights, with a column for each id.
#pragma once

#include "operators/product.h"

namespace jaxint8 {

// Dequantizes the columns `ids` into out[count][depth]. As in jnp.take, a negative id counts from
// the end, and one out of range gives NaN.
void LookUp(const Product& table, const int32_t* ids, int64_t count, float* out, Pool& pool);

}  // namespace jaxint8
