#include "operators/recurrent.h"

#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "base/pages.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// More rows than this gain nothing, and the scratch memory grows with them.
constexpr int64_t kMostBlockRows = 96;
// Copying the weights takes about as long as multiplying them by this many rows.
constexpr int64_t kRowsWorthACopy = 4;

// Returns the time index that a row reads at a step, in the order of Flax's flip_sequences.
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

// A copy of a GRU's product that has only `count` of its gates. Packed gates are interleaved more
// finely than the engines' panels, so no tile can skip the others.
class SomeGates {
 public:
  SomeGates(const Product& whole, int64_t first, int64_t count)
      : product_(whole),
        columns_(RoundUp(whole.weights.columns / 3 * count, kFloatPanel)),
        width_(whole.weights.floats ? kFloatPanel : whole.weights.panel_width),
        lines_(whole.weights.floats ? whole.weights.depth : whole.weights.panel_bytes / width_ / 4),
        words_(columns_ * (lines_ + 3)) {
    const Weights& from = whole.weights;
    Weights& to = product_.weights;
    to.columns = from.columns / 3 * count;
    Word* const vectors = &words_[columns_ * lines_];
    const auto copy = [&](auto*& pointer, Word* own, int64_t width, int64_t lines) {
      if (!pointer) return;
      Gather(reinterpret_cast<const Word*>(pointer), own, width, lines, first, count);
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(own);
    };
    copy(to.floats, words_.data(), width_, lines_);
    copy(to.panels, words_.data(), width_, lines_);
    copy(to.scales, vectors, columns_, 1);
    copy(to.sums, vectors + columns_, columns_, 1);
    copy(product_.bias, vectors + 2 * columns_, columns_, 1);
  }

  const Product& product() const { return product_; }

 private:
  // One float, one sum or four INT8 weights.
  struct Word {
    char bytes[4];
  };

  // Copies `count` gates from gate `first` on. Both arrays are [panel][lines][width], and the
  // copy's padding is zero.
  void Gather(const Word* from, Word* to, int64_t width, int64_t lines, int64_t first,
              int64_t count) const {
    constexpr int64_t kPiece = 8;  // The narrowest panel.
    const auto at = [&](int64_t n) { return n / width * width * lines + n % width; };
    for (int64_t n = 0, group = count * kGateUnits; n < columns_; n += kPiece) {
      Word* const own = to + at(n);
      if (n >= product_.weights.columns) {
        for (int64_t i = 0; i < lines; ++i) std::memset(own + i * width, 0, kPiece * sizeof(Word));
        continue;
      }
      const Word* const source = from + at((n / group * 3 + first) * kGateUnits + n % group);
      for (int64_t i = 0; i < lines; ++i) {
        std::memcpy(own + i * width, source + i * width, kPiece * sizeof(Word));
      }
    }
  }

  Product product_;
  const int64_t columns_, width_, lines_;
  const Scratch<Word> words_;
};

// The products that each step takes of h, and of the reset h in a GRU that resets first.
struct HiddenProducts {
  Product of_state, of_reset_state;
};

// Some rows of the batch, taken through all their steps.
class Block {
 public:
  Block(const Recurrence& r, const HiddenProducts& hidden, int64_t first_row, int64_t rows,
        Backend backend, Team& projecting, Team& stepping)
      : r_(r),
        first_row_(first_row),
        rows_(rows),
        columns_(r.hidden.weights.columns),
        stride_(RoundUp(r.units, kGateUnits)),
        chunk_steps_(
            std::min(r.steps, ChooseProjectedRows({rows, r.input.weights.depth, columns_}) / rows)),
        input_(r.input, backend, chunk_steps_ * rows, projecting),
        hidden_(hidden.of_state, stride_, backend, rows, stepping),
        projected_(chunk_steps_ * rows * columns_),
        addresses_(chunk_steps_ * rows),
        state_(4 * rows * stride_),
        previous_(state_.data()),
        next_(previous_ + rows * stride_),
        cell_(next_ + rows * stride_),
        reset_(cell_ + rows * stride_) {
    if (r.resets_first) candidate_.emplace(hidden.of_reset_state, stride_, backend, rows, stepping);
  }

  void Run() {
    LoadState(r_.initial_h, previous_);
    if (r_.initial_c) LoadState(r_.initial_c, cell_);
    for (int64_t first = 0; first < r_.steps; first += chunk_steps_) {
      const int64_t steps = std::min(chunk_steps_, r_.steps - first);
      if (HasWork(first, steps)) Project(first, steps);
      for (int64_t i = 0; i < steps; ++i) Step(first + i, &projected_[i * rows_ * columns_]);
    }
  }

 private:
  // A product whose tiles hold all its gates for each of their units.
  struct GatedProduct : TiledProduct {
    GatedProduct(const Product& product, int64_t units, Backend backend, int64_t rows, Team& team)
        : TiledProduct(product, backend, rows, team,
                       std::lcm(product.weights.columns / units * kGateUnits, 64)),
          gates(product.weights.columns / units) {}
    const int64_t gates;
  };

  bool Runs(int64_t step, int64_t block_row) const {
    const int64_t row = first_row_ + block_row;
    return !r_.mask || r_.mask[row * r_.steps + InputTime(r_, row, step)];
  }

  bool HasWork(int64_t first_step, int64_t steps) const {
    for (int64_t i = 0; i < steps * rows_; ++i) {
      if (Runs(first_step + i / rows_, i % rows_)) return true;
    }
    return false;
  }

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
    if (!HasWork(step, 1)) {
      for (int64_t row = 0; row < rows_; ++row) Keep(step, row, 0, stride_);
    } else if (candidate_) {
      Pass(step, projected, hidden_, GruPass::kReset);
      Pass(step, projected, *candidate_, GruPass::kUpdate);
    } else {
      Pass(step, projected, hidden_, GruPass::kWhole);
    }
    std::swap(previous_, next_);
  }

  void Pass(int64_t step, const float* projected, GatedProduct& product, GruPass pass) {
    const Kernels& kernels = *ThisMachine().kernels;
    const auto gates = r_.cell == Cell::kLstm ? kernels.lstm_gates : kernels.gru_gates;
    const bool is_last = pass != GruPass::kReset;
    const int64_t unread = pass == GruPass::kUpdate ? (product.gates - 1) * kGateUnits : 0;
    Rows states;
    states.data = pass == GruPass::kUpdate ? reset_ : previous_;
    states.count = rows_;
    states.stride = stride_;
    const auto advance = [&](const Tile& tile) {
      const int64_t first_unit = tile.first_column / product.gates;
      const int64_t units = tile.columns / product.gates;
      const float* const sums = product.Finish(tile) + unread;
      for (int64_t i = 0, count; i < tile.rows; i += count) {
        const int64_t row = tile.first_row + i, corner = row * stride_ + first_unit;
        count = 1;
        if (is_last && !Runs(step, row)) {
          Keep(step, row, first_unit, units);
          continue;
        }
        while (i + count < tile.rows && (!is_last || Runs(step, row + count))) ++count;
        gates({projected + row * columns_ + first_unit * GateCount(r_.cell), columns_,
               sums + i * tile.stride, tile.stride, count, units, previous_ + corner,
               (is_last ? next_ : reset_) + corner, cell_ + corner, stride_, pass, product.gates,
               r_.update_writes ? -1.0f : 1.0f});
        for (int64_t at = row; is_last && at < row + count; ++at) Emit(step, at, first_unit, units);
      }
    };
    // Walking back and forth starts each step on the weights that are still in cache.
    product.Run(states, advance, step % 2 ? Order::kBackwards : Order::kForwards);
  }

  void Keep(int64_t step, int64_t block_row, int64_t first_unit, int64_t units) const {
    const int64_t corner = block_row * stride_ + first_unit;
    std::copy_n(previous_ + corner, units, next_ + corner);
    Emit(step, block_row, first_unit, units);
  }

  void Emit(int64_t step, int64_t block_row, int64_t first_unit, int64_t padded_units) const {
    const int64_t units = std::min(padded_units, r_.units - first_unit);
    const int64_t row = first_row_ + block_row, from = block_row * stride_ + first_unit;
    const int64_t time = r_.keep_order ? InputTime(r_, row, step) : step;
    std::copy_n(next_ + from, units, r_.y + Position(r_, row, time) * r_.units + first_unit);
    if (step != CarryStep(r_, row)) return;
    std::copy_n(next_ + from, units, r_.final_h + row * r_.units + first_unit);
    if (r_.final_c) std::copy_n(cell_ + from, units, r_.final_c + row * r_.units + first_unit);
  }

  const Recurrence& r_;
  const int64_t first_row_, rows_, columns_, stride_, chunk_steps_;
  TiledProduct input_;
  GatedProduct hidden_;
  std::optional<GatedProduct> candidate_;
  const Scratch<float> projected_;
  const Scratch<const float*> addresses_;
  const Scratch<float> state_;
  float* previous_;
  float* next_;
  float* const cell_;
  float* const reset_;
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
  HiddenProducts hidden{r.hidden, r.hidden};
  std::optional<SomeGates> gates, candidate;
  if (r.resets_first && r.batch * r.steps > kRowsWorthACopy) {
    hidden = {gates.emplace(r.hidden, 0, 2).product(), candidate.emplace(r.hidden, 2, 1).product()};
  }

  const bool by_row = threads.share == Share::kRows;
  const int64_t blocks =
      std::min(r.batch, RoundUp(CeilDiv(r.batch, kMostBlockRows), by_row ? threads.count : 1));
  const auto run_block = [&](int64_t block, int) {
    const int64_t first = r.batch * block / blocks, end = r.batch * (block + 1) / blocks;
    Team alone;
    Block(r, hidden, first, end - first, backend, by_row ? alone : team,
          threads.share == Share::kEveryProduct ? team : alone)
        .Run();
  };
  Team alone;
  (by_row ? team : alone).Run(blocks, run_block);
}

}  // namespace jaxint8
