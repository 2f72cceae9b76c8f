// One oneDNN primitive for one tile shape, with its weight layout pinned.
#pragma once

#include <cstdint>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>

#include "gemm/band.h"
#include "kernels/kernels.h"

namespace jaxint8::onednn {

// Panels of 64 go to matmul. Narrower ones go to a 1x1 convolution, which is the only primitive
// that takes packed INT8 weights on a CPU without VNNI.
constexpr int64_t kMatmulPanel = 64;

struct Primitive {
  // A band of pixels needs one whole panel of 64, and one of narrow blocks needs panels of 8.
  Primitive(const Int8Tile& tile, const Band* band);

  dnnl::primitive primitive;
  dnnl::memory::desc codes, weights, sums, scratchpad;
  std::string implementation;  // Empty if oneDNN has only a reference kernel.
};

// A primitive with the argument objects of one thread. Making those costs more than a small tile.
class BoundPrimitive {
 public:
  explicit BoundPrimitive(const Primitive& primitive);
  void Run(const Int8Tile& tile);

 private:
  dnnl::primitive primitive_;
  dnnl::stream stream_;
  dnnl::memory codes_, weights_, sums_, scratchpad_;
  size_t scratchpad_bytes_;
};

}  // namespace jaxint8::onednn
