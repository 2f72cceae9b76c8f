#include "operators/error_feedback.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr int64_t kWidth = kFloatPanel, kGroup = 4;
constexpr int64_t kRun = 24;  // Inputs that receive the others' errors in one matrix product.
using Row = float[kWidth];

void Multiply(const FloatTile& tile) {
  if (const Kernels* const kernels = ThisMachine().kernels) return kernels->multiply_float(tile);
  std::fill_n(tile.sums, tile.rows * kWidth, 0);
  for (int64_t i = 0; i < tile.rows * tile.depth; ++i) {
    for (int64_t n = 0; n < kWidth; ++n) {
      tile.sums[i / tile.depth * kWidth + n] +=
          tile.inputs[i] * tile.weights[i % tile.depth * kWidth + n];
    }
  }
}

// Columns are independent, so a few go through all the sweeps while they are in cache.
class Panel {
 public:
  Panel(const FeedbackJob& job, int64_t first)
      : job_(job), first_(first), rows_(RoundUp(job.depth, kGroup)), memory_(3 * rows_) {
    std::fill_n(&memory_[0][0], 3 * rows_ * kWidth, 0);
    for (int64_t k = 0; k < job.depth; ++k) {
      std::copy_n(job.exact + k * job.columns + first, Width(), exact_[k]);
    }
  }

  void Sweep(const float* feedback) const {
    Row targets[kRun], changes[kRun];
    for (int64_t first = 0; first < job_.depth; first += kRun) {
      const int64_t count = std::min(kRun, job_.depth - first);
      Multiply({feedback + first * job_.depth, errors_[0], count, job_.depth, kWidth, targets[0]});
      for (int64_t i = 0, k = first; i < count; ++i, ++k) {
        for (int64_t j = 0; j < i; ++j) {
          const float share = feedback[k * job_.depth + first + j];
          for (int64_t n = 0; n < kWidth; ++n) targets[i][n] += share * changes[j][n];
        }
        Round(k, targets[i], changes[i]);
      }
    }
  }

  void Write() const {
    for (int64_t k = 0; k < job_.depth; ++k) {
      std::copy_n(values_[k], Width(), job_.out + k * job_.columns + first_);
    }
  }

 private:
  int64_t Width() const { return std::min(kWidth, job_.columns - first_); }

  void Round(int64_t k, const float* __restrict fed_back, float* __restrict change) const {
    constexpr float kRounder = 12582912;  // Adding it leaves no bits for a fraction.
    const float *a = values_[k ^ 1], *b = values_[k ^ 2], *c = values_[k ^ 3];
    float* __restrict values = values_[k], * __restrict errors = errors_[k];
    for (int64_t n = 0; n < kWidth; ++n) {
      // The rest of the group leaves this much headroom on each side.
      const float sum = a[n] + b[n] + c[n], size = std::abs(a[n]) + std::abs(b[n]) + std::abs(c[n]);
      const float lowest = (size - sum) / 2 - 127, highest = 127 - (size + sum) / 2;
      const float nearest = (exact_[k][n] + fed_back[n] + kRounder) - kRounder;
      const float above = nearest > lowest ? nearest : lowest;  // Never NaN.
      values[n] = above < highest ? above : highest;
      change[n] = exact_[k][n] - values[n] - errors[n];
      errors[n] += change[n];
    }
  }

  const FeedbackJob& job_;
  const int64_t first_, rows_;
  const Scratch<Row> memory_;
  Row *const exact_ = memory_.data(), *const values_ = exact_ + rows_,
             *const errors_ = values_ + rows_;
};

}  // namespace

void RoundWithFeedback(const FeedbackJob& job, Pool& pool) {
  if (job.depth == 0) return;
  const int64_t panels = CeilDiv(job.columns, kWidth);
  Team(pool, pool.Threads()).Run(panels, [&](int64_t index, int) {
    const Panel panel(job, index * kWidth);
    for (const float* feedback : job.sweeps) panel.Sweep(feedback);
    panel.Write();
  });
}

}  // namespace jaxint8
