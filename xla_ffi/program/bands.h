// Lays out an image's codes as bands, for an engine that slides the window itself.
//
// Where a line of the window is short, a band is just some rows of the image, with their padding.
// But oneDNN unrolls a line, and the code for a long one falls out of the CPU's cache of decoded
// instructions. So a long line is cut into pieces, and each piece is a line of the band. That
// copies a pixel once for each tap across, and not for each tap of the window.
#pragma once

#include "gemm/band.h"
#include "program/window.h"

namespace jaxint8 {

class Bands {
 public:
  // Whether a convolution with one group can be laid out so.
  static bool Suit(const Window& window, int64_t channels);

  Bands(const Window& window, int64_t channels);

  // For outputs [first, first + count), which are whole rows. With `pads_with_zeros`, the engine
  // skips the rows above and below the image.
  Band Of(int64_t first, int64_t count, bool pads_with_zeros) const;
  // The band that begins at output `first`. It may read and write kRowSlack bytes too many.
  void Write(const Band& band, int64_t first, const Pixels& image, char* codes) const;

 private:
  int64_t TopOf(int64_t first) const;
  char* WriteRow(const char* row, const char* padding, char* to) const;
  char* WritePieces(const char* row, const char* padding, char* to) const;

  const WindowAxis height_, width_;
  const int64_t channels_, piece_bytes_, pieces_;
};

}  // namespace jaxint8
