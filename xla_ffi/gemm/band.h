// A band is some adjacent lines of a quantized image, from which oneDNN computes a convolution
// without repacking the weights.
//
// Packed weights have the input channels inside each tap. So do those of oneDNN's BRGEMM
// convolution, and a block of its bands is simply a pixel. Its AVX2 convolution wants the taps
// inside each eight channels. The two orders agree if there are only eight, so there each eight
// codes count as a pixel: a window of 3 x 3 x 64 is 3 lines of 24 blocks, and moves 8 at a time.
#pragma once

#include <cstdint>

namespace jaxint8 {

constexpr int64_t kNarrowBlock = 8;

struct BandAxis {
  int64_t size, taps, stride, outputs;
  // The zero padding, which is neither stored nor multiplied. It is under `taps` on each side.
  int64_t before = 0, after = 0;
};

// The shape of a band. Its tile's codes (uint8 activations) are [lines.size][blocks.size][block],
// and the tile's rows are the output pixels.
struct Band {
  BandAxis lines, blocks;
  int64_t block;

  int64_t Bytes() const { return lines.size * blocks.size * block; }
};

}  // namespace jaxint8
