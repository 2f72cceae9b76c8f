// Products whose whole result is stored.
#pragma once

#include "operators/product.h"

namespace jaxint8 {

// out = activation(rows x weights + bias) + residual. `residual` may be null.
void Dense(const Rows& rows, const Product& product, Activation activation, const float* residual,
           float* out, Backend backend, Pool& pool);

// Computes the exact integer product of rows that are already quantized.
void Matmul(const Rows& rows, const Weights& weights, int32_t* out, Backend backend, Pool& pool);

}  // namespace jaxint8
