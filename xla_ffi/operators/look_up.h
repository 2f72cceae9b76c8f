// Reads columns of INT8 weights as floats, which is how an embedding table is held.
#pragma once

#include "operators/product.h"

namespace jaxint8 {

// out[count][depth]. As in jnp.take, a negative id counts from the end, and one beyond gives NaN.
void LookUp(const Product& table, const int32_t* ids, int64_t count, float* out, Pool& pool);

}  // namespace jaxint8
