// One tile of a head that reduces each channel of a window alone: a pool, a resampling, or a
// depthwise convolution that depthwise.h does not take.
#pragma once

#include "program/tile_source.h"

namespace jaxint8 {

void ReduceTile(const TilePlan& plan, const TileSource& source, const PixelTile& tile, int member,
                void* sums);

}  // namespace jaxint8
