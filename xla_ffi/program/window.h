// A window that slides over an image of up to three axes, and the pixels under it.
#pragma once

#include <array>
#include <cstdint>

#include "base/numbers.h"
#include "kernels/kernels.h"

namespace jaxint8 {

// What lies beyond the edges. jaxint8/_numerics/window.py numbers these too.
enum class Edge : int32_t { kZeros, kWrap, kReflect };

struct WindowAxis {
  int64_t size = 1, outputs = 1, taps = 1, stride = 1, dilation = 1, input_dilation = 1, before = 0;
  // The part of the padding that the model added as a layer of its own. See ImageCodes.
  int64_t margin_before = 0, margin_after = 0;
};

struct Window {
  std::array<WindowAxis, 3> axes;
  Edge edge = Edge::kZeros;

  int64_t Inputs() const { return axes[0].size * axes[1].size * axes[2].size; }
  int64_t Outputs() const { return axes[0].outputs * axes[1].outputs * axes[2].outputs; }
  int64_t Taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  int64_t Lines() const { return axes[0].taps * axes[1].taps; }
  // Whether each output reads just the pixel in its own place.
  bool IsPointwise() const;
  // Throws unless every count is positive and none of the products above can overflow.
  void Check() const;
};

// Reads a window as Python's `Window.encoded` writes it, without checking it.
Window ReadWindow(Numbers& numbers);

// One image with its channels last, and its padding, which is as long as a line of the window.
struct Pixels {
  const char* data;
  const char* padding;
  int64_t stride;  // In bytes, from one pixel to the next.
};

// table[tap][i] = the pixel under that tap, for outputs [first, first + count).
void FindPixels(const Window& window, const Pixels& image, int64_t first, int64_t count,
                const char** table);

// As FindPixels, with an entry for each line of the window, whose pixels must be contiguous. A line
// that crosses an edge is put together in `copies`, which needs room for all the windows and
// kRowSlack bytes.
void FindLines(const Window& window, const Pixels& image, int64_t first, int64_t count,
               const char** table, char* copies);

// The arguments of GatherWindows (im2col), which copies `bytes` from `offset` of each pixel, a
// window to a row. With `has_slack`, it may read and write kRowSlack bytes too many.
struct Gather {
  int64_t offset, bytes;
  char* rows;
  int64_t stride;
  bool has_slack;
};
void GatherWindows(const Window& window, const Pixels& image, int64_t first, int64_t count,
                   const Gather& gather);

}  // namespace jaxint8
