#include "operators/attention_write.h"

#include <algorithm>

#include "operators/attention_matrix.h"

namespace jaxint8 {
namespace {

void WriteMatrix(const CacheWrite& write, const Position& at) {
  FloatMatrix target = MatrixAt(write.target, at, kWrittenRows, kWrittenColumns);
  for (const WriteIndex& index : write.indices) {
    int64_t place = LineAt(index.numbers, at, kWrittenRows)[0];
    if (place < 0) place += index.wrap;
    const int64_t clamped = std::clamp<int64_t>(place, 0, index.highest);
    if (write.drops && clamped != place) return;
    target.data = Advanced(target.data, target.type, clamped * index.stride);
  }
  Convert(MatrixAt(write.source, at, kWrittenRows, kWrittenColumns), target,
          write.sizes[kWrittenRows], write.sizes[kWrittenColumns]);
}

}  // namespace

void Write(const CacheWrite& write) {
  if (std::count(write.sizes.begin(), write.sizes.end(), 0)) return;
  for (Position at{};;) {
    WriteMatrix(write, at);
    int axis = kMostAxes - 1;
    for (; axis > kWrittenColumns && ++at[axis] == write.sizes[axis]; --axis) at[axis] = 0;
    if (axis == kWrittenColumns) return;
  }
}

}  // namespace jaxint8
