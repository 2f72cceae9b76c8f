#include "program/convolve.h"

#include "gemm/machine.h"
#include "gemm/multiply.h"

namespace jaxint8 {
namespace {

// Columns [first, first + count) of the weights, which are multiples of 16 within one strip.
struct GroupColumns {
  int64_t group, first, count;
};

void MultiplyGroup(const TilePlan& plan, const TileSource& source, const PixelTile& tile,
                   int member, GroupColumns columns, Destination destination, int32_t* sums) {
  const Kernels& kernels = *ThisMachine().kernels;
  const Weights& weights = plan.weights;
  const auto [group, first, count] = columns;
  if (weights.floats) {
    const float* const panel =
        weights.floats + first / kFloatPanel * kFloatPanel * weights.depth + first % kFloatPanel;
    kernels.multiply_float({reinterpret_cast<const float*>(source.RowsOf(tile, group, member)),
                            panel, tile.rows, weights.depth, count,
                            reinterpret_cast<float*>(sums)});
  } else if (plan.access == Access::kTable || plan.access == Access::kTableOfLines) {
    const int64_t channels = plan.channels / plan.stage.groups;
    kernels.multiply_windows(
        TileOf(nullptr, tile.rows, source.TableWeights(), first, count, sums, destination),
        source.TableOf(tile, group * channels, channels, member));
  } else if (plan.access == Access::kBand) {
    const auto [band, codes] = source.BandOf(tile, member);
    MultiplyTile(*plan.tiling.engine, reinterpret_cast<const uint8_t*>(codes), tile.rows, weights,
                 first, count, sums, destination, &band);
  } else {
    MultiplyTile(*plan.tiling.engine,
                 reinterpret_cast<const uint8_t*>(source.RowsOf(tile, group, member)), tile.rows,
                 weights, first, count, sums, destination);
  }
  if (plan.ScalesEachGroup()) {
    kernels.finish({sums, count, tile.rows, count, source.Scales(member), weights.scales + first,
                    weights.sums + first, nullptr, Activation::kNone, nullptr, 0,
                    reinterpret_cast<float*>(sums), count});
  }
}

}  // namespace

// Each group multiplies the vectors of columns that it has a part in, and keeps its own columns.
void ConvolveTile(const TilePlan& plan, const TileSource& source, const PixelTile& tile, int member,
                  Destination destination, int32_t* sums, int32_t* spare) {
  const int64_t width = plan.features / plan.stage.groups, end = tile.column + tile.columns;
  for (int64_t at = tile.column; at < end;) {
    const int64_t group = at / width, until = std::min(end, (group + 1) * width);
    const int64_t first = at / 16 * 16, count = RoundUp(until, 16) - first;
    if (until - at == tile.columns) {
      return MultiplyGroup(plan, source, tile, member, {group, first, count}, destination, sums);
    }
    MultiplyGroup(plan, source, tile, member, {group, first, count}, {}, spare);
    for (int64_t row = 0; row < tile.rows; ++row) {
      std::copy_n(spare + row * count + at - first, until - at,
                  sums + row * tile.stride + at - tile.column);
    }
    at = until;
  }
}

}  // namespace jaxint8
