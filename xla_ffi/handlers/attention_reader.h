// Finds the tensors of an attention inside its operands, and checks that they fit there.
// jaxint8/_fusion/attention_operands.py writes their descriptions.
//
// A tensor is described by its array, its runs, its offset and its traced starts.
// - The array is 0 for the next operand, or the number of a result that is an updated cache.
// - A run is an axis, a size and a stride. With a size of -1, the third number names a dimension of
//   the array, which gives both. So a description also fits one device's share of a batch.
// - A start is its highest value, its wrap and its stride. It takes the next operand.
// Lists begin with their length. Strides and offsets take two numbers, the high 31 bits first.
#pragma once

#include "base/numbers.h"
#include "handlers/call.h"
#include "operators/attention_matrix.h"

namespace jaxint8 {

class TensorReader {
 public:
  using Type = ffi::DataType;
  using Lacks = std::initializer_list<Axis>;

  // A tensor that was found. `room` is how many elements may still be added to its offset.
  struct Found {
    FloatTensor tensor;
    int64_t room;
    Type type;
  };

  // Fills `sizes` as it reads. The tensors must agree on the size of each axis.
  TensorReader(Call& call, Numbers& description, PerAxis& sizes)
      : call_(call), description_(description), sizes_(sizes) {
    sizes_.fill(1);
  }

  int64_t Long() {
    const int64_t high = description_.Int(), low = description_.Int();
    Require(high >= 0 && low >= 0, "a stride or an offset of attention is negative");
    return high << 31 | low;
  }

  // Subtracts `steps` times `stride` from `room`, or throws if that does not fit.
  static void Spend(int64_t& room, int64_t steps, int64_t stride, const char* name) {
    int64_t span;
    Require(steps >= 0 && !__builtin_mul_overflow(steps, stride, &span) && span <= room, "the ",
            name, " do not fit");
    room -= span;
  }

  Found Find(const char* name, Lacks lacks) {
    const int32_t array = description_.Int();
    return FindIn(array ? call_.Result(array) : call_.Next(name), name, lacks);
  }

  Found FindIn(const ffi::AnyBuffer& buffer, const char* name, Lacks lacks) {
    const Type type = buffer.element_type();
    Found found{
        {buffer.untyped_data(), {}, FloatTypeOf(type)}, int64_t(buffer.element_count()) - 1, type};
    const auto dimensions = buffer.dimensions();
    int32_t own = 0;
    bool is_empty = false;
    for (int64_t runs = description_.Count(); runs > 0; --runs) {
      const int64_t axis = description_.Int();
      int64_t size = description_.Int(), stride = Long();
      if (size == -1) {
        const size_t dimension = stride;
        Require(dimension < dimensions.size(), "the ", name, " have too few axes");
        size = dimensions[dimension], stride = 1;
        for (size_t i = dimension + 1; i < dimensions.size(); ++i) stride *= dimensions[i];
      }
      Learn(axis, size, lacks, own);
      found.tensor.strides[axis] = size == 1 ? 0 : stride;
      is_empty |= size == 0;
      if (size && found.room >= 0) Spend(found.room, size - 1, stride, name);
    }
    if (is_empty) found.room = INT64_MAX;  // Nothing will be read.
    int64_t offset = Long();
    Spend(found.room, 1, offset, name);
    for (int64_t starts = description_.Count(); starts > 0; --starts) {
      const int64_t highest = description_.Int(), wrap = description_.Int(), stride = Long();
      Spend(found.room, highest, stride, name);
      offset += call_.Start(highest, wrap) * stride;
    }
    if (!is_empty)
      found.tensor.data = static_cast<char*>(found.tensor.data) + offset * ffi::ByteWidth(type);
    return found;
  }

  static bool IsFloat(Type type) {
    return type == Type::F32 || type == Type::BF16 || type == Type::F16;
  }

  FloatTensor Floats(const char* name, Lacks lacks) {
    const Found found = Find(name, lacks);
    Require(IsFloat(found.type), "the ", name, " have the wrong type");
    return found.tensor;
  }

  template <typename T>
  Tensor<const T> Typed(const char* name, Type type, Lacks lacks) {
    const Found found = Find(name, lacks);
    Require(found.type == type, "the ", name, " have the wrong type");
    return {static_cast<const T*>(found.tensor.data), found.tensor.strides};
  }

  // Reads `Integers`: a constant, a list of axes with their steps, and a factor. Unless that is 0,
  // a tensor follows.
  Integers Counted(const char* name, Lacks lacks) {
    Integers integers;
    integers.constant = description_.Int();
    for (int64_t steps = description_.Count(); steps > 0; --steps) {
      const int32_t axis = description_.Int();
      Check(axis, lacks);
      integers.steps[axis] = description_.Int();
    }
    integers.factor = description_.Int();
    if (integers.factor) integers.stored = Typed<int32_t>(name, Type::S32, lacks);
    return integers;
  }

 private:
  static FloatType FloatTypeOf(Type type) {
    return type == Type::BF16  ? FloatType::kBfloat16
           : type == Type::F16 ? FloatType::kFloat16
                               : FloatType::kFloat32;
  }

  static void Check(int64_t axis, Lacks lacks) {
    Require(axis >= 0 && axis < kMostAxes, "attention has no axis ", axis);
    for (const Axis lacked : lacks) Require(axis != lacked, "an operand must lack axis ", axis);
  }

  void Learn(int64_t axis, int64_t size, Lacks lacks, int32_t& own) {
    Check(axis, lacks);
    Require(size >= 0 && !(own >> axis & 1) && (!(known_ >> axis & 1) || sizes_[axis] == size),
            "the operands of attention disagree about axis ", axis);
    own |= 1 << axis, known_ |= own;
    sizes_[axis] = size;
  }

  Call& call_;
  Numbers& description_;
  PerAxis& sizes_;
  int32_t known_ = 0;  // A bit for each axis whose size is known.
};

}  // namespace jaxint8
