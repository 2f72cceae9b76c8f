// Where a program's buffers lie, for the items, the block and the tile that a thread is working on.
#pragma once

#include "program/program.h"

namespace jaxint8 {

// A tail takes a few rows at a time, whose widest buffer has about this many floats.
constexpr int64_t kTileFloats = 1536, kMostTailRows = 48;

inline int64_t TailRows(int64_t columns) {
  return std::clamp<int64_t>(kTileFloats / columns, 1, kMostTailRows);
}

inline int64_t TileFloats(int64_t columns) { return RoundUp(TailRows(columns) * columns, 16) + 16; }

// One thread's view of a program's memory. Rows are numbered from the first pixel of the frame's
// first item.
struct Frame {
  const Program* program;
  char *shared, *call;
  char* item = nullptr;
  int64_t first_item = 0, items = 1;
  char* block = nullptr;
  int64_t first_block_row = 0, block_rows = 0;
  float* tiles = nullptr;
  int64_t tile_floats = 0;

  // Returns a buffer from `row` on, for a stage with `pixels` pixels. A buffer whose home is a tile
  // begins at its start, whatever the row.
  RowOperand At(const Buffer& b, int64_t pixels, int64_t row) const {
    const bool moves = b.pixels == pixels && (pixels > 1 || !b.shared);
    int64_t pixel = b.shared ? (moves ? row % pixels : 0) : moves ? row : row / pixels;
    const char* base = b.data;
    switch (b.home) {
      case Home::kTile:
        base = reinterpret_cast<char*>(tiles + b.place * tile_floats), pixel = 0;
        break;
      case Home::kBlock:
        base = block + b.place * kLineBytes * block_rows, pixel -= first_block_row;
        break;
      case Home::kItem: base = item + b.place * kLineBytes * items; break;
      case Home::kCall:
        base =
            b.shared ? shared + b.place * kLineBytes : call + b.place * kLineBytes * program->items;
        [[fallthrough]];
      default: pixel += b.shared ? 0 : first_item * b.pixels;
    }
    return {reinterpret_cast<const float*>(base + (pixel * b.stride + b.first) * b.ElementBytes()),
            moves ? b.stride : 0, false};
  }

  // Calls body(row, count) for runs within which each of the stage's buffers has one stride.
  template <typename Body>
  void ForEachRun(const Stage& stage, int64_t row, int64_t rows, int64_t most,
                  const Body& body) const {
    for (const int64_t end = row + rows; row < end;) {
      int64_t count = std::min(most, end - row);
      if (stage.by_item && items > 1) count = std::min(count, stage.pixels - row % stage.pixels);
      body(row, count);
      row += count;
    }
  }
};

}  // namespace jaxint8
