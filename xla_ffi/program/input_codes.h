// The codes (uint8 activations) that a convolution reads: where they lie, their scale, and whether
// they passed the range check.
#pragma once

#include <memory>

#include "base/scratch.h"
#include "gemm/machine.h"
#include "program/tile_plan.h"

namespace jaxint8 {

struct KnownCodes {
  Extent extent{};
  std::optional<bool> accepted;
  // The input as floats, if the codes failed the check and the program does not store it.
  std::shared_ptr<const Scratch<float>> floats;
};

inline uint8_t* CodesOf(const Stage& reader, const Frame& frame) {
  const float* const codes = frame.At(*reader.codes, reader.codes->pixels, 0).data;
  return reinterpret_cast<uint8_t*>(const_cast<float*>(codes));
}

// Returns the scale of a stage's codes, from its static range or else its checked static range.
inline RowScale ScaleOf(const Stage& reader) {
  const Kernels& kernels = *ThisMachine().kernels;
  return reader.product.range
             ? kernels.scale_of_fixed_range(reader.product.range)
             : kernels.scale_of_range(reader.usual_range->low, reader.usual_range->high);
}

inline ImageCodes ImageOf(const Stage& reader) {
  return {reader.window, reader.input->width, ScaleOf(reader)};
}

// Returns where a write puts its codes. `codes` are the reader's, from the writer's first pixel on.
inline CodeTarget TargetOf(const CodeWrite& write, const Stage& reader, uint8_t* codes,
                           Extent* extent) {
  const float* const smoothing = reader.Smoothing();
  return {write.first,
          write.count,
          {codes + write.to, smoothing ? smoothing + write.to : nullptr, ScaleOf(reader),
           ReadsInDepthOrder(reader), extent, reader.codes->width}};
}

}  // namespace jaxint8
