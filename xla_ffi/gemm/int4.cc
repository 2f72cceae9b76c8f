// 4-bit panels. jaxint8/_numerics/formats writes them.
//
// Each 32 inputs of a column are a group, with a step from 1 to 16 and a zero point from 0 to 15. A
// weight's int8 value is (nibble - zero point) * step. Other bytes give wrong sums, but no fault.
//
// A panel is a run of lines, each with four bytes for each of its columns. A block is one line of
// group bytes, and then four lines of nibbles for each of up to four groups. A group's byte has the
// step minus 1 in its low half, and the zero point in its high half. A line of nibbles has two
// lines of an INT8 panel, the first in its low halves. Padding has the value 0.
#include <algorithm>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "gemm/machine.h"
#include "gemm/multiply.h"

namespace jaxint8 {
namespace {

constexpr int64_t kBlock = kInt4BlockGroups * kInt4Group, kGroupLines = kInt4Group / 8;
static_assert(kColumnRun % kBlock == 0);

int64_t PanelBytes(int64_t depth, int64_t width) {
  return (CeilDiv(depth, kBlock) + CeilDiv(depth, kInt4Group) * kGroupLines) * 4 * width;
}

// Calls use(tile) with the tile's weights unpacked to INT8 panels, for kernels that need those.
template <typename Tile, typename Use>
void WithUnpacked(Tile tile, const Use& use) {
  const int64_t width = tile.panel_width, panel_bytes = kInt8Format.panel_bytes(tile.depth, width);
  const Scratch<int8_t> panels(CeilDiv(tile.columns, width) * panel_bytes);
  ThisMachine().kernels->unpack_int4({tile.weights, width, tile.panel_bytes, tile.depth,
                                      tile.columns, panels.data(), panel_bytes});
  tile.weights = panels.data(), tile.panel_bytes = panel_bytes;
  use(tile);
}

void Multiply(const Engine& engine, const Int8Tile& tile, const Weights& weights,
              const Band* band) {
  if (!engine.traits.reads_int4) {
    return WithUnpacked(
        tile, [&](const Int8Tile& plain) { kInt8Format.multiply(engine, plain, weights, band); });
  }
  const ScratchBlock spare(std::max(tile.depth * tile.panel_width,
                                    tile.rows * CeilDiv(tile.depth, kBlock) * kCodeTotalsBytes));
  ThisMachine().kernels->multiply_int4(tile, spare.data());
}

void MultiplyMixed(const MixedTile& tile) { WithUnpacked(tile, kInt8Format.multiply_floats); }

void ReadColumn(const Weights& weights, int64_t column, int64_t first, int64_t count,
                int8_t* values) {
  const int64_t line = 4 * weights.panel_width;
  const uint8_t* from = reinterpret_cast<const uint8_t*>(weights.ColumnAt(column)) +
                        PanelBytes(first, weights.panel_width);
  const uint8_t* group_bytes = from;
  for (int64_t group = 0; group * kInt4Group < count; ++group) {
    if (group % kInt4BlockGroups == 0) group_bytes = from, from += line;
    const int own = group_bytes[group % kInt4BlockGroups], step = (own & 15) + 1, zero = own >> 4;
    for (int64_t i = 0; i < kGroupLines; ++i, from += line, values += 8) {
      for (int byte = 0; byte < 4; ++byte) {
        int8_t* const low = values + byte / 2 * 4 + byte % 2;
        low[0] = ((from[byte] & 15) - zero) * step, low[2] = ((from[byte] >> 4) - zero) * step;
      }
    }
  }
}

}  // namespace

const WeightFormat kInt4Format{"int4",
                               0x3134494a /* JI41 */,
                               kInt4Group,
                               /*is_plain=*/false,
                               0.5 + 1.0 / kInt4Group,
                               PanelBytes,
                               Multiply,
                               MultiplyMixed,
                               ReadColumn};

}  // namespace jaxint8
