#include "program/by_rows.h"

#include <cstring>

#include "base/profile.h"
#include "base/read_ahead.h"
#include "gemm/machine.h"
#include "gemm/multiply.h"
#include "gemm/stored.h"
#include "program/stage.h"

namespace jaxint8 {
namespace {

// A step on one float takes about as long as this many multiply-adds.
constexpr int64_t kStepDepth = 8;
// A float32 total of more values would lose the low bits of each.
constexpr int64_t kMostInOneTotal = 128, kFewestInOneTotal = 16;

bool SameFloats(const float* a, const float* b, int64_t count) {
  return a == b || (a && b && std::memcmp(a, b, count * sizeof(float)) == 0);
}

bool SharesCodes(const Stage& stage, const Stage& before) {
  const Product &a = stage.product, &b = before.product;
  return stage.joins == Joins::kLoop && stage.HasFloatInput() == before.HasFloatInput() &&
         stage.IsInt8() == before.IsInt8() && !stage.matrix == !before.matrix &&
         SameFloats(a.range, b.range, 2) &&
         SameFloats(a.smoothing, b.smoothing, 2 * a.weights.depth);
}

// The bytes of a row as its product reads it: in codes, or in floats if it is not quantized.
int64_t CodeStride(const Stage& stage) {
  const int64_t depth = stage.product.weights.depth;
  return (stage.IsInt8() ? RoundUp(depth, 8) : depth) * (stage.HasFloatInput() ? 4 : 1);
}

StoredWeights StoredOf(const Stage& stage) {
  const Buffer& matrix = *stage.matrix;
  return {matrix.data, static_cast<FloatType>(matrix.type), stage.input->width, matrix.width};
}

// What all the blocks of a segment share.
struct Plan {
  struct Multiplication {
    Tiling tiling;
    std::optional<Finisher> finisher;
    bool shares_codes = false;  // With the stage before it.
  };

  Plan(Stages segment, const Frame& frame, Backend backend, int64_t block_rows, int sharers)
      : segment(segment), block_rows(block_rows), products(segment.last - segment.first) {
    for (const Stage& stage : segment) {
      widest = std::max(widest, stage.widest);
      if (stage.head != Head::kProduct) continue;
      const Weights& w = stage.product.weights;
      Multiplication& own = products[&stage - segment.first];
      own.tiling = stage.matrix
                       ? ChooseStoredTiling(StoredOf(stage), block_rows, w.columns, sharers)
                       : ChooseTiling(backend, ShapeOf(block_rows, w), 64, sharers);
      own.finisher.emplace(stage, frame);
      own.shares_codes = &stage != segment.first && SharesCodes(stage, (&stage)[-1]);
      tile_sums = std::max(tile_sums, own.tiling.rows * own.tiling.columns);
      code_bytes = std::max(code_bytes, RoundUp(block_rows * CodeStride(stage) + kRowSlack, 64));
    }
  }

  const Multiplication& Of(const Stage& stage) const { return products[&stage - segment.first]; }

  const Stages segment;
  const int64_t block_rows;
  std::vector<Multiplication> products;
  int64_t widest = kTileFloats, tile_sums = 0, code_bytes = 0;
};

// Some rows, taken through every stage.
class Block {
 public:
  Block(const Plan& plan, const Frame& frame, int64_t first, int64_t rows, Team& team,
        double* seconds)
      : plan_(plan),
        frame_(frame),
        first_(first),
        rows_(rows),
        team_(team),
        seconds_(seconds),
        tile_floats_(TileFloats(plan.widest)),
        block_(frame.program->block_lines * kLineBytes * plan.block_rows),
        tiles_(team.size() * frame.program->tiles * tile_floats_),
        sums_(team.size() * plan.tile_sums),
        codes_(plan.code_bytes),
        scales_(plan.block_rows) {}

  // Steps on whole rows share a loop with the quantization of the product that follows them.
  void Run() {
    const auto [first, last] = plan_.segment;
    for (const Stage *products = first, *end; products < last; products = end) {
      const Stage* const steps = products->head == Head::kNone ? products++ : nullptr;
      end = products + (products < last && products->head == Head::kProduct);
      while (end > products && end < last && plan_.Of(*end).shares_codes) ++end;
      const int64_t group = TailRows(
          std::max(steps ? steps->widest : 1, products < end ? products->input->width : 1));
      team_.Run(CeilDiv(rows_, group), [&](int64_t task, int member) {
        const int64_t row = first_ + task * group, count = std::min(group, first_ + rows_ - row);
        if (steps) Operate(*steps, row, count, Of(member));
        if (products < end) Quantize(*products, row, count, Of(member));
      });
      if (steps) seconds_[steps - first] += stopwatch_.Lap();
      Multiply({products, end});
    }
  }

 private:
  Frame Of(int member) const {
    Frame frame = frame_;
    frame.block = block_.data(), frame.first_block_row = first_;
    frame.block_rows = plan_.block_rows, frame.tile_floats = tile_floats_;
    frame.tiles = tiles_.data() + member * frame.program->tiles * tile_floats_;
    return frame;
  }

  static void Operate(const Stage& stage, int64_t first, int64_t count, const Frame& frame) {
    frame.ForEachRun(stage, first, count, count, [&](int64_t row, int64_t rows) {
      for (const Step& step : stage.tail) RunStep(stage, step, frame, {row, rows, 0, 0});
    });
  }

  float* FloatRow(const Stage& stage, int64_t row) const {
    return reinterpret_cast<float*>(&codes_[row * CodeStride(stage)]);
  }

  void Quantize(const Stage& stage, int64_t row, int64_t count, const Frame& frame) const {
    const Product& product = stage.product;
    const RowOperand x = frame.At(*stage.input, stage.pixels, row);
    if (stage.HasFloatInput()) {
      for (int64_t i = 0; i < count; ++i) {
        float* const to = FloatRow(stage, row - first_ + i);
        if (stage.matrix) {
          std::copy_n(x.data + i * x.stride, product.weights.depth, to);
        } else {
          PrepareFloats(product, x.data + i * x.stride, to);
        }
      }
      return;
    }
    const float* rows[kMostTailRows];
    for (int64_t i = 0; i < count; ++i) rows[i] = x.data + i * x.stride;
    kernels_.quantize({rows, count, product.weights.depth, product.range, product.smoothing,
                       &codes_[(row - first_) * CodeStride(stage)], CodeStride(stage),
                       &scales_[row - first_]});
  }

  int64_t Strips(const Stage& stage) const {
    return CeilDiv(stage.out->width, plan_.Of(stage).tiling.columns);
  }

  int64_t Tiles(const Stage& stage) const {
    return CeilDiv(rows_, plan_.Of(stage).tiling.rows) * Strips(stage);
  }

  void MultiplyOneTile(const Stage& stage, int64_t tile, int member) const {
    const Weights& weights = stage.product.weights;
    const Tiling& tiling = plan_.Of(stage).tiling;
    const Finisher& finisher = *plan_.Of(stage).finisher;
    const int64_t row = tile / Strips(stage) * tiling.rows;
    const int64_t column = tile % Strips(stage) * tiling.columns;
    const Area area{first_ + row, std::min(tiling.rows, rows_ - row), column,
                    std::min(tiling.columns, weights.columns - column)};
    const int64_t stride = RoundUp(area.columns, stage.HasFloatInput() ? kFloatPanel : 16);
    int32_t* const sums = &sums_[member * plan_.tile_sums];
    const Frame frame = Of(member);
    if (stage.HasFloatInput()) {
      const float* const inputs = FloatRow(stage, row);
      float* const floats = reinterpret_cast<float*>(sums);
      stage.matrix
          ? MultiplyStored(inputs, area.rows, StoredOf(stage), column, area.columns, floats, stride)
          : MultiplyFloats(inputs, area.rows, weights, column, stride, floats);
      return finisher.Finish(frame, area, {sums, stride});
    }
    MultiplyTile(*tiling.engine, &codes_[row * CodeStride(stage)], area.rows, weights, column,
                 stride, sums, finisher.DestinationOf(frame, area.row, column));
    finisher.Finish(frame, area, {sums, stride, true, {1, 0}, &scales_[row]});
  }

  // Returns the packed weights that the tiles from `first` up to `end` read.
  Reading ReadingOf(Stages products, int64_t first, int64_t end) const {
    Reading reading;
    for (const Stage& stage : products) {
      const Weights& weights = stage.product.weights;
      const auto address = [&](int64_t tile) {
        const int64_t column = std::clamp<int64_t>(tile * plan_.Of(stage).tiling.columns, 0,
                                                   RoundUp(weights.columns, weights.panel_width));
        return reinterpret_cast<uintptr_t>(weights.ColumnAt(column));
      };
      const bool reads_once = Tiles(stage) == Strips(stage);
      if (weights.panels && reads_once) reading.Add({address(first), address(end)});
      first -= Tiles(stage), end -= Tiles(stage);
    }
    return reading;
  }

  void Multiply(Stages products) {
    int64_t tiles = 0, columns = 0;
    for (const Stage& stage : products) tiles += Tiles(stage), columns += stage.out->width;
    team_.Run(tiles, [&](int64_t tile, int member) {
      if (team_.size() > 1 && tile == team_.FirstTaskOf(member, tiles)) {
        StartReading(ReadingOf(products, tile, team_.FirstTaskOf(member + 1, tiles)),
                     ThisMachine().l2_bytes);
      }
      const Stage* stage = products.first;
      for (; tile >= Tiles(*stage); ++stage) tile -= Tiles(*stage);
      MultiplyOneTile(*stage, tile, member);
    });
    const double took = stopwatch_.Lap();
    for (const Stage* stage = products.first; took > 0 && stage < products.last; ++stage) {
      seconds_[stage - plan_.segment.first] += took * stage->out->width / columns;
    }
  }

  const Plan& plan_;
  const Frame& frame_;
  const Kernels& kernels_ = *ThisMachine().kernels;
  const int64_t first_, rows_;
  Team& team_;
  double* const seconds_;
  Stopwatch stopwatch_;
  const int64_t tile_floats_;
  const Scratch<char> block_;
  const Scratch<float> tiles_;
  const Scratch<int32_t> sums_;
  const Scratch<uint8_t> codes_;
  const Scratch<RowScale> scales_;
};

// Leaves the total of `count` rows in the first of them.
void CombineParts(const Step& step, float* rows, int64_t count, int64_t stride) {
  for (; count > 1; count = CeilDiv(count, kMostInOneTotal), stride *= kMostInOneTotal) {
    for (int64_t at = 0; at + 1 < count; at += kMostInOneTotal) {
      float* const own = rows + at * stride;
      step.operation->run({{{own + stride, stride, false}, {own, 0, false}},
                           std::min(kMostInOneTotal, count - at) - 1,
                           step.out->width,
                           own,
                           0});
    }
  }
}

}  // namespace

void AddShapes(Stages stages, int64_t items, std::vector<ProductShape>& shapes) {
  const auto multiplies = [](const Stage& stage) { return stage.head == Head::kProduct; };
  const bool has_products = std::any_of(stages.first, stages.last, multiplies);
  for (const Stage& stage : stages) {
    const int64_t rows = items * stage.pixels;
    if (stage.head != Head::kNone) {
      const int64_t depth = std::max(stage.product.weights.depth, stage.window.Taps());
      const bool is_int8 = !stage.HasFloatInput() && stage.head != Head::kDepthwise;
      shapes.push_back(
          {rows, depth, stage.out->width, is_int8, /*cold=*/false, stage.product.weights.format});
    } else if (!has_products) {
      shapes.push_back({rows, kStepDepth * static_cast<int64_t>(stage.tail.size()), stage.widest,
                        /*is_int8=*/false});
    }
  }
}

void RunByRows(Stages segment, const Frame& frame, Backend backend, Team& all, double* seconds) {
  std::vector<ProductShape> shapes;
  AddShapes(segment, frame.items, shapes);
  const RowSplit split = ChooseRowSplit(backend, shapes, all.size());
  Team alone;
  Team& team = split.threads > 1 ? all : alone;
  const Plan plan(segment, frame, backend, split.block_rows, split.by_rows ? 1 : team.size());
  const int64_t rows = shapes[0].rows, parts = segment.last - segment.first;
  Stopwatch stopwatch;
  std::vector<double> spent(team.size() * parts);
  (split.by_rows ? team : alone)
      .Run(CeilDiv(rows, split.block_rows), [&](int64_t block, int member) {
        const int64_t first = block * split.block_rows;
        Team own;
        Block(plan, frame, first, std::min(split.block_rows, rows - first),
              split.by_rows ? own : team, &spent[member * parts])
            .Run();
      });
  ShareOut(stopwatch.Lap(), spent,
           [&](size_t part, double share) { seconds[part % parts] += share; });
}

void RunTotals(const Stage& stage, const Frame& frame, Team& team) {
  const int64_t halves = stage.pixels >= 2 * kFewestInOneTotal ? 2 : 1;
  const int64_t part_rows =
      CeilDiv(stage.pixels, RoundUp(CeilDiv(stage.pixels, kMostInOneTotal), halves));
  const int64_t parts = CeilDiv(stage.pixels, part_rows), tile_floats = TileFloats(stage.widest);
  const auto floats_of = [](const Step& step) {
    return step.operation->reach == Reach::kItem ? RoundUp(step.out->width, 16) : 0;
  };
  int64_t stride = 0;
  for (const Step& step : stage.tail) stride += floats_of(step);
  const Scratch<float> totals(frame.items * parts * stride);
  const Scratch<float> tiles(team.size() * frame.program->tiles * tile_floats);
  team.Run(frame.items * parts, [&](int64_t task, int member) {
    Frame own = frame;
    own.tiles = tiles.data() + member * frame.program->tiles * tile_floats;
    own.tile_floats = tile_floats;
    const int64_t begin = task % parts * part_rows, first = task / parts * stage.pixels + begin;
    const int64_t count = std::min(part_rows, stage.pixels - begin);
    const bool needs_tiles =
        stage.tail.size() > 1 || stage.tail[0].operands[0]->home == Home::kTile;
    const int64_t most = needs_tiles ? TailRows(stage.widest) : count;
    own.ForEachRun(stage, first, count, most, [&](int64_t row, int64_t rows) {
      float* total = &totals[task * stride];
      for (const Step& step : stage.tail) {
        RunStep(stage, step, own, {row, rows, 0, 0}, total, row == first);
        total += floats_of(step);
      }
    });
  });
  for (int64_t item = 0; item < frame.items; ++item) {
    float* total = &totals[item * parts * stride];
    for (const Step& step : stage.tail) {
      if (!floats_of(step)) continue;
      CombineParts(step, total, parts, stride);
      std::copy_n(total, step.out->width, const_cast<float*>(frame.At(*step.out, 1, item).data));
      total += floats_of(step);
    }
  }
}

}  // namespace jaxint8
