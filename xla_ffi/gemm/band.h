// Some rows of an image, as the input of a convolution that reads packed weights as they are.
//
// oneDNN wants a kernel's taps inside each block of eight input channels. Packed weights have the
// channels inside each tap. The two agree if there are only eight channels, so a band counts each
// eight codes as a pixel: a window of 3 x 3 x 64 is 3 lines of 24 blocks, and moves 8 at a time.
#pragma once

#include <cstdint>

namespace jaxint8 {

constexpr int64_t kBandBlock = 8;

struct BandAxis {
  int64_t size, taps, stride, outputs;
};

// A tile's codes are [lines.size][blocks.size][kBandBlock], and its rows are the outputs.
struct Band {
  BandAxis lines, blocks;
  // Lines of zeros, which are neither stored nor multiplied. There are fewer than `lines.taps`.
  int64_t above, below;

  int64_t Bytes() const { return lines.size * blocks.size * kBandBlock; }
};

}  // namespace jaxint8
