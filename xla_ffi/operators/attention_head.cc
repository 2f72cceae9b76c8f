#include "operators/attention_head.h"

#include <algorithm>
#include <cmath>

namespace jaxint8 {

int64_t HeadCount(const Attention& a) {
  int64_t heads = 1;
  for (int axis = kFirstBatchAxis; axis < kMostAxes; ++axis) heads *= a.sizes[axis];
  return heads;
}

Position HeadPosition(const Attention& a, int64_t head) {
  Position at{};
  for (int axis = kMostAxes - 1; axis >= kFirstBatchAxis; --axis) {
    if (a.sizes[axis] == 1) continue;
    at[axis] = head % a.sizes[axis];
    head /= a.sizes[axis];
  }
  return at;
}

void FindNumbers(const Attention& a, const Position& at, int64_t queries, QueryNumbers* numbers) {
  std::fill_n(numbers, queries, QueryNumbers{a.scoring.scale, a.scoring.cap, -INFINITY, 1});
  for (const auto& [values, member] : a.query_terms) {
    float own[kQueryBlock];
    Convert(MatrixAt(values, at, kKeyAxis, kQueryAxis), RowsOf(own, queries), 1, queries);
    for (int64_t i = 0; i < queries; ++i) {
      numbers[i].*member = member == &QueryNumbers::sink ? own[i] : numbers[i].*member * own[i];
    }
  }
}

AttentionJob JobAt(const Attention& a, const Position& at, std::vector<ScoreBias>& biases) {
  biases.clear();
  for (const BiasTerm& bias : a.biases) {
    biases.push_back(
        {MatrixAt(bias.values, at, kQueryAxis, kKeyAxis), bias.factor, bias.after_mask});
  }
  AttentionJob job{};
  job.keys = MatrixAt(a.keys, at, kKeyAxis, kDepthAxis);
  job.values = MatrixAt(a.values, at, kKeyAxis, kValueAxis);
  job.query_count = std::min(kQueryBlock, a.sizes[kQueryAxis] - at[kQueryAxis]);
  job.key_count = a.sizes[kKeyAxis] - at[kKeyAxis];
  job.depth = a.sizes[kDepthAxis];
  job.value_depth = a.sizes[kValueAxis];
  job.scoring = a.scoring;
  job.biases = biases.data();
  job.bias_count = biases.size();
  return job;
}

}  // namespace jaxint8
