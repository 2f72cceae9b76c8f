#include "operators/attention_matrix.h"

#include <algorithm>
#include <cstring>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

template <int kBytes>
void CopyBits(const FloatMatrix& from, const FloatMatrix& to, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    const char* const source = static_cast<char*>(from.data) + i * from.row_stride * kBytes;
    char* const target = static_cast<char*>(to.data) + i * to.row_stride * kBytes;
    if (from.column_stride == 1 && to.column_stride == 1) {
      std::memcpy(target, source, columns * kBytes);
      continue;
    }
    for (int64_t j = 0; j < columns; ++j) {
      std::memcpy(target + j * to.column_stride * kBytes, source + j * from.column_stride * kBytes,
                  kBytes);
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
  constexpr int64_t kRun = 256;
  float room[kRun];
  const FloatType type = from.column_stride != 1 ? from.type
                         : to.column_stride != 1 ? to.type
                                                 : FloatType::kFloat32;
  const FloatMatrix between{room, kRun, 1, type};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kRun) {
      Convert(Moved(from, i, j), between, 1, std::min(kRun, columns - j));
      Convert(between, Moved(to, i, j), 1, std::min(kRun, columns - j));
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
