// 4-bit weights on an ISA with dot products of bytes.

// The partial sums of int4_tile.h.
struct Partial {
  static constexpr int16_t kCentre = 0;
  static constexpr uint32_t kOne = 1;

  static void Add(Ints codes, Ints nibbles, Ints& sums) { MulAddNibbles(codes, nibbles, sums); }
  static Bits Times(Ints sums, Bits step) { return (Bits)sums * step; }
};

#include "kernels/int4_tile.h"

// Applying the steps adds a fifth to each row's multiplications. From this many rows on, it is
// cheaper to unpack each panel once, and to leave it to the INT8 tile.
constexpr int64_t kRowsWorthUnpacking = 16;

void MultiplyInt4(const Int8Tile& tile, void* spare) {
  if (tile.rows < kRowsWorthUnpacking) {
    return MultiplyNibbles<kNibbleRows, kNibbleRows, kPanelWidth>(tile, spare);
  }
  int8_t* const unpacked = static_cast<int8_t*>(spare);
  Int8Tile plain = tile;
  plain.weights = unpacked, plain.panel_bytes = 0, plain.cold = false;
  const int8_t* panel = tile.weights;
  for (int64_t column = 0; column < tile.columns; column += kPanelWidth) {
    UnpackPanel(panel, kPanelWidth, tile.depth, Least(kPanelWidth, tile.columns - column),
                unpacked);
    MultiplyPanel<false>(plain, {nullptr, 1, 0, 0, tile.depth}, column, panel += tile.panel_bytes,
                         tile.panel_bytes);
  }
}
