// Turns the masks of a block of queries into one word for each key, with a bit for each query.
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

inline uint64_t EveryQuery(int64_t queries) { return ~uint64_t{0} >> (64 - queries); }

void FindAllowed(const Attention& attention, const Position& at, int64_t queries,
                 uint64_t* allowed);

}  // namespace jaxint8
