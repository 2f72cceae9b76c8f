#include "operators/error_feedback.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr int64_t kWidth = kFloatPanel, kGroup = 4;
constexpr int64_t kRun = 24;  // How many inputs receive the others' errors in one matrix product.
using Row = float[kWidth];

float Nearest(float x) {
  constexpr float kRounder = 12582912;  // Adding it leaves no bits for a fraction.
  return (x + kRounder) - kRounder;
}

// Clamps x, and never returns NaN.
float Clamp(float x, float lowest, float highest) {
  const float above = x > lowest ? x : lowest;
  return above < highest ? above : highest;
}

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

// sum = start + shares[0] * rows[0] + ... + shares[count - 1] * rows[count - 1]
void AddProduct(const float* shares, const Row* rows, int64_t count, const Row start, Row sum) {
  Row product;
  Multiply({shares, rows[0], 1, count, kWidth, product});
  for (int64_t n = 0; n < kWidth; ++n) sum[n] = start[n] + product[n];
}

// Computes what `count` inputs from `first` on receive from the errors of those before them.
void FromEarlier(const float* feedback, int64_t depth, int64_t first, int64_t count,
                 const Row* errors, Row* received) {
  const Scratch<float> shares(count * depth);
  for (int64_t i = 0; i < count; ++i) {
    std::copy_n(feedback + (first + i) * depth, first, &shares[i * first]);
  }
  Multiply({shares.data(), errors[0], count, first, kWidth, received[0]});
}

// Rounds kWidth columns. Columns are independent, so these go through all the sweeps while they are
// in cache.
class Panel {
 public:
  Panel(const FeedbackJob& job, int64_t first)
      : job_(job), first_(first), rows_(RoundUp(job.depth, kGroup)), memory_(3 * rows_) {
    std::fill_n(&memory_[0][0], 3 * rows_ * kWidth, 0);
    for (int64_t k = 0; k < job.depth; ++k) {
      std::copy_n(job.exact + k * job.columns + first, Width(), exact_[k]);
    }
  }

  // Rounds every input once. In the first sweep, later inputs have no errors yet.
  void Sweep(const float* feedback, bool is_first) const {
    Row targets[kRun], changes[kRun];
    for (int64_t first = 0; first < job_.depth; first += kRun) {
      const int64_t count = std::min(kRun, job_.depth - first);
      const float* const shares = feedback + first * job_.depth;
      if (is_first) {
        FromEarlier(feedback, job_.depth, first, count, errors_, targets);
      } else {
        Multiply({shares, errors_[0], count, job_.depth, kWidth, targets[0]});
      }
      for (int64_t i = 0, k = first; i < count; ++i, ++k) {
        AddProduct(shares + i * job_.depth + first, changes, i, targets[i], targets[i]);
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
    const float *a = values_[k ^ 1], *b = values_[k ^ 2], *c = values_[k ^ 3];
    float* __restrict values = values_[k], * __restrict errors = errors_[k];
    for (int64_t n = 0; n < kWidth; ++n) {
      // The rest of the group leaves this much headroom on each side.
      const float sum = a[n] + b[n] + c[n], size = std::abs(a[n]) + std::abs(b[n]) + std::abs(c[n]);
      const float lowest = (size - sum) / 2 - 127, highest = 127 - (size + sum) / 2;
      values[n] = Clamp(Nearest(exact_[k][n] + fed_back[n]), lowest, highest);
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

// The 16 levels of one group in each column: whole multiples of its step.
struct Levels {
  Row steps, zero_points, inverses, lowest, highest;

  void Set(int64_t n, float step, float zero_point) {
    steps[n] = step, zero_points[n] = zero_point, inverses[n] = 1 / step;
    // The values must fit int8.
    lowest[n] = -Clamp(Nearest(128.5f * inverses[n] - 0.5f), 0, zero_point);
    highest[n] = Clamp(Nearest(127.5f * inverses[n] - 0.5f), 0, 15 - zero_point);
  }

  // The nearest level of each weight, in steps. Alone in a loop, compilers vectorize it.
  void Multiples(const Row weights, float* __restrict multiples) const {
    for (int64_t n = 0; n < kWidth; ++n) {
      multiples[n] = Clamp(Nearest(weights[n] * inverses[n]), lowest[n], highest[n]);
    }
  }
};

// Tries the steps and zero points near those that just cover the weights' range.
Levels BestLevels(const Row* weights, const float* importance, int64_t count) {
  Row lows = {}, highs = {}, least = {};
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t n = 0; n < kWidth; ++n) {
      const float weight = weights[i][n], low = lows[n], high = highs[n];
      lows[n] = std::min(low, weight), highs[n] = std::max(high, weight);
    }
  }
  constexpr float kStepChanges[] = {0, 1, -1, -2}, kMiddles[] = {7, 8};
  Levels best, tried;
  bool is_first = true;
  for (const float change : kStepChanges) {
    for (const float middle : kMiddles) {
      for (int64_t n = 0; n < kWidth; ++n) {
        const float step = Clamp(Nearest((highs[n] - lows[n]) / 15) + change, 1, 16);
        tried.Set(n, step, Clamp(Nearest(middle - (highs[n] + lows[n]) / (2 * step)), 0, 15));
      }
      Row losses = {}, multiples;
      for (int64_t i = 0; i < count; ++i) {
        tried.Multiples(weights[i], multiples);
        for (int64_t n = 0; n < kWidth; ++n) {
          const float error = weights[i][n] - multiples[n] * tried.steps[n];
          losses[n] += importance[i] * error * error;
        }
      }
      if (std::exchange(is_first, false)) best = tried, std::copy_n(losses, kWidth, least);
      for (int64_t n = 0; n < kWidth; ++n) {
        const bool wins = losses[n] < least[n];
        least[n] = wins ? losses[n] : least[n];
        best.steps[n] = wins ? tried.steps[n] : best.steps[n];
        best.zero_points[n] = wins ? tried.zero_points[n] : best.zero_points[n];
      }
    }
  }
  for (int64_t n = 0; n < kWidth; ++n) best.Set(n, best.steps[n], best.zero_points[n]);
  return best;
}

// A group's levels are chosen once the errors of all earlier groups have reached its weights.
void RoundInt4Panel(const Int4Job& job, int64_t column) {
  const int64_t width = std::min(kWidth, job.columns - column);
  const Scratch<Row> all_errors(job.feedback ? job.depth : kInt4RoundingGroup);
  Row exact[kInt4RoundingGroup] = {}, starts[kInt4RoundingGroup], targets[kInt4RoundingGroup];
  for (int64_t first = 0; first < job.depth; first += kInt4RoundingGroup) {
    const int64_t count = std::min(kInt4RoundingGroup, job.depth - first);
    Row* const errors = all_errors.data() + (job.feedback ? first : 0);
    const auto aim = [&](int64_t i) {
      if (!job.feedback) return void(std::copy_n(exact[i], kWidth, targets[i]));
      AddProduct(job.feedback + (first + i) * job.depth + first, errors, i, starts[i], targets[i]);
    };
    if (job.feedback) FromEarlier(job.feedback, job.depth, first, count, all_errors.data(), starts);
    for (int64_t i = 0; i < count; ++i) {
      std::copy_n(job.exact + (first + i) * job.columns + column, width, exact[i]);
      for (int64_t n = 0; job.feedback && n < kWidth; ++n) starts[i][n] += exact[i][n];
      aim(i);
      for (int64_t n = 0; n < kWidth; ++n) errors[i][n] = exact[i][n] - targets[i][n];
    }

    const Levels levels = BestLevels(targets, job.importance + first, count);
    uint8_t* const groups = job.groups + first / kInt4RoundingGroup * job.columns + column;
    for (int64_t n = 0; n < width; ++n) {
      groups[n] = uint8_t(16 * levels.zero_points[n] + levels.steps[n] - 1);
    }
    for (int64_t i = 0; i < count; ++i) {
      aim(i);
      Row multiples;
      levels.Multiples(targets[i], multiples);
      uint8_t codes[kWidth];
      for (int64_t n = 0; n < kWidth; ++n) {
        errors[i][n] = exact[i][n] - multiples[n] * levels.steps[n];
        codes[n] = uint8_t(multiples[n] + levels.zero_points[n]);
      }
      std::copy_n(codes, width, job.codes + (first + i) * job.columns + column);
    }
  }
}

}  // namespace

void RoundToInt4(const Int4Job& job, Pool& pool) {
  if (job.depth == 0) return;
  Team(pool, pool.Threads()).Run(CeilDiv(job.columns, kWidth), [&](int64_t index, int) {
    RoundInt4Panel(job, index * kWidth);
  });
}

void RoundWithFeedback(const FeedbackJob& job, Pool& pool) {
  if (job.depth == 0) return;
  const int64_t panels = CeilDiv(job.columns, kWidth);
  Team(pool, pool.Threads()).Run(panels, [&](int64_t index, int) {
    const Panel panel(job, index * kWidth);
    for (size_t at = 0; at < job.sweeps.size(); ++at) panel.Sweep(job.sweeps[at], at == 0);
    panel.Write();
  });
}

}  // namespace jaxint8
