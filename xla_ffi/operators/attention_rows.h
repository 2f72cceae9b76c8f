// Gives the kernel for many queries a head's keys or values in the form that it reads fastest.
#pragma once

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "gemm/machine.h"
#include "operators/attention_mask.h"

namespace jaxint8 {

// With more queries than this, copying a head's keys together costs less than reading them apart.
constexpr int64_t kFewQueries = 32;

inline bool InPairs(const Attention& a) {
  const bool repays = a.sizes[kQueryAxis] > kFewQueries || a.rounded_from == 0;
  return ThisMachine().fast_bfloat16 && a.sizes[kKeyAxis] >= a.rounded_from && repays &&
         a.sizes[kDepthAxis] % 2 == 0 && !IsScattered(a, a.keys, kDepthAxis) &&
         !IsScattered(a, a.values, kValueAxis);
}

// One head's keys or values in float32, which a thread keeps for its next block of queries.
class HeadRows {
 public:
  // Returns how many floats of scratch it needs.
  static int64_t Room(const Attention& a, Axis columns) {
    const int64_t rows = a.sizes[kKeyAxis] + kWidenedRows;
    return FormOf(a, columns) == Form::kInPlace ? 0 : RoundUp(rows * a.sizes[columns], 16);
  }

  HeadRows(const Attention& a, Axis columns, float* room)
      : rows_(a.sizes[kKeyAxis]),
        columns_(a.sizes[columns]),
        form_(FormOf(a, columns)),
        room_(room) {}

  // Returns the matrix in the kernel's form. Only `rows` are made ready.
  FloatMatrix Load(const FloatMatrix& source, KeyRange rows) {
    if (source.data != source_) source_ = source.data, magnitude_ = -1, ready_ = {};
    if (form_ == Form::kInPlace) return RowsOf(Float32(source).data, source.row_stride);
    if (rows.begin < ready_.begin || rows.begin > ready_.end) ready_ = {rows.begin, rows.begin};
    float* const copy = room_ + kWidenedRows * columns_;
    if (form_ == Form::kCopied && ready_.end < rows.end) {
      Convert(Moved(source, ready_.end, 0), RowsOf(copy + ready_.end * columns_, columns_),
              rows.end - ready_.end, columns_);
    } else if (ready_.end < rows.end) {
      for (int64_t first = ready_.end / 2 * 2; first < rows.end; first += kWidenedRows) {
        const int64_t count = std::min(kWidenedRows, rows.end - first);
        Pair(Widened(Moved(source, first, 0), count, columns_, room_), count,
             copy + first / 2 * columns_);
      }
    }
    ready_.end = std::max(ready_.end, rows.end);
    return RowsOf(copy, form_ == Form::kPairedColumns ? columns_ / 2 : columns_);
  }

  Upcoming ToFetch(const FloatMatrix& source, KeyRange rows) const {
    // Many rows that are read in place would be gone from the cache again before their use.
    const bool wanted =
        source.data != source_ && (form_ != Form::kInPlace || rows.size() <= kKeyBlock);
    return UpcomingRows(Moved(source, rows.begin, 0), wanted ? rows.size() : 0, columns_);
  }

  float Magnitude(const FloatMatrix& source) {
    const FloatMatrix loaded = Load(source, {0, rows_});
    if (magnitude_ >= 0 || std::isnan(magnitude_)) return magnitude_;
    if (form_ == Form::kInPlace || form_ == Form::kCopied) {
      return magnitude_ = kernels_.magnitude(Widened(loaded, 0, 0, nullptr), rows_, columns_);
    }
    for (int64_t first = 0; first < rows_ && !std::isnan(magnitude_); first += kWidenedRows) {
      const int64_t count = std::min(kWidenedRows, rows_ - first);
      const auto rows = Widened(Moved(source, first, 0), count, columns_, room_);
      magnitude_ = std::max(kernels_.magnitude(rows, count, columns_), magnitude_);
    }
    return magnitude_;
  }

 private:
  enum class Form { kInPlace, kCopied, kPairedColumns, kPairedRows };

  // The room starts with this many rows, where 16-bit floats are widened on their way into pairs.
  static constexpr int64_t kWidenedRows = 32;

  static Form FormOf(const Attention& a, Axis columns) {
    const FloatTensor& tensor = columns == kDepthAxis ? a.keys : a.values;
    if (InPairs(a)) return columns == kDepthAxis ? Form::kPairedColumns : Form::kPairedRows;
    const bool apart =
        tensor.strides[kKeyAxis] > a.sizes[columns] && a.sizes[kQueryAxis] > kFewQueries;
    const bool copies =
        apart || IsScattered(a, tensor, columns) || tensor.type != FloatType::kFloat32;
    return copies ? Form::kCopied : Form::kInPlace;
  }

  void Pair(Strided<const float> from, int64_t rows, float* room) const {
    const auto pair = [&](const float* first, int64_t apart, int64_t stride, int64_t count,
                          int64_t columns, float* to) {
      const RowOperand a{first, stride, false}, b{first + apart, stride, false};
      kernels_.pair({{a, b}, count, columns, to, columns});
    };
    if (form_ == Form::kPairedColumns) {
      return pair(from.data, columns_ / 2, from.row_stride, rows, columns_ / 2, room);
    }
    pair(from.data, from.row_stride, 2 * from.row_stride, rows / 2, columns_, room);
    // An odd row's twin gets no weight.
    pair(from.data + (rows - 1) * from.row_stride, 0, 0, rows % 2, columns_,
         room + rows / 2 * columns_);
  }

  const Kernels& kernels_ = *ThisMachine().kernels;
  const int64_t rows_, columns_;
  const Form form_;
  float* const room_;
  const void* source_ = nullptr;
  KeyRange ready_{};
  float magnitude_ = -1;
};

}  // namespace jaxint8
