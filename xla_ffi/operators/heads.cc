#include "operators/heads.h"

#include <cmath>
#include <limits>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// Fixed, so that a row is summed in the same order whatever the batch and the thread count.
constexpr int64_t kStripColumns = 256;
// Rows go through in passes, whose partial results fit this.
constexpr int64_t kPassBytes = 4 << 20;
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

int64_t RowsInPass(int64_t rows, int64_t bytes_for_row) {
  return std::min(rows, std::max<int64_t>(kPassBytes / bytes_for_row, 1));
}

int ThreadsFor(const Rows& rows, const Weights& weights, Pool& pool) {
  return ChooseThreads({rows.count, weights.depth, weights.columns}, pool.Threads());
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

// `heap` holds the best k so far, with the worst of them on top.
void Offer(Candidate candidate, Candidate* heap, int64_t k) {
  if (!Beats(candidate, heap[0])) return;
  std::pop_heap(heap, heap + k, Beats);
  heap[k - 1] = candidate;
  std::push_heap(heap, heap + k, Beats);
}

}  // namespace

void DenseLogProb(const Rows& rows, const Product& product, const int32_t* targets, float* out,
                  Backend backend, Pool& pool) {
  const Kernels& kernels = *ThisMachine().kernels;
  const int64_t strips = CeilDiv(product.weights.columns, kStripColumns);
  const int64_t pass_rows = RowsInPass(rows.count, strips * 2 * sizeof(float));
  Team team(pool, ThreadsFor(rows, product.weights, pool));
  TiledProduct tiles(product, backend, pass_rows, team, kStripColumns, true);
  const Scratch<float> maxima(pass_rows * strips), sums(pass_rows * strips);

  for (int64_t first = 0; first < rows.count; first += pass_rows) {
    const Rows pass = rows.Slice(first, std::min(pass_rows, rows.count - first));
    std::fill_n(out + first, pass.count, kNaN);
    tiles.Run(pass, [&](const Tile& tile) {
      const float* logits = tiles.Finish(tile);
      for (int64_t i = 0; i < tile.rows; ++i, logits += tile.stride) {
        const int64_t row = tile.first_row + i;
        const int64_t at = row * strips + tile.first_column / kStripColumns;
        const float most = maxima[at] = kernels.maximum(logits, tile.columns);
        sums[at] = most == -kInfinity ? 0 : kernels.sum_exp(logits, tile.columns, most);
        const int64_t target = targets[first + row] - tile.first_column;
        if (target >= 0 && target < tile.columns) out[first + row] = logits[target];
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

void DenseTopK(const Rows& rows, const Product& product, int64_t k, float* values, int32_t* indices,
               Backend backend, Pool& pool) {
  const Kernels& kernels = *ThisMachine().kernels;
  Team team(pool, ThreadsFor(rows, product.weights, pool));
  const int64_t per_row = team.size() * k;  // A heap for each member.
  const int64_t pass_rows = RowsInPass(rows.count, per_row * sizeof(Candidate));
  TiledProduct tiles(product, backend, pass_rows, team, kStripColumns, true);
  const Scratch<Candidate> heaps(pass_rows * per_row);

  for (int64_t first = 0; first < rows.count; first += pass_rows) {
    const Rows pass = rows.Slice(first, std::min(pass_rows, rows.count - first));
    std::fill_n(heaps.data(), pass.count * per_row, kNobody);
    tiles.Run(pass, [&](const Tile& tile) {
      const float* logits = tiles.Finish(tile);
      for (int64_t i = 0; i < tile.rows; ++i, logits += tile.stride) {
        Candidate* const heap = &heaps[(tile.first_row + i) * per_row + tile.member * k];
        if (kernels.maximum(logits, tile.columns) < heap[0].value) continue;
        for (int64_t n = 0; n < tile.columns; ++n) {
          Offer({logits[n], static_cast<int32_t>(tile.first_column + n)}, heap, k);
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
