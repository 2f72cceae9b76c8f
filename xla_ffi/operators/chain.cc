#include "operators/chain.h"

#include <cstring>

#include "base/pages.h"
#include "base/profile.h"
#include "gemm/machine.h"
#include "gemm/multiply.h"

namespace jaxint8 {
namespace {

using Kind = Slot::Kind;

// Row-wise steps take a few rows at a time, whose widest slot has about this many floats.
constexpr int64_t kGroupFloats = 1536, kMostGroupRows = 16;

// Steps [begin, products) work on rows. Steps [products, end) multiply one quantized input.
struct Stage {
  size_t begin, products, end;
  int64_t group_rows;
};

bool SameFloats(const float* a, const float* b, int64_t count) {
  return a == b || (a && b && std::memcmp(a, b, count * sizeof(float)) == 0);
}

// Whether `step` can run beside those from `first` on, on the same codes.
bool CanJoin(const Chain& chain, const Step* first, const Step& step) {
  if (step.product == Step::kAbsent || step.a != first->a) return false;
  for (const Step* other = first; other != &step; ++other) {
    if (other->out == step.a || other->out == step.b || other->out == step.out) return false;
    if (other->b == step.out) return false;
  }
  const Product &a = chain.products[first->product], &b = chain.products[step.product];
  return SameFloats(a.range, b.range, 2) &&
         SameFloats(a.smoothing, b.smoothing, 2 * a.weights.depth);
}

std::vector<Stage> StagesOf(const Chain& chain) {
  std::vector<Stage> stages;
  const std::vector<Step>& steps = chain.steps;
  for (size_t at = 0; at < steps.size();) {
    Stage stage{at, at, at, 0};
    int64_t widest = 1;
    for (; at < steps.size(); ++at) {
      widest = std::max(widest, chain.slots[steps[at].a].width);
      if (steps[at].product != Step::kAbsent) break;
    }
    stage.products = at;
    if (at < steps.size()) ++at;
    while (at < steps.size() && CanJoin(chain, &steps[stage.products], steps[at])) ++at;
    stage.end = at;
    stage.group_rows = std::clamp<int64_t>(kGroupFloats / widest, 1, kMostGroupRows);
    stages.push_back(stage);
  }
  return stages;
}

// What all the blocks of one call share.
struct Plan {
  Plan(const Chain& chain, Backend backend, int64_t block_rows, int sharers)
      : chain(chain), backend(backend), block_rows(block_rows), stages(StagesOf(chain)) {
    for (const Slot& slot : chain.slots) {
      int64_t& total = slot.kind == Kind::kPassing ? passing_floats : block_floats;
      offsets.push_back(total);
      if (slot.kind == Kind::kBlock) total += RoundUp(block_rows * slot.width, 16);
      if (slot.kind == Kind::kPassing) total += RoundUp(kMostGroupRows * slot.width, 16);
    }
    for (const Product& product : chain.products) {
      const Weights& w = product.weights;
      tilings.push_back(ChooseTiling(backend, {block_rows, w.depth, w.columns}, 64, sharers));
      tile_sums = std::max(tile_sums, tilings.back().rows * tilings.back().columns);
      code_bytes = std::max(code_bytes, RoundUp(block_rows * CodeStride(w) + kRowSlack, 64));
    }
  }

  static int64_t CodeStride(const Weights& weights) { return RoundUp(weights.depth, 8); }

  const Chain& chain;
  const Backend backend;
  const int64_t block_rows;
  const std::vector<Stage> stages;
  std::vector<int64_t> offsets;  // Of each scratch slot.
  std::vector<Tiling> tilings;
  int64_t block_floats = 0, passing_floats = 0, tile_sums = 0, code_bytes = 0;
};

// Some rows, taken through every step.
class Block {
 public:
  // `seconds` gets the time of each product, and then that of the row-wise steps.
  Block(const Plan& plan, int64_t first, int64_t rows, Team& team, double* seconds)
      : plan_(plan),
        chain_(plan.chain),
        first_(first),
        rows_(rows),
        team_(team),
        seconds_(seconds),
        floats_(plan.block_floats + team.size() * plan.passing_floats),
        sums_(team.size() * plan.tile_sums),
        codes_(plan.code_bytes),
        scales_(plan.block_rows) {}

  void Run() {
    for (const Stage& stage : plan_.stages) {
      team_.Run(CeilDiv(rows_, stage.group_rows), [&](int64_t group, int member) {
        const int64_t row = group * stage.group_rows;
        const int64_t count = std::min(stage.group_rows, rows_ - row);
        for (size_t i = stage.begin; i < stage.products; ++i) {
          Operate(chain_.steps[i], row, count, member);
        }
        if (stage.products < stage.end) Quantize(chain_.steps[stage.products], row, count);
      });
      if (stage.begin < stage.products) seconds_[chain_.products.size()] += stopwatch_.Lap();
      Multiply(stage);
    }
  }

 private:
  RowOperand At(int32_t index, int64_t row, int member = 0) const {
    const Slot& slot = chain_.slots[index];
    const float* const scratch = floats_.data() + plan_.offsets[index];
    switch (slot.kind) {
      case Kind::kShared: return {slot.data, 0, false};
      case Kind::kConstant: return {&slot.constant, 0, false};
      case Kind::kBlock: return {scratch + row * slot.width, slot.width, false};
      case Kind::kPassing:
        return {scratch + plan_.block_floats + member * plan_.passing_floats, slot.width, false};
      default: return {slot.data + (first_ + row) * slot.width, slot.width, false};
    }
  }

  void Operate(const Step& step, int64_t row, int64_t count, int member) const {
    const bool sums = step.operation == RowOperation::kSum, two = step.b != Step::kAbsent;
    const int64_t columns = chain_.slots[sums ? step.a : step.out].width;
    const RowOperand out = At(step.out, row, member);
    RowJob job{step.operation, step.activation, At(step.a, row, member),      RowOperand{},
               count,          columns,         const_cast<float*>(out.data), out.stride};
    job.a.data += step.offset;
    if (two) {
      job.b = At(step.b, row, member);
      job.a.repeats = chain_.slots[step.a].width < columns;
      job.b.repeats = chain_.slots[step.b].width < columns;
    }
    // One value for each row is quicker as one row of them.
    if (columns == 1 && !sums && job.a.stride + job.b.stride > 0 && job.a.stride <= 1) {
      job.a.repeats = !job.a.stride;
      job.b.repeats = !job.b.stride;
      std::swap(job.rows, job.columns);
    }
    kernels_.row_operation(job);
  }

  void Quantize(const Step& step, int64_t row, int64_t count) const {
    const Product& product = chain_.products[step.product];
    const int64_t stride = Plan::CodeStride(product.weights);
    const float* rows[kMostGroupRows];
    for (int64_t i = 0; i < count; ++i) rows[i] = At(step.a, row + i).data;
    kernels_.quantize({rows, count, product.weights.depth, product.range, product.smoothing,
                       &codes_[row * stride], stride, &scales_[row]});
  }

  int64_t Strips(const Step& step) const {
    return CeilDiv(chain_.slots[step.out].width, plan_.tilings[step.product].columns);
  }

  int64_t Tiles(const Step& step) const {
    return CeilDiv(rows_, plan_.tilings[step.product].rows) * Strips(step);
  }

  void MultiplyOneTile(const Step& step, int64_t tile, int member) const {
    const Product& product = chain_.products[step.product];
    const Weights& weights = product.weights;
    const Tiling& tiling = plan_.tilings[step.product];
    const int64_t row = tile / Strips(step) * tiling.rows;
    const int64_t column = tile % Strips(step) * tiling.columns;
    const int64_t rows = std::min(tiling.rows, rows_ - row);
    const int64_t columns = std::min(tiling.columns, weights.columns - column);
    int32_t* const sums = &sums_[member * plan_.tile_sums];
    float* const out = const_cast<float*>(At(step.out, row).data) + column;
    const float* const residual = step.b == Step::kAbsent ? nullptr : At(step.b, row).data + column;
    MultiplyTile(tiling.engine, &codes_[row * Plan::CodeStride(weights)], rows, weights, column,
                 RoundUp(columns, 16), sums, {out, residual, weights.columns});
    kernels_.finish({sums, RoundUp(columns, 16), rows, columns, &scales_[row],
                     weights.scales + column, weights.sums + column,
                     product.bias ? product.bias + column : nullptr, step.activation, residual, out,
                     weights.columns});
  }

  void Multiply(const Stage& stage) {
    const Step* const begin = chain_.steps.data() + stage.products;
    const Step* const end = chain_.steps.data() + stage.end;
    int64_t tiles = 0, columns = 0;
    for (const Step* step = begin; step < end; ++step) {
      tiles += Tiles(*step);
      columns += chain_.slots[step->out].width;
    }
    team_.Run(tiles, [&](int64_t tile, int member) {
      const Step* step = begin;
      for (; tile >= Tiles(*step); ++step) tile -= Tiles(*step);
      MultiplyOneTile(*step, tile, member);
    });
    const double took = stopwatch_.Lap();
    for (const Step* step = begin; took > 0 && step < end; ++step) {
      seconds_[step->product] += took * chain_.slots[step->out].width / columns;
    }
  }

  const Plan& plan_;
  const Chain& chain_;
  const Kernels& kernels_ = *ThisMachine().kernels;
  const int64_t first_, rows_;
  Team& team_;
  double* const seconds_;
  Stopwatch stopwatch_;
  const Scratch<float> floats_;
  const Scratch<int32_t> sums_;
  const Scratch<uint8_t> codes_;
  const Scratch<RowScale> scales_;
};

}  // namespace

void RunChain(const Chain& chain, Backend backend, Pool& pool) {
  if (chain.rows == 0) return;
  Stopwatch stopwatch;
  backend = ForColdWeights(backend);
  std::vector<ProductShape> shapes;
  for (const Product& product : chain.products) {
    shapes.push_back({chain.rows, product.weights.depth, product.weights.columns});
  }
  const ChainSplit split = ChooseChainSplit(backend, shapes, pool.Threads());
  Team team(pool, split.threads);
  for (const Slot& slot : chain.slots) {
    if (slot.kind == Kind::kOutput) PreferHugePages(slot.data, chain.rows * slot.width * 4);
  }
  const Plan plan(chain, backend, split.block_rows, split.by_rows ? 1 : team.size());
  const size_t parts = chain.products.size() + 1;
  std::vector<double> seconds(team.size() * parts);
  Team alone;
  (split.by_rows ? team : alone)
      .Run(CeilDiv(chain.rows, split.block_rows), [&](int64_t block, int member) {
        const int64_t first = block * split.block_rows;
        Team own;
        Block(plan, first, std::min(split.block_rows, chain.rows - first),
              split.by_rows ? own : team, &seconds[member * parts])
            .Run();
      });
  ShareOutInProfile(stopwatch.Lap(), seconds, [&](size_t part) {
    part %= parts;
    return part < chain.products.size() ? ProfileKey(chain.products[part].weights) : "rows";
  });
}

}  // namespace jaxint8
