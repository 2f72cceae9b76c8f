#include "program/bands.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// Byte limits for a line of the window, and for the pieces of a longer one. On Zen 3 a line of 192
// runs at full speed, and one of 384 a sixth slower.
constexpr int64_t kLongestLine = 192, kLongestPiece = 128, kShortestPiece = 32;
// Limits on the outputs in a row of the image. A narrow row leaves registers idle, and the sums of
// a wide one leave the cache.
constexpr int64_t kNarrowestRow = 4, kWidestRow = 512;

// Returns the bytes in a piece, which is a whole line of the window or an equal part of a pixel.
int64_t PieceBytes(const WindowAxis& width, int64_t channels) {
  if (width.taps * channels <= kLongestLine) return width.taps * channels;
  int64_t bytes = std::min(channels, kLongestPiece);
  while (channels % bytes) bytes -= kNarrowBlock;
  return bytes;
}

int64_t Span(const WindowAxis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + axis.taps;
}

bool EngineReadsPixels() {
  return ThisMachine().onednn && ThisMachine().onednn->Supports(Source::kBandOfPixels);
}

}  // namespace

bool Bands::Suit(const Window& window, int64_t channels, int64_t features) {
  const auto& [depth, height, width] = window.axes;
  const auto reads_every_pixel = [](const WindowAxis& axis) {
    return axis.dilation == 1 && axis.input_dilation == 1 && axis.stride <= axis.taps;
  };
  const bool is_flat = depth.taps == 1 && depth.outputs == 1 && depth.before == 0;
  return is_flat && reads_every_pixel(height) && reads_every_pixel(width) && window.Taps() > 1 &&
         window.edge == Edge::kZeros && width.outputs >= kNarrowestRow &&
         width.outputs <= kWidestRow && channels % kNarrowBlock == 0 &&
         (EngineReadsPixels() ? features % ThisMachine().panel_width == 0
                              : PieceBytes(width, channels) >= std::min(kShortestPiece, channels));
}

Bands::Bands(const Window& window, int64_t channels, bool pads_with_zeros)
    : height_(window.axes[1]),
      width_(window.axes[2]),
      pads_with_zeros_(pads_with_zeros),
      of_pixels_(EngineReadsPixels()),
      channels_(channels),
      block_(of_pixels_ ? channels : kNarrowBlock),
      piece_bytes_(of_pixels_ ? width_.taps * channels : PieceBytes(width_, channels)),
      pieces_(width_.taps * channels / piece_bytes_) {}

std::optional<Tiling> Bands::Fit(Tiling tiling) const {
  while (of_pixels_ && !AreTaken(tiling)) {
    if (tiling.rows == width_.outputs) return std::nullopt;
    tiling.rows = CeilDiv(tiling.rows / width_.outputs, 2) * width_.outputs;
  }
  return tiling;
}

bool Bands::AreTaken(const Tiling& tiling) const {
  Int8Tile tile{};
  tile.panel_width = ThisMachine().panel_width;
  tile.depth = height_.taps * width_.taps * channels_, tile.columns = tiling.columns;
  const int64_t outputs = height_.outputs * width_.outputs;
  for (int64_t first = 0; first < outputs; first += tiling.rows) {
    tile.rows = std::min(tiling.rows, outputs - first);
    if (!tiling.engine->Takes(tile, Of(first, tile.rows))) return false;
  }
  return true;
}

int64_t Bands::TopOf(int64_t first) const {
  return first / width_.outputs * height_.stride - height_.before;
}

BandAxis Bands::LinesOf(int64_t first, int64_t rows, bool skips) const {
  const int64_t top = TopOf(first), span = Span(height_, rows);
  int64_t above = std::max<int64_t>(-top, 0);
  int64_t below = std::max<int64_t>(top + span - height_.size, 0);
  if (!skips || std::max(above, below) >= height_.taps) above = below = 0;
  return {(span - above - below) * pieces_,
          height_.taps * pieces_,
          height_.stride * pieces_,
          rows,
          above * pieces_,
          below * pieces_};
}

BandAxis Bands::WrittenBlocks() const {
  const int64_t taps = piece_bytes_ / block_;
  const int64_t stride = pieces_ > 1 ? taps : width_.stride * channels_ / block_;
  return {(width_.outputs - 1) * stride + taps, taps, stride, width_.outputs};
}

Band Bands::Of(int64_t first, int64_t count) const {
  Band band{LinesOf(first, count / width_.outputs, pads_with_zeros_), WrittenBlocks(), block_};
  const int64_t top = TopOf(first) + band.lines.before;
  const int64_t before = width_.before, after = band.blocks.size - before - width_.size;
  const int64_t most = pads_with_zeros_ ? width_.taps - 1 : 0;
  const bool has_every_line = top >= 0 && top + band.lines.size <= height_.size;
  // oneDNN counts the outputs from the size, so less than a stride may be left over.
  const bool has_whole_lines =
      before >= 0 && after > -width_.stride && std::max(before, after) <= most;
  if (of_pixels_ && has_every_line && has_whole_lines) {
    band.blocks.size = width_.size;
    band.blocks.before = before, band.blocks.after = std::max<int64_t>(after, 0);
  }
  return band;
}

int64_t Bands::Bytes(int64_t count) const {
  return Band{LinesOf(0, count / width_.outputs, false), WrittenBlocks(), block_}.Bytes();
}

const char* Bands::InPlace(const Band& band, int64_t first, const Pixels& image) const {
  const int64_t top = TopOf(first) + band.lines.before;
  const bool is_image = of_pixels_ && band.blocks.size == width_.size &&
                        band.blocks.before == width_.before && top >= 0 &&
                        top + band.lines.size <= height_.size;
  return is_image ? image.data + top * width_.size * channels_ : nullptr;
}

char* Bands::WriteRow(const char* row, const char* padding, char* to) const {
  const int64_t span = Span(width_, width_.outputs);
  const int64_t begin = row ? std::clamp<int64_t>(width_.before, 0, span) : span;
  const int64_t end = std::clamp(width_.before + width_.size, begin, span);
  std::memset(to, *padding, begin * channels_);
  if (begin < end) {
    std::memcpy(to + begin * channels_, row + (begin - width_.before) * channels_,
                (end - begin) * channels_);
  }
  std::memset(to + end * channels_, *padding, (span - end) * channels_);
  return to + span * channels_;
}

// Writes one row of the image as pieces. Bytes are written in order, so what spills over is soon
// overwritten.
char* Bands::WritePieces(const char* row, const char* padding, char* to) const {
  const WindowAxis width = width_;  // So that the copies cannot alias them.
  const int64_t channels = channels_, bytes = piece_bytes_;
  for (int64_t tap = 0; tap < width.taps; ++tap) {
    for (int64_t offset = 0; offset < channels; offset += bytes) {
      for (int64_t i = 0; i < width.outputs; ++i, to += bytes) {
        const int64_t x = i * width.stride + tap - width.before;
        const char* const from = row && x >= 0 && x < width.size ? row + x * channels : padding;
        for (int64_t at = 0; at < bytes; at += 32) std::memcpy(to + at, from + offset + at, 32);
      }
    }
  }
  return to;
}

void Bands::Write(const Band& band, int64_t first, const Pixels& image, char* codes) const {
  const int64_t top = TopOf(first) + band.lines.before / pieces_;
  for (int64_t y = top; y < top + band.lines.size / pieces_; ++y) {
    const bool is_inside = y >= 0 && y < height_.size;
    const char* const row = is_inside ? image.data + y * width_.size * channels_ : nullptr;
    codes =
        pieces_ > 1 ? WritePieces(row, image.padding, codes) : WriteRow(row, image.padding, codes);
  }
}

}  // namespace jaxint8
