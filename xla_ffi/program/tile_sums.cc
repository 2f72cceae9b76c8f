#include "program/tile_sums.h"

#include "program/convolve.h"
#include "program/reduce.h"

namespace jaxint8 {

TileSums::TileSums(const TilePlan& plan, int members)
    : plan_(plan),
      source_(plan, members),
      tile_sums_(plan.stage.head == Head::kCopy || plan.is_thin
                     ? 0
                     : plan.tiling.rows * plan.tiling.columns),
      sums_(members * 2 * tile_sums_) {}

Sums TileSums::Of(const PixelTile& tile, Destination destination, int member) const {
  const Weights& weights = plan_.weights;
  const HeadInput& input = plan_.input;
  int32_t* const own = sums_.data() + member * 2 * tile_sums_;
  Sums sums{own, tile.stride, weights.panels && !plan_.ScalesEachGroup()};
  if (plan_.stage.head == Head::kCopy) {
    sums = {input.floats.data + tile.row * input.floats.stride + tile.column, input.floats.stride};
  } else if (plan_.is_thin) {
    sums.data = source_.RowsOf(tile, 0, member), sums.stride = plan_.row_bytes / sizeof(int32_t);
    sums.thin = {weights.panels, weights.panel_width, weights.panel_bytes, tile.column};
  } else if (plan_.stage.head == Head::kConvolution) {
    ConvolveTile(plan_, source_, tile, member, destination, own, own + tile_sums_);
  } else {
    ReduceTile(plan_, source_, tile, member, own);
  }
  if (input.codes) sums.scale = input.scale;
  if (plan_.RangesEachWindow() && sums.are_integers) sums.scales = source_.Scales(member);
  return sums;
}

}  // namespace jaxint8
