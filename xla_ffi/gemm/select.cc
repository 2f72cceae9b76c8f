#include "gemm/select.h"

#include <algorithm>
#include <cstdlib>

#include "base/arithmetic.h"
#include "base/require.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {
#define KNOB(name, value) ([] { static const int64_t v = getenv(name) ? atoll(getenv(name)) : value; return v; }())

// A rough time on one core. Few rows are limited by reading the weights, and a short depth by
// the epilogue.
double Microseconds(ProductShape shape) {
  const double multiply_adds_each = ThisMachine().kernels->needs_headroom ? 110e3 : 400e3;
  const double rows = shape.rows + (ThisMachine().kernels->needs_headroom ? 0.5 : 2.0);
  return rows * (shape.depth + 32) * (shape.columns + 16) / multiply_adds_each;
}

Engine ChooseEngine(Backend backend, ProductShape tile) {
  const Machine& machine = ThisMachine();
  if (backend == Backend::kOneDnn) {
    Require(machine.onednn, "oneDNN is not usable here. Compile with JAXINT8_BACKEND=auto.");
    return Engine::kOneDnn;
  }
  if (backend == Backend::kNative || !machine.onednn) return Engine::kNative;
  if (machine.panel_width == 8) return Engine::kNative;
  if (machine.kernels->needs_headroom) return Engine::kOneDnn;
  return tile.rows < 16 ? Engine::kNative : Engine::kOneDnn;
}

}  // namespace

Tiling ChooseTiling(Backend backend, ProductShape shape, int64_t column_step, int threads) {
  const int64_t l2_bytes = ThisMachine().l2_bytes;
  // The quantized rows are reread for every strip of columns, so they must stay in L2.
  const int64_t most_rows = std::clamp<int64_t>(l2_bytes / 4 / shape.depth / 6 * 6, 12, KNOB("K_ROWS", 96));
  const int64_t blocks = std::max<int64_t>(CeilDiv(shape.rows, most_rows), 1);
  const int64_t rows = blocks == 1 ? std::max<int64_t>(shape.rows, 1)
                                   : RoundUp(CeilDiv(shape.rows, blocks), 6);

  int64_t columns = std::min(KNOB("K_SUMS", 12288) / rows, KNOB("K_WB", 262144) / shape.depth);
  if (threads > 1) columns = std::min(columns, CeilDiv(shape.columns * blocks, KNOB("K_TASKS", 2) * threads));
  columns = std::max(columns / column_step, int64_t{1}) * column_step;
  // Even tiles balance better than full ones with a short last.
  columns = RoundUp(CeilDiv(shape.columns, CeilDiv(shape.columns, columns)), column_step);
  return {rows, columns, ChooseEngine(backend, {rows, shape.depth, columns})};
}

int ChooseThreads(ProductShape shape, int64_t repeats, int available) {
  // What a thread must get to be worth waking, and to be worth meeting after each repeat.
  const double kWorthWaking = KNOB("K_WAKE", 10), kWorthMeeting = KNOB("K_MEET", 10) / 10.0;
  const double each = Microseconds(shape);
  const double worthwhile = std::min(each * repeats / kWorthWaking, each / kWorthMeeting);
  return static_cast<int>(std::clamp<double>(worthwhile, 1, std::max(available, 1)));
}

bool SplitsSequencesByRow(ProductShape step, int threads) {
  // Each thread then reads all the weights at every step, which is cheap from L2 or for many rows.
  const bool fits_l2 = step.depth * step.columns <= ThisMachine().l2_bytes / 2;
  return step.rows >= threads * (fits_l2 ? KNOB("K_SPLIT", 3) : 48);
}

int64_t ChooseProjectedRows(ProductShape projection) {
  // Small weights share L2 with the projections. Large ones are read again for every chunk.
  const bool fits_l2 = projection.depth * projection.columns <= ThisMachine().l2_bytes / 2;
  return std::max<int64_t>(projection.rows, fits_l2 ? KNOB("K_PS", 48) : KNOB("K_PL", 96));
}

}  // namespace jaxint8
