// Lays out a quantized image as bands (gemm/band.h), for an engine that slides the window itself.
//
// A band of pixels is just some rows of the image. It is read in place if the padding is code 0,
// and otherwise copied with its padding. So is a band of narrow blocks, if a line of the window is
// short. But oneDNN unrolls such a line, and the code for a long one falls out of the CPU's cache
// of decoded instructions. So a long line is cut into pieces, and each piece is a line of the band.
// That copies a pixel once for each tap across, and not for each tap of the window.
#pragma once

#include <optional>

#include "gemm/band.h"
#include "gemm/select.h"
#include "program/window.h"

namespace jaxint8 {

class Bands {
 public:
  // Whether a convolution with one group can be laid out as bands, for this machine's oneDNN.
  static bool Suit(const Window& window, int64_t channels, int64_t features);

  // With `pads_with_zeros`, the engine skips what it can of the padding.
  Bands(const Window& window, int64_t channels, bool pads_with_zeros);

  // Returns the tiling with bands short enough for its engine to have a kernel for each, or nothing
  // if none are. At some sizes oneDNN prefers another order of the weights, and then has no kernel
  // for ours.
  std::optional<Tiling> Fit(Tiling tiling) const;

  // Returns the band for outputs [first, first + count), which are whole rows.
  Band Of(int64_t first, int64_t count) const;
  // Returns the most bytes that a band of `count` outputs takes.
  int64_t Bytes(int64_t count) const;
  // The codes of the band that begins at output `first`, or null if they must be written.
  const char* InPlace(const Band& band, int64_t first, const Pixels& image) const;
  // Copies a band into `codes`. It may read and write kRowSlack bytes too many.
  void Write(const Band& band, int64_t first, const Pixels& image, char* codes) const;

 private:
  bool AreTaken(const Tiling& tiling) const;
  int64_t TopOf(int64_t first) const;
  // Returns a band's vertical axis. With `skips`, padding above and below the image is not stored.
  BandAxis LinesOf(int64_t first, int64_t rows, bool skips) const;
  BandAxis WrittenBlocks() const;
  char* WriteRow(const char* row, const char* padding, char* to) const;
  char* WritePieces(const char* row, const char* padding, char* to) const;

  const WindowAxis height_, width_;
  const bool pads_with_zeros_, of_pixels_;
  const int64_t channels_, block_, piece_bytes_, pieces_;
};

}  // namespace jaxint8
