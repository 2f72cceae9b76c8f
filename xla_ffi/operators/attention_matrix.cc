#include "operators/attention_matrix.h"

#include <algorithm>
#include <cstring>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// Scattered columns are taken in tiles of this size, whose rows often share a cache line.
constexpr int64_t kTileRows = 32, kTileColumns = 64;

template <int kBytes>
void CopyBits(FloatMatrix from, FloatMatrix to, int64_t rows, int64_t columns) {
  const auto copy = [&](int64_t i, int64_t j, int64_t count) {
    std::memcpy(
        static_cast<char*>(to.data) + (i * to.row_stride + j * to.column_stride) * kBytes,
        static_cast<char*>(from.data) + (i * from.row_stride + j * from.column_stride) * kBytes,
        count * kBytes);
  };
  const bool is_dense = from.column_stride == 1 && to.column_stride == 1;
  for (int64_t i = 0; is_dense && i < rows; ++i) copy(i, 0, columns);
  for (int64_t first = 0; !is_dense && first < rows; first += kTileRows) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = first; i < std::min(first + kTileRows, rows); ++i) copy(i, j, 1);
    }
  }
}

const HalfKernels& KernelsOf(FloatType type) {
  const Kernels& kernels = *ThisMachine().kernels;
  return type == FloatType::kBfloat16 ? kernels.bfloat16 : kernels.float16;
}

}  // namespace

void Convert(const FloatMatrix& from, const FloatMatrix& to, int64_t rows, int64_t columns) {
  if (from.type == to.type) {
    return (BytesOf(to.type) == 4 ? CopyBits<4> : CopyBits<2>)(from, to, rows, columns);
  }
  const bool widens = to.type == FloatType::kFloat32, narrows = from.type == FloatType::kFloat32;
  if (from.column_stride == 1 && to.column_stride == 1 && (widens || narrows)) {
    const RowJob job{{{Float32(from).data, from.row_stride, false}},
                     rows,
                     columns,
                     Float32(to).data,
                     to.row_stride};
    return widens ? KernelsOf(from.type).widen(job) : KernelsOf(to.type).narrow(job);
  }
  // One more step gathers the columns, scatters them, or lies between two kinds of halves.
  float room[kTileRows * kTileColumns];
  const FloatType type = from.column_stride != 1 ? from.type
                         : to.column_stride != 1 ? to.type
                                                 : FloatType::kFloat32;
  const FloatMatrix between{room, kTileColumns, 1, type};
  for (int64_t i = 0; i < rows; i += kTileRows) {
    for (int64_t j = 0; j < columns; j += kTileColumns) {
      const int64_t height = std::min(kTileRows, rows - i),
                    width = std::min(kTileColumns, columns - j);
      Convert(Moved(from, i, j), between, height, width);
      Convert(between, Moved(to, i, j), height, width);
    }
  }
}

Strided<const float> Widened(const FloatMatrix& matrix, int64_t rows, int64_t columns,
                             float* room) {
  if (matrix.type == FloatType::kFloat32)
    return {Float32(matrix).data, matrix.row_stride, matrix.column_stride};
  Convert(matrix, RowsOf(room, columns), rows, columns);
  return {room, columns, 1};
}

}  // namespace jaxint8
