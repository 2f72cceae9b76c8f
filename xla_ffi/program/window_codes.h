// How an INT8 convolution reads floats. Each window gets its own range, as a dense layer's row
// does, so an output depends only on the values that it reads.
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

  // One group's windows [first, first + count), as the rows of a tile.
  void Write(int64_t first, int64_t count, int64_t group, int member, uint8_t* codes) const;
  // Of the rows that the member wrote last.
  RowScale* Scales(int member) const { return &scales_[member * rows_]; }

 private:
  const Stage& stage_;
  const Window& window_;
  const Pixels image_;
  const int64_t rows_, taps_, channels_;  // The channels are those of one group.
  const bool in_place_;                   // Or each window's floats are first copied to one place.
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
