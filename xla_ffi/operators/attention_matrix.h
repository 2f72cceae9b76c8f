// Matrices and lines of numbers inside the tensors of an attention, whatever their type.
#pragma once

#include "operators/attention.h"

namespace jaxint8 {

// Where a task starts along each axis.
using Position = PerAxis;

inline int64_t Offset(const PerAxis& strides, const Position& at) {
  int64_t offset = 0;
  for (int axis = 0; axis < kMostAxes; ++axis) offset += at[axis] * strides[axis];
  return offset;
}

inline int64_t BytesOf(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

inline void* Advanced(void* data, FloatType type, int64_t elements) {
  return static_cast<char*>(data) + elements * BytesOf(type);
}

template <typename T>
Strided<T> MatrixAt(const Tensor<T>& tensor, const Position& at, Axis rows, Axis columns) {
  return {tensor.data + Offset(tensor.strides, at), tensor.strides[rows], tensor.strides[columns]};
}

inline FloatMatrix MatrixAt(const FloatTensor& tensor, const Position& at, Axis rows,
                            Axis columns) {
  return {Advanced(tensor.data, tensor.type, Offset(tensor.strides, at)), tensor.strides[rows],
          tensor.strides[columns], tensor.type};
}

inline FloatMatrix Moved(FloatMatrix matrix, int64_t rows, int64_t columns) {
  matrix.data =
      Advanced(matrix.data, matrix.type, rows * matrix.row_stride + columns * matrix.column_stride);
  return matrix;
}

inline FloatMatrix RowsOf(float* data, int64_t stride) {
  return {data, stride, 1, FloatType::kFloat32};
}

// Views a matrix whose type is float32.
inline Strided<float> Float32(const FloatMatrix& matrix) {
  return {static_cast<float*>(matrix.data), matrix.row_stride, matrix.column_stride};
}

// Describes a matrix's rows for prefetching. Scattered rows are not worth it, and are left out.
inline Upcoming UpcomingRows(const FloatMatrix& matrix, int64_t rows, int64_t columns) {
  const int64_t bytes = BytesOf(matrix.type);
  return {static_cast<const char*>(matrix.data), matrix.row_stride * bytes,
          matrix.column_stride == 1 ? rows : 0, columns * bytes};
}

// Converts a matrix, rounding to the nearest even. Within one type it copies the bits.
void Convert(const FloatMatrix& from, const FloatMatrix& to, int64_t rows, int64_t columns);

// The matrix itself if it is float32, and otherwise a copy in `room`.
Strided<const float> Widened(const FloatMatrix& matrix, int64_t rows, int64_t columns, float* room);

// The values of an `Integers` along one axis.
struct Line {
  int32_t operator[](int64_t i) const {
    return factor * data[i * stride] + constant + step * static_cast<uint32_t>(i);
  }

  const int32_t* data;
  int64_t stride;
  uint32_t factor, constant, step;  // Unsigned, so that they wrap around.
};

inline Line LineAt(const Integers& own, const Position& at, Axis axis) {
  static constexpr int32_t kZero = 0;
  const auto [data, strides] = own.stored;
  uint32_t constant = own.constant;
  for (int n = 0; n < kMostAxes; ++n) constant += uint32_t(at[n]) * uint32_t(own.steps[n]);
  return {data ? data + Offset(strides, at) : &kZero, data ? strides[axis] : 0,
          uint32_t(own.factor), constant, uint32_t(own.steps[axis])};
}

}  // namespace jaxint8
