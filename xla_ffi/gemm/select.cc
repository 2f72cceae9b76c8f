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

// A thread with fewer rows of its own would spend its time reading all the weights.
constexpr int64_t kFewestOwnRows = 48;
// A product of few rows is so brief that waiting for its last tile is much of its time. That
// is still cheaper than more calls of oneDNN.
constexpr int64_t kFewRows = 4, kMostBytesOfFewRows = 96 << 10;

constexpr int64_t kStrip = 64;  // The columns of our convolutions' tiles.

int AtMost(double threads, int available) {
  return static_cast<int>(std::clamp<double>(threads, 1, std::max(available, 1)));
}

template <typename Cost>
const Engine& ChooseEngine(Backend backend, ProductShape shape, const Cost& cost) {
  const Machine& machine = ThisMachine();
  if (!shape.is_int8) return *machine.native;
  if (backend == Backend::kOneDnn) {
    Require(machine.onednn, "oneDNN is not usable here. Compile with JAXINT8_BACKEND=auto.");
    return *machine.onednn;
  }
  if (backend == Backend::kNative || !machine.onednn) return *machine.native;
  const bool is_level = cost(*machine.onednn) <= kOneDnnAllowance * cost(*machine.native);
  return is_level ? *machine.onednn : *machine.native;
}

const Engine& EngineOf(Backend backend, ProductShape shape) {
  return ChooseEngine(backend, shape,
                      [&](const Engine& engine) { return engine.Microseconds(shape); });
}

double WorkMicroseconds(Backend backend, ProductShape shape) {
  return EngineOf(backend, shape).WorkMicroseconds(shape);
}

bool GetsBands(const Engine& engine, const WindowShape& shape) {
  return shape.band_width &&
         (engine.Supports(Source::kBandOfPixels) || engine.Supports(Source::kBandOfNarrowBlocks));
}

bool IsOnePanel(const Engine& engine, const WindowShape& shape) {
  return shape.is_grouped || (shape.band_width && engine.Supports(Source::kBandOfPixels));
}

double WindowMicroseconds(const Engine& engine, const WindowShape& shape) {
  // To write a band takes about as long as to fill a table.
  const bool copies =
      shape.has_table && !engine.Supports(Source::kTable) && !GetsBands(engine, shape);
  const double copied = copies ? 1.0 * shape.product.rows * shape.product.depth : 0;
  const int64_t sums = engine.traits.limits.window_sums;
  const int64_t columns = IsOnePanel(engine, shape) ? kStrip : engine.traits.limits.window_columns;
  return engine.Microseconds(shape.product, sums / columns, sums) + copied / kBytesPerMicrosecond;
}

// Returns a tile width, a multiple of `step`, that splits `columns` evenly. Even tiles balance
// better than full ones with a short last.
int64_t EvenColumns(int64_t columns, int64_t most, int64_t step) {
  most = std::max(most / step, int64_t{1}) * step;
  return RoundUp(CeilDiv(columns, CeilDiv(columns, most)), step);
}

// The height, from half of `most` to all of it, that leaves the busiest thread the fewest rows.
int64_t EvenBandRows(int64_t rows, int64_t most, int64_t strips, int threads) {
  const auto busiest = [&](int64_t own) {
    return CeilDiv(CeilDiv(rows, own) * strips, threads) * own;
  };
  int64_t best = most = std::clamp<int64_t>(most, 1, CeilDiv(rows, CeilDiv(threads, strips)));
  for (int64_t own = most - 1; 2 * own >= most; --own) {
    if (busiest(own) < busiest(best)) best = own;
  }
  return best;
}

}  // namespace

double Microseconds(Backend backend, ProductShape shape) {
  return EngineOf(backend, shape).Microseconds(shape);
}

Tiling ChooseTiling(Backend backend, ProductShape shape, int64_t column_step, int threads) {
  const Engine& engine = EngineOf(backend, shape);
  const TileLimits& limits = engine.traits.limits;
  const int64_t group = limits.row_group;
  // The quantized rows are reread for every strip of columns, so they must stay in L2.
  const int64_t most_rows =
      std::clamp(ThisMachine().l2_bytes / 3 / shape.depth / group * group, 2 * group, limits.rows);
  const int64_t blocks = std::max<int64_t>(CeilDiv(shape.rows, most_rows), 1);
  const int64_t rows =
      blocks == 1 ? std::max<int64_t>(shape.rows, 1) : RoundUp(CeilDiv(shape.rows, blocks), group);

  int64_t columns = std::min(limits.sums / rows, limits.weights / shape.depth);
  if (threads > 1) columns = std::min(columns, CeilDiv(shape.columns * blocks, 2 * threads));
  if (threads > 1 && rows <= kFewRows && engine.traits.costs.call_microseconds == 0)
    columns = std::min<int64_t>(columns, kMostBytesOfFewRows / shape.ColumnBytes());
  return {rows, EvenColumns(shape.columns, columns, column_step), &engine};
}

Tiling ChooseWindowTiling(Backend backend, const WindowShape& windows, int threads) {
  constexpr int64_t kMostPointers = 2048;
  const ProductShape shape = windows.product;
  const Engine& engine =
      ChooseEngine(backend, shape, [&](const Engine& e) { return WindowMicroseconds(e, windows); });
  const TileLimits& limits = engine.traits.limits;
  int64_t columns = kStrip;
  if (limits.window_columns > kStrip && !IsOnePanel(engine, windows)) {
    // A small image is shared out by columns, so that each thread reads only some of the weights.
    const int64_t sharers = shape.rows < threads * kFewestOwnRows ? threads : 1;
    const int64_t most = std::min({limits.window_columns, limits.weights / shape.depth,
                                   RoundUp(CeilDiv(shape.columns, sharers), kStrip)});
    columns = EvenColumns(shape.columns, most, kStrip);
  }
  const int64_t strips = CeilDiv(shape.columns, columns);
  int64_t most = limits.window_sums / std::clamp<int64_t>(RoundUp(shape.columns, 16), 16, columns);
  if (const int64_t width = windows.band_width; GetsBands(engine, windows)) {
    return {EvenBandRows(shape.rows / width, most / width, strips, threads) * width, columns,
            &engine, /*in_bands=*/true};
  }
  most =
      std::min(most, shape.depth ? std::max<int64_t>(ThisMachine().l2_bytes / 3 / shape.depth, 12)
                                 : std::max<int64_t>(kMostPointers / windows.taps, 1));
  // A few rows over the limit cost less than another pass over the weights.
  int64_t blocks = std::max<int64_t>((shape.rows + most / 2) / most, 1);
  // Threads that share a block each gather all of its windows.
  const bool gathers_much = windows.taps > 1 && !engine.Supports(Source::kTable) &&
                            shape.rows >= threads * kFewestOwnRows;
  if (gathers_much || blocks * strips % threads) blocks = RoundUp(blocks, threads);
  const int64_t rows = CeilDiv(shape.rows, blocks), group = limits.row_group;
  return {blocks > 1 && rows > group ? RoundUp(rows, group) : rows, columns, &engine};
}

int ChooseThreads(Backend backend, ProductShape shape, int available) {
  return AtMost(WorkMicroseconds(backend, shape) / kWorthWaking, available);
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
  for (const ProductShape& shape : products) work += WorkMicroseconds(backend, shape);
  const int threads = AtMost(work / kWorthWaking, available);
  const int64_t rows = products[0].rows;
  const bool by_rows = rows >= threads * kFewestOwnRows;
  const auto is_lighter = [](const ProductShape& a, const ProductShape& b) {
    return a.depth * a.columns < b.depth * b.columns;
  };
  const ProductShape& heaviest = *std::max_element(products.begin(), products.end(), is_lighter);
  const TileLimits& limits = EngineOf(backend, heaviest).traits.limits;
  // With many blocks, smaller ones stay in L2 and leave less to wait for at the end.
  const int64_t most = rows > 2 * threads * limits.rows ? limits.rows / 2 : limits.rows;
  const int64_t blocks = RoundUp(CeilDiv(rows, most), by_rows ? threads : 1);
  return {threads, by_rows, std::min(rows, RoundUp(CeilDiv(rows, blocks), limits.row_group))};
}

SequenceThreads ChooseSequenceThreads(Backend backend, ProductShape step, int64_t input_depth,
                                      int64_t steps, int available) {
  const double each_step = WorkMicroseconds(backend, step);
  const double projection =
      WorkMicroseconds(backend, {step.rows * steps, input_depth, step.columns, step.is_int8});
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
  return std::max<int64_t>(projection.rows, StaysInL2(projection) ? 48 : 192);
}

}  // namespace jaxint8
