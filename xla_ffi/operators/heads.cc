#include "operators/heads.h"

#include <cmath>
#include <limits>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// The width of a tile. It is fixed, so that a row is summed in the same order whatever the batch
// and the thread count.
constexpr int64_t kStripColumns = 256;
// Rows go through in passes, whose partial results fit this.
constexpr int64_t kPassBytes = 4 << 20;
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

int64_t RowsInPass(int64_t rows, int64_t bytes_for_row) {
  return std::min(rows, std::max<int64_t>(kPassBytes / bytes_for_row, 1));
}

int ThreadsFor(const Rows& rows, const Weights& weights, Backend backend, Pool& pool) {
  return ChooseThreads(backend, ShapeOf(rows.count, weights), pool.Threads());
}

// A tile's logits that are kept. `first_column` counts from Logits::first_column.
struct Kept {
  const float* values;
  int64_t first_column, columns;
};

// Dequantizes the tile and runs the steps on it. `pass` is the first row of the tile's pass.
Kept Finish(const Logits& logits, const TiledProduct& tiles, const Tile& tile, int64_t pass) {
  const int64_t offset = tile.first_column - logits.first_column;
  const int64_t first = std::max<int64_t>(offset, 0);
  const int64_t columns = std::min(offset + tile.columns, logits.columns) - first;
  if (columns <= 0) return {};
  float* const values = tiles.Finish(tile) + (first - offset);
  for (const LogitStep& step : logits.steps) {
    RowJob job{{}, tile.rows, columns, values, tile.stride};
    for (int i = 0; i < 3; ++i) {
      RowOperand& own = job.operands[i] = step.operands[i];
      if (own.data) {
        own.data += (pass + tile.first_row) * own.stride + (own.repeats ? 0 : first);
      } else {
        own = {values, tile.stride, false};
      }
    }
    step.run(job);
  }
  return {values, first, columns};
}

struct Candidate {
  float value;
  int32_t index;
};

// As in JAX, a NaN beats any number, and of two equals the first wins.
bool Beats(Candidate a, Candidate b) {
  if (a.value < b.value) return false;
  if (a.value > b.value) return true;
  return std::isnan(a.value) == std::isnan(b.value) ? a.index < b.index : std::isnan(a.value);
}

constexpr Candidate kNobody{-kInfinity, std::numeric_limits<int32_t>::max()};

// Adds a candidate to `heap`, which holds the best k so far, with the worst of them on top.
void Offer(Candidate candidate, Candidate* heap, int64_t k) {
  if (!Beats(candidate, heap[0])) return;
  std::pop_heap(heap, heap + k, Beats);
  heap[k - 1] = candidate;
  std::push_heap(heap, heap + k, Beats);
}

}  // namespace

void DenseLogProb(const Rows& rows, const Logits& logits, const int32_t* targets, float* out,
                  Backend backend, Pool& pool) {
  const Kernels& kernels = *ThisMachine().kernels;
  const Product& product = logits.product;
  const int64_t strips = CeilDiv(product.weights.columns, kStripColumns);
  const int64_t pass_rows = RowsInPass(rows.count, strips * 2 * sizeof(float));
  Team team(pool, ThreadsFor(rows, product.weights, backend, pool));
  TiledProduct tiles(product, backend, pass_rows, team, kStripColumns, true);
  const Scratch<float> maxima(pass_rows * strips), sums(pass_rows * strips);

  for (int64_t first = 0; first < rows.count; first += pass_rows) {
    const Rows pass = rows.Slice(first, std::min(pass_rows, rows.count - first));
    std::fill_n(out + first, pass.count, kNaN);
    tiles.Run(pass, [&](const Tile& tile) {
      const Kept kept = Finish(logits, tiles, tile, first);
      for (int64_t i = 0; i < tile.rows; ++i) {
        const float* const own = kept.columns ? kept.values + i * tile.stride : nullptr;
        const int64_t row = tile.first_row + i;
        const int64_t at = row * strips + tile.first_column / kStripColumns;
        const float most = maxima[at] = kernels.maximum(own, kept.columns);
        sums[at] = most == -kInfinity ? 0 : kernels.sum_exp(own, kept.columns, most);
        const int64_t target = targets[first + row] - kept.first_column;
        if (target >= 0 && target < kept.columns) out[first + row] = own[target];
      }
    });
    team.Run(pass.count, [&](int64_t row, int) {
      const float most = kernels.maximum(&maxima[row * strips], strips);
      double total = 0;
      for (int64_t at = row * strips; at < (row + 1) * strips; ++at) {
        total += sums[at] * std::exp(maxima[at] - most);
      }
      out[first + row] = (out[first + row] - most) - static_cast<float>(std::log(total));
    });
  }
}

void DenseTopK(const Rows& rows, const Logits& logits, int64_t k, float* values, int32_t* indices,
               Backend backend, Pool& pool) {
  const Kernels& kernels = *ThisMachine().kernels;
  const Product& product = logits.product;
  Team team(pool, ThreadsFor(rows, product.weights, backend, pool));
  const int64_t per_row = team.size() * k;  // A heap for each member.
  const int64_t pass_rows = RowsInPass(rows.count, per_row * sizeof(Candidate));
  TiledProduct tiles(product, backend, pass_rows, team, kStripColumns, true);
  const Scratch<Candidate> heaps(pass_rows * per_row);

  for (int64_t first = 0; first < rows.count; first += pass_rows) {
    const Rows pass = rows.Slice(first, std::min(pass_rows, rows.count - first));
    std::fill_n(heaps.data(), pass.count * per_row, kNobody);
    tiles.Run(pass, [&](const Tile& tile) {
      const Kept kept = Finish(logits, tiles, tile, first);
      for (int64_t i = 0; kept.columns && i < tile.rows; ++i) {
        const float* const own = kept.values + i * tile.stride;
        Candidate* const heap = &heaps[(tile.first_row + i) * per_row + tile.member * k];
        if (kernels.maximum(own, kept.columns) < heap[0].value) continue;
        for (int64_t n = 0; n < kept.columns; ++n) {
          Offer({own[n], static_cast<int32_t>(kept.first_column + n)}, heap, k);
        }
      }
    });
    team.Run(pass.count, [&](int64_t row, int) {
      Candidate* const best = &heaps[row * per_row];
      std::partial_sort(best, best + k, best + per_row, Beats);
      for (int64_t i = 0; i < k; ++i) {
        values[(first + row) * k + i] = best[i].value;
        indices[(first + row) * k + i] = best[i].index;
      }
    });
  }
}

}  // namespace jaxint8
