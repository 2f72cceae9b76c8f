// Lets a tile read the windows of an image with few channels in place, a line at a time.
//
// Such a line is no multiple of eight codes, and its codes are not in depth order. So the weights
// are copied in the codes' order, with zeros for the codes that are read beyond each line's end.
// That breaks up the groups that have headroom, so it takes a kernel that needs none.
#pragma once

#include "base/scratch.h"
#include "gemm/weights.h"
#include "program/window.h"

namespace jaxint8 {

class LineWeights {
 public:
  // Whether a convolution of codes with one group can be read this way, and is faster for it.
  static bool Suit(const Window& window, int64_t channels);

  LineWeights(const Weights& packed, const Window& window, int64_t channels);

  const Weights& weights() const { return weights_; }

 private:
  Weights weights_;
  const Scratch<uint32_t> quads_;
};

}  // namespace jaxint8
