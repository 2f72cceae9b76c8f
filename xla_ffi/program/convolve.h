// The sums of one tile of a convolution, in INT8 or in float, with any number of groups.
#pragma once

#include "program/tile_source.h"

namespace jaxint8 {

// Computes a tile's sums. `spare` is scratch as large as `sums`.
void ConvolveTile(const TilePlan& plan, const TileSource& source, const PixelTile& tile, int member,
                  Destination destination, int32_t* sums, int32_t* spare);

}  // namespace jaxint8
