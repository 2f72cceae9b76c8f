#include "operators/recurrent.h"

#include <numeric>
#include <utility>

#include "base/pages.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// More rows than this gain nothing, and the scratch memory grows with them.
constexpr int64_t kMostBlockRows = 96;

// Where a row's step reads its input, as Flax's flip_sequences orders them.
int64_t InputTime(const Recurrence& r, int64_t row, int64_t step) {
  if (!r.reverse) return step;
  return Modulo(int64_t{r.lengths ? r.lengths[row] : 0} - 1 - step, r.steps);
}

// The step whose carry is returned. Flax indexes with length - 1, which wraps once and then clamps.
int64_t CarryStep(const Recurrence& r, int64_t row) {
  const int64_t last = r.lengths ? int64_t{r.lengths[row]} - 1 : -1;
  return std::clamp<int64_t>(last < 0 ? last + r.steps : last, 0, r.steps - 1);
}

int64_t Position(const Recurrence& r, int64_t row, int64_t time) {
  return r.time_major ? time * r.batch + row : row * r.steps + time;
}

// A bias in the order of the packed columns.
class GateOrderedBias {
 public:
  GateOrderedBias(const Recurrence& r, Product& product)
      : ordered_(product.bias ? product.weights.columns : 0) {
    if (!product.bias) return;
    float* to = ordered_.data();
    for (int64_t unit = 0; unit < r.units; unit += kGateUnits) {
      for (int64_t gate = 0; gate < GateCount(r.cell); ++gate, to += kGateUnits) {
        const float* const from = product.bias + gate * r.units + unit;
        for (int64_t i = 0; i < kGateUnits; ++i) to[i] = unit + i < r.units ? from[i] : 0;
      }
    }
    product.bias = ordered_.data();
  }

 private:
  Scratch<float> ordered_;
};

// Some rows of the batch, taken through all their steps.
class Block {
 public:
  Block(const Recurrence& r, int64_t first_row, int64_t rows, Backend backend, Team& projecting,
        Team& stepping)
      : r_(r),
        first_row_(first_row),
        rows_(rows),
        columns_(r.hidden.weights.columns),
        stride_(RoundUp(r.units, kGateUnits)),
        chunk_steps_(
            std::min(r.steps, ChooseProjectedRows({rows, r.input.weights.depth, columns_}) / rows)),
        input_(r.input, backend, chunk_steps_ * rows, projecting),
        hidden_(r.hidden, backend, rows, stepping, std::lcm(GateCount(r.cell) * kGateUnits, 64)),
        projected_(chunk_steps_ * rows * columns_),
        addresses_(chunk_steps_ * rows),
        state_(3 * rows * stride_),
        previous_(state_.data()),
        next_(previous_ + rows * stride_),
        cell_(next_ + rows * stride_) {}

  void Run() {
    LoadState(r_.initial_h, previous_);
    if (r_.initial_c) LoadState(r_.initial_c, cell_);
    for (int64_t first = 0; first < r_.steps; first += chunk_steps_) {
      const int64_t steps = std::min(chunk_steps_, r_.steps - first);
      Project(first, steps);
      for (int64_t i = 0; i < steps; ++i) Step(first + i, &projected_[i * rows_ * columns_]);
    }
  }

 private:
  void LoadState(const float* from, float* to) const {
    for (int64_t row = 0; row < rows_; ++row, to += stride_) {
      std::fill(std::copy_n(from + (first_row_ + row) * r_.units, r_.units, to), to + stride_, 0);
    }
  }

  void Project(int64_t first_step, int64_t steps) {
    Rows inputs;
    for (int64_t step = first_step; step < first_step + steps; ++step) {
      for (int64_t row = first_row_; row < first_row_ + rows_; ++row) {
        addresses_[inputs.count++] =
            r_.x + Position(r_, row, InputTime(r_, row, step)) * r_.input.weights.depth;
      }
    }
    inputs.addresses = addresses_.data();
    input_.Run(inputs, [&](const Tile& tile) {
      input_.Finish(tile, &projected_[tile.first_row * columns_ + tile.first_column], columns_);
    });
  }

  void Step(int64_t step, const float* projected) {
    const Kernels& kernels = *ThisMachine().kernels;
    const auto gates = r_.cell == Cell::kLstm ? kernels.lstm_gates : kernels.gru_gates;
    Rows states;
    states.data = previous_;
    states.count = rows_;
    states.stride = stride_;
    const auto advance = [&](const Tile& tile) {
      const int64_t first_unit = tile.first_column / GateCount(r_.cell);
      const int64_t units = tile.columns / GateCount(r_.cell);
      const int64_t corner = tile.first_row * stride_ + first_unit;
      gates({projected + tile.first_row * columns_ + tile.first_column, columns_,
             hidden_.Finish(tile), tile.stride, tile.rows, units, previous_ + corner,
             next_ + corner, cell_ + corner, stride_});
      for (int64_t i = 0; i < tile.rows; ++i) {
        Emit(step, tile.first_row + i, first_unit, std::min(units, r_.units - first_unit));
      }
    };
    // Walking back and forth starts each step on the weights that are still in cache.
    hidden_.Run(states, advance, step % 2 ? Order::kBackwards : Order::kForwards);
    std::swap(previous_, next_);
  }

  void Emit(int64_t step, int64_t block_row, int64_t first_unit, int64_t units) const {
    const int64_t row = first_row_ + block_row, from = block_row * stride_ + first_unit;
    const int64_t time = r_.keep_order ? InputTime(r_, row, step) : step;
    std::copy_n(next_ + from, units, r_.y + Position(r_, row, time) * r_.units + first_unit);
    if (step != CarryStep(r_, row)) return;
    std::copy_n(next_ + from, units, r_.final_h + row * r_.units + first_unit);
    if (r_.final_c) std::copy_n(cell_ + from, units, r_.final_c + row * r_.units + first_unit);
  }

  const Recurrence& r_;
  const int64_t first_row_, rows_, columns_, stride_, chunk_steps_;
  TiledProduct input_, hidden_;
  const Scratch<float> projected_;
  const Scratch<const float*> addresses_;
  const Scratch<float> state_;
  float* previous_;
  float* next_;
  float* const cell_;
};

}  // namespace

void Recur(const Recurrence& recurrence, Backend backend, Pool& pool) {
  Recurrence r = recurrence;
  if (r.batch == 0) return;
  if (r.steps == 0) {
    std::copy_n(r.initial_h, r.batch * r.units, r.final_h);
    if (r.final_c) std::copy_n(r.initial_c, r.batch * r.units, r.final_c);
    return;
  }
  const SequenceThreads threads = ChooseSequenceThreads(
      backend, ShapeOf(r.batch, r.hidden.weights), r.input.weights.depth, r.steps, pool.Threads());
  Team team(pool, threads.count);
  PreferHugePages(r.y, r.batch * r.steps * r.units * sizeof(float));
  const GateOrderedBias input_bias(r, r.input), hidden_bias(r, r.hidden);

  const bool by_row = threads.share == Share::kRows;
  const int64_t blocks =
      std::min(r.batch, RoundUp(CeilDiv(r.batch, kMostBlockRows), by_row ? threads.count : 1));
  const auto run_block = [&](int64_t block, int) {
    const int64_t first = r.batch * block / blocks, end = r.batch * (block + 1) / blocks;
    Team alone;
    Block(r, first, end - first, backend, by_row ? alone : team,
          threads.share == Share::kEveryProduct ? team : alone)
        .Run();
  };
  Team alone;
  (by_row ? team : alone).Run(blocks, run_block);
}

}  // namespace jaxint8
