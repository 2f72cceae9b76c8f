// Where one head of an attention lies in its operands.
#pragma once

#include "operators/attention.h"

namespace jaxint8 {

// Where a task starts along each axis.
using Position = PerAxis;

template <typename T>
Strided<T> MatrixAt(const Tensor<T>& tensor, const Position& at, Axis rows, Axis columns) {
  T* data = tensor.data;
  for (int axis = 0; axis < kMostAxes; ++axis) data += at[axis] * tensor.strides[axis];
  return {data, tensor.strides[rows], tensor.strides[columns]};
}

inline bool IsScattered(const Attention& a, const Tensor<const float>& tensor, Axis columns) {
  return a.sizes[columns] > 1 && tensor.strides[columns] != 1;
}

int64_t HeadCount(const Attention& attention);
Position HeadPosition(const Attention& attention, int64_t head);

// For the queries and keys from `at` on, where they lie, without a mask. It points into `biases`.
AttentionJob JobAt(const Attention& attention, const Position& at, std::vector<ScoreBias>& biases);

}  // namespace jaxint8
