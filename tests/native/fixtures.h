// Random operands for the operators, and the scalar product that they are checked against.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "gemm/machine.h"
#include "harness.h"
#include "operators/product.h"

namespace jaxint8 {

// Ends each buffer at a page that faults. The sanitizers see neither masked vector loads nor the
// code that oneDNN generates.
template <typename T>
struct Fenced {
  using value_type = T;

  T* allocate(size_t count) {
    const size_t page = getpagesize(), bytes = RoundUp(count * sizeof(T), page);
    char* const fence = static_cast<char*>(mmap(nullptr, bytes + 2 * page, PROT_NONE,
                                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) +
                        page + bytes;
    CHECK(mprotect(fence - bytes, bytes, PROT_READ | PROT_WRITE) == 0);
    return reinterpret_cast<T*>(fence) - count;
  }

  void deallocate(T* data, size_t count) {
    const size_t page = getpagesize(), bytes = RoundUp(count * sizeof(T), page);
    munmap(reinterpret_cast<char*>(data + count) - bytes - page, bytes + 2 * page);
  }

  bool operator==(Fenced) const { return true; }
  bool operator!=(Fenced) const { return false; }
};

template <typename T>
using Array = std::vector<T, Fenced<T>>;

inline std::vector<Backend> Backends() {
  if (!ThisMachine().onednn) return {Backend::kNative};
  return {Backend::kNative, Backend::kOneDnn};
}

inline std::minstd_rand generator;

inline int64_t Between(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

template <typename T>
Array<T> Random(int64_t count, int low, int high, T unit = 1) {
  Array<T> values(count);
  for (T& value : values) value = Between(low, high) * unit;
  return values;
}

enum class Kind { kHeadroom, kFullRange, kExtreme, kFloat, kFloatSlice, kInt4, kExtremeInt4 };

// Weights [depth][gates * units] and a bias, packed as gemm/weights.h describes.
class Layer {
 public:
  Layer(WeightShape shape, Kind kind, bool depthwise = false)
      : shape_(shape),
        columns_(shape.gates * shape.units),
        stored_columns_(
            RoundUp(StoredColumn(columns_ - 1) + 1, depthwise && kind != Kind::kFloat ? 16 : 64)),
        values_(kind == Kind::kHeadroom  ? Random<int8_t>(shape.depth * columns_, -32, 32)
                : kind == Kind::kExtreme ? Random<int8_t>(shape.depth * columns_, -128, -126)
                                         : Random<int8_t>(shape.depth * columns_, -128, 127)),
        scales_(Random<float>(columns_, 1, 4, 0.002 / std::sqrt(shape.depth))),
        bias_(Random<float>(Between(0, 3) ? columns_ : 0, -9, 9, 0.1)) {
    if (kind >= Kind::kInt4) DrawGroups(kind == Kind::kExtremeInt4);
    product.weights = kind == Kind::kFloat ? PackFloat() : PackIntegers(depthwise);
    if (kind == Kind::kFloatSlice) product.weights.stamp = kFloatSlice;
    product.bias = bias_.empty() ? nullptr : bias_.data();
  }

  template <typename Sum, typename T>
  Sum Dot(const T* row, int64_t n, Sum zero_point = 0) const {
    Sum sum = 0;
    const int8_t* value = &values_[n];
    for (int64_t k = 0; k < shape_.depth; ++k) sum += (row[k] - zero_point) * value[k * columns_];
    return sum;
  }

  double Apply(const float* row, int64_t n) const {
    return Dot<double>(row, n) * scales_[n] + (bias_.empty() ? 0 : bias_[n]);
  }

  std::vector<double> Apply(const float* row) const {
    std::vector<double> out(columns_);
    for (int64_t n = 0; n < columns_; ++n) out[n] = Apply(row, n);
    return out;
  }

  float Weight(int64_t k, int64_t n) const { return values_[k * columns_ + n] * scales_[n]; }
  const Array<int8_t>& packed() const { return packed_; }

  Product product;

 private:
  int64_t StoredColumn(int64_t n) const {
    const int64_t gate = n / shape_.units, unit = n % shape_.units;
    return (unit / kGateUnits * shape_.gates + gate) * kGateUnits + unit % kGateUnits;
  }

  Weights PackFloat() {
    floats_.resize(stored_columns_ * shape_.depth);
    for (int64_t n = 0; n < columns_; ++n) {
      const int64_t at = StoredColumn(n);
      for (int64_t k = 0; k < shape_.depth; ++k) {
        floats_[(at / kFloatPanel * shape_.depth + k) * kFloatPanel + at % kFloatPanel] =
            values_[k * columns_ + n] * scales_[n];
      }
    }
    return ViewFloatWeights(floats_.data(), floats_.size(), shape_);
  }

  struct Group {
    int step, zero_point;
  };

  Group& GroupOf(int64_t k, int64_t n) { return groups_[k / kInt4Group * columns_ + n]; }

  // Replaces the values. An extreme column has one value, at an end of int8 or of the nibbles.
  void DrawGroups(bool is_extreme) {
    constexpr int kExtremes[][3] = {{16, 8, 0}, {8, 0, 15}, {8, 15, 0}, {16, 8, 15}};
    groups_.resize(CeilDiv(shape_.depth, kInt4Group) * columns_);
    for (int64_t i = 0; i < shape_.depth * columns_; ++i) {
      const int64_t k = i / columns_, n = i % columns_;
      const int* const extreme = kExtremes[n % 4];
      Group& group = GroupOf(k, n);
      if (k % kInt4Group == 0) {
        group = is_extreme ? Group{extreme[0], extreme[1]}
                           : Group{int(Between(1, 16)), int(Between(0, 15))};
      }
      const int nibble = is_extreme ? extreme[2] : Between(0, 15);
      const int level = std::clamp(nibble - group.zero_point, -128 / group.step, 127 / group.step);
      values_[i] = level * group.step;
    }
  }

  // Where gemm/int4.cc has the weight at this stored step of a column, and its group's byte.
  static void PutNibble(int8_t* column, int64_t width, int64_t step, int value, Group group) {
    const int64_t block = step / 128 * 17, line = block + 1 + step % 128 / 8;
    column[block * 4 * width + step % 128 / 32] = group.zero_point << 4 | (group.step - 1);
    column[line * 4 * width + step % 4] |= (value / group.step + group.zero_point) << (step & 4);
  }

  Weights PackIntegers(bool depthwise) {
    constexpr int64_t kHeaderBytes = 256, kOrder[] = {0, 1, 4, 5, 2, 3, 6, 7};
    const int64_t width = depthwise ? kDepthwisePanel : ThisMachine().panel_width;
    const int64_t depth = depthwise ? shape_.depth : RoundUp(shape_.depth, width);
    const bool is_int4 = !groups_.empty();
    const int64_t padded = is_int4 ? RoundUp(shape_.depth, 32) : shape_.depth;
    const int64_t bytes = is_int4 ? padded / 2 + CeilDiv(padded, 128) * 4 : depth;  // A column's.
    packed_.resize(kHeaderBytes + stored_columns_ * (bytes + 8));
    int8_t* const panels = &packed_[kHeaderBytes];
    int8_t* const scales = panels + stored_columns_ * bytes;
    int32_t group_bound = 0, column_bound = 0;
    for (int64_t n = 0; n < columns_; ++n) {
      const int64_t at = StoredColumn(n);
      int32_t group[2]{}, column[2]{};  // Totals of each sign.
      for (int64_t k = 0; k < padded; ++k) {
        const int8_t value = k < shape_.depth ? values_[k * columns_ + n] : 0;
        const int64_t step = k / 8 * 8 + kOrder[k % 8];
        if (depthwise) {
          panels[k * stored_columns_ + at] = value;
        } else if (int8_t* const own = panels + at / width * width * bytes + at % width * 4;
                   is_int4) {
          PutNibble(own, width, step, value, GroupOf(k, n));
        } else {
          own[step / 4 * 4 * width + step % 4] = value;
        }
        if (k % 4 == 0) group[0] = group[1] = 0;
        group_bound = std::max(group_bound, group[value < 0] += std::abs(value));
        column_bound = std::max(column_bound, column[value < 0] += std::abs(value));
      }
      const int32_t sum = column[0] - column[1];
      std::memcpy(scales + 4 * at, &scales_[n], 4);
      std::memcpy(scales + 4 * (stored_columns_ + at), &sum, 4);
    }
    const int64_t header[] = {is_int4 ? 0x3134494a : 0x3138494a,
                              shape_.depth,
                              shape_.units,
                              shape_.gates,
                              width,
                              group_bound,
                              column_bound,
                              0,
                              is_int4 ? 32 : 0};
    std::copy(std::begin(header), std::end(header), reinterpret_cast<int32_t*>(packed_.data()));
    return ViewPackedWeights(is_int4 ? kInt4Format : kInt8Format, packed_.data(), packed_.size(),
                             shape_, width);
  }

  const WeightShape shape_;
  const int64_t columns_, stored_columns_;
  Array<int8_t> values_;
  const Array<float> scales_, bias_;
  Array<int8_t> packed_;
  Array<float> floats_;
  std::vector<Group> groups_;
};

}  // namespace jaxint8
