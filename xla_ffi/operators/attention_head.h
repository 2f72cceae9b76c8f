// Where one head of an attention lies in its operands.
#pragma once

#include "operators/attention_matrix.h"

namespace jaxint8 {

inline bool IsScattered(const Attention& a, const FloatTensor& tensor, Axis columns) {
  return a.sizes[columns] > 1 && tensor.strides[columns] != 1;
}

int64_t HeadCount(const Attention& attention);
Position HeadPosition(const Attention& attention, int64_t head);

void FindNumbers(const Attention& attention, const Position& at, int64_t queries,
                 QueryNumbers* numbers);

// Returns the job for the queries and keys from `at` on, with the keys and values in place. The
// caller adds the queries, their numbers, a mask and a result. The job points into `biases`.
AttentionJob JobAt(const Attention& attention, const Position& at, std::vector<ScoreBias>& biases);

}  // namespace jaxint8
