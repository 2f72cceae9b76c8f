// Computes each tile's sums for a stage that reads windows, ready for its epilogue.
#pragma once

#include "program/tile_source.h"

namespace jaxint8 {

class TileSums {
 public:
  TileSums(const TilePlan& plan, int members);

  // Returns a tile's sums, which last until the same thread's next tile.
  Sums Of(const PixelTile& tile, Destination destination, int member) const;

 private:
  const TilePlan& plan_;
  const TileSource source_;
  const int64_t tile_sums_;
  const Scratch<int32_t> sums_;  // Two tiles for each member.
};

}  // namespace jaxint8
