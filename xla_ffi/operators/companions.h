// The bias, range and smoothing that go with a product's weights.
#pragma once

#include "base/require.h"
#include "operators/product.h"

namespace jaxint8 {

// Adds the bias and smoothing that are bundled with the weights, and checks that no companion is
// missing or stale.
inline Product WithCompanions(Product product) {
  const Weights& weights = product.weights;
  if (!product.bias) product.bias = weights.bias;
  if (!product.smoothing) product.smoothing = weights.smoothing;
  const int32_t stamp = kStamped | (product.bias ? kWithBias : 0) |
                        (product.range ? kWithRange : 0) | (product.smoothing ? kWithSmoothing : 0);
  Require(!weights.stamp || (weights.stamp & ~kFloatSlice) == stamp,
          "the weights were made for other arrays than those beside them, as when a checkpoint is "
          "restored into another quantization's variables. Use jaxint8.save and jaxint8.load, or "
          "restore without a template.");
  return product;
}

}  // namespace jaxint8
