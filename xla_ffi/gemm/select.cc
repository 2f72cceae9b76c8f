#include "gemm/select.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/require.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// The microseconds of work that a thread must get to be worth waking, and to be worth meeting
// after every step of a sequence.
constexpr double kWorthWaking = 6, kWorthMeeting = 0.8;

constexpr double kFloatMultiplyAddsPerMicrosecond = 40e3, kBytesPerMicrosecond = 12e3;

constexpr int64_t kMostTileRows = 96;
// A thread with fewer rows of its own would spend its time reading all the weights.
constexpr int64_t kFewestOwnRows = 48;
constexpr int64_t kMostTileSums = 12 << 10;      // They are finished straight from cache.
constexpr int64_t kMostTileWeights = 256 << 10;  // Smaller tasks balance better.
// A product of few rows is so brief that waiting for its last tile is much of its time.
constexpr int64_t kFewRows = 4, kMostWeightsOfFewRows = 96 << 10;

// A rough time on one core.
double Microseconds(ProductShape shape) {
  const Costs& costs = ThisMachine().kernels->costs;
  const double reading = costs.reading_in_rows * (StaysInL2(shape) ? 1 : 2);
  return (shape.rows + reading) * (shape.depth + costs.epilogue_in_depth) * (shape.columns + 16) /
         costs.multiply_adds_per_microsecond;
}

int AtMost(double threads, int available) {
  return static_cast<int>(std::clamp<double>(threads, 1, std::max(available, 1)));
}

Engine ChooseEngine(Backend backend, ProductShape tile) {
  const Machine& machine = ThisMachine();
  if (backend == Backend::kOneDnn) {
    Require(machine.onednn, "oneDNN is not usable here. Compile with JAXINT8_BACKEND=auto.");
    return Engine::kOneDnn;
  }
  if (backend == Backend::kNative || !machine.onednn) return Engine::kNative;
  const double ours = machine.kernels->tile.density, theirs = machine.onednn->tile.density;
  if (ours > theirs || tile.rows < machine.onednn->fewest_rows) return Engine::kNative;
  if (ours < theirs) return Engine::kOneDnn;
  // The same instructions: the two are level once a tile hides oneDNN's cost for each call.
  const bool large = tile.rows >= 32 && tile.depth >= 256 && tile.columns >= 64;
  return large && !machine.wins_ties ? Engine::kOneDnn : Engine::kNative;
}

const TileTraits& TraitsOf(Engine engine) {
  return engine == Engine::kOneDnn ? ThisMachine().onednn->tile : ThisMachine().kernels->tile;
}

// Of the engine that tall tiles get.
int64_t RowGroup(Backend backend) {
  return TraitsOf(ChooseEngine(backend, {kMostTileRows, 1024, 1024})).row_group;
}

}  // namespace

bool StaysInL2(ProductShape shape) {
  return shape.depth * shape.columns <= ThisMachine().l2_bytes * 5 / 8;
}

Tiling ChooseTiling(Backend backend, ProductShape shape, int64_t column_step, int threads) {
  const int64_t group = RowGroup(backend);
  // The quantized rows are reread for every strip of columns, so they must stay in L2.
  const int64_t most_rows = std::clamp(ThisMachine().l2_bytes / 3 / shape.depth / group * group,
                                       2 * group, kMostTileRows);
  const int64_t blocks = std::max<int64_t>(CeilDiv(shape.rows, most_rows), 1);
  const int64_t rows =
      blocks == 1 ? std::max<int64_t>(shape.rows, 1) : RoundUp(CeilDiv(shape.rows, blocks), group);

  int64_t columns = std::min(kMostTileSums / rows, kMostTileWeights / shape.depth);
  if (threads > 1) columns = std::min(columns, CeilDiv(shape.columns * blocks, 2 * threads));
  if (threads > 1 && rows <= kFewRows)
    columns = std::min(columns, kMostWeightsOfFewRows / shape.depth);
  columns = std::max(columns / column_step, int64_t{1}) * column_step;
  // Even tiles balance better than full ones with a short last.
  columns = RoundUp(CeilDiv(shape.columns, CeilDiv(shape.columns, columns)), column_step);
  return {rows, columns,
          ChooseEngine(backend, {rows, shape.depth, std::min(columns, shape.columns)})};
}

Tiling ChooseWindowTiling(Backend backend, ProductShape shape, int64_t taps, int threads) {
  constexpr int64_t kColumns = 64, kRows = 48, kMostPointers = 2048;
  const Engine engine =
      shape.depth
          ? ChooseEngine(backend, {std::min(shape.rows, kMostTileRows), shape.depth, kColumns})
          : Engine::kNative;
  // The sums stay in L1, unless that would not hide oneDNN's cost for each call.
  int64_t most = kRows * kColumns / std::clamp<int64_t>(RoundUp(shape.columns, 16), 16, kColumns);
  if (engine == Engine::kOneDnn) most = kMostTileRows;
  most =
      std::min(most, shape.depth ? std::max<int64_t>(ThisMachine().l2_bytes / 3 / shape.depth, 12)
                                 : std::max<int64_t>(kMostPointers / taps, 1));
  // A few rows over the limit cost less than another pass over the weights.
  int64_t blocks = std::max<int64_t>((shape.rows + most / 2) / most, 1);
  if (blocks * CeilDiv(shape.columns, kColumns) % threads) blocks = RoundUp(blocks, threads);
  const int64_t rows = CeilDiv(shape.rows, blocks);
  const int64_t group = TraitsOf(engine).row_group;
  return {blocks > 1 && rows > group ? RoundUp(rows, group) : rows, kColumns, engine};
}

Backend ForColdWeights(Backend backend) {
  const Machine& machine = ThisMachine();
  const bool tie = machine.onednn && machine.onednn->tile.density == machine.kernels->tile.density;
  return backend == Backend::kAuto && tie ? Backend::kNative : backend;
}

int ChooseThreads(ProductShape shape, int available) {
  return AtMost(Microseconds(shape) / kWorthWaking, available);
}

int ChooseAttentionThreads(int64_t heads, ProductShape head, int available) {
  const double work = 1.0 * heads * RoundUp(head.rows, 8) * head.depth * (head.columns + 16);
  return AtMost(work / kFloatMultiplyAddsPerMicrosecond / kWorthWaking, available);
}

int ChooseReadingThreads(int64_t bytes, int available) {
  return AtMost(bytes / kBytesPerMicrosecond / kWorthWaking, available);
}

RowSplit ChooseRowSplit(Backend backend, const std::vector<ProductShape>& products, int available) {
  double work = 0;
  for (const ProductShape& shape : products) work += Microseconds(shape);
  const int threads = AtMost(work / kWorthWaking, available);
  const int64_t rows = products[0].rows;
  const bool by_rows = rows >= threads * kFewestOwnRows;
  // With many blocks, smaller ones stay in L2 and leave less to wait for at the end.
  const int64_t most = rows > 4 * threads * kFewestOwnRows ? kFewestOwnRows : kMostTileRows;
  const int64_t blocks = RoundUp(CeilDiv(rows, most), by_rows ? threads : 1);
  return {threads, by_rows, std::min(rows, RoundUp(CeilDiv(rows, blocks), RowGroup(backend)))};
}

SequenceThreads ChooseSequenceThreads(ProductShape step, int64_t input_depth, int64_t steps,
                                      int available) {
  const double each_step = Microseconds(step);
  const double projection = Microseconds({step.rows * steps, input_depth, step.columns});
  const int threads = AtMost((each_step * steps + projection) / kWorthWaking, available);
  // Whole sequences need no meetings, but each thread then reads all the weights at every step.
  if (step.rows >= threads * (StaysInL2(step) ? 2 : 48)) return {threads, Share::kRows};
  if (const int meeting = AtMost(each_step / kWorthMeeting, threads); meeting > 1) {
    return {meeting, Share::kEveryProduct};
  }
  return {projection > each_step * steps ? threads : 1, Share::kProjection};
}

int64_t ChooseProjectedRows(ProductShape projection) {
  // Small weights share L2 with the projections. Large ones are read again for every chunk.
  return std::max<int64_t>(projection.rows, StaysInL2(projection) ? 48 : 2 * kMostTileRows);
}

}  // namespace jaxint8
