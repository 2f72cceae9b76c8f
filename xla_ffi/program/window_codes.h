// Quantizes a convolution's float input to codes (uint8 activations). Each window gets its own
// dynamic range, as a dense layer's token does, so an output depends only on the values that it
// reads.
#pragma once

#include <optional>

#include "program/program.h"

namespace jaxint8 {

// Quantizes the windows of one image, a block at a time, for each member of a team.
class WindowCodes {
 public:
  // `image` holds floats. A block has at most `rows` windows.
  WindowCodes(const Stage& stage, const Window& window, const Pixels& image, int64_t rows,
              int members);

  // Quantizes one group's windows [first, first + count), as the rows of a tile.
  void Write(int64_t first, int64_t count, int64_t group, int member, uint8_t* codes) const;
  // The scales of the rows that a thread wrote last.
  RowScale* Scales(int member) const { return &scales_[member * rows_]; }

 private:
  const Stage& stage_;
  const Window& window_;
  const Pixels image_;
  const int64_t rows_, taps_, channels_;  // The channels are those of one group.
  const bool in_place_;  // If false, each window's floats are first copied together.
  const Scratch<RowScale> scales_;
  const Scratch<const char*> tables_;
  const Scratch<float> copies_;
  std::optional<Scratch<float>> factors_;  // [group][tap][channel], unless all are 1.
};

// A depthwise stage's weights as floats. Its windows are too short to be worth quantizing.
class InFloat {
 public:
  explicit InFloat(const Stage& depthwise);
  Weights weights;

 private:
  const Scratch<float> floats_;
};

}  // namespace jaxint8
