// The description is the scale, cap and fill as bits, whether the fill adds, `rounded_from`,
// `reads_a_cache`, and the axes of the queries, keys, values and result. Then comes each term: its
// kind, a bias's factor or a comparison's relations, and the axes of its operands.
// jaxint8/_fusion/attention_call.py writes it.
//
// Keys and values may be part of a larger array, so a count comes before their axes. Unless it is
// 0, it is followed by that many triples of axis, size and stride, and then by an offset. If that
// is negative, the next operand holds it.
#include "operators/attention.h"

#include "base/numbers.h"
#include "base/profile.h"
#include "handlers/call.h"
#include "handlers/handlers.h"

namespace jaxint8 {
namespace {

using Type = ffi::DataType;
enum Term : int32_t { kBias, kBiasAfterMask, kMask, kComparison };
using Lacks = std::initializer_list<Axis>;

// Sizes and strides come from the buffers, which must agree on the size of each axis.
class Reader {
 public:
  Reader(Numbers& description, PerAxis& sizes) : description_(description), sizes_(sizes) {
    sizes_.fill(1);
  }

  template <typename T>
  Tensor<T> Read(const ffi::AnyBuffer& buffer, Type type, Lacks lacks) {
    Tensor<T> tensor = Begin<T>(buffer, type, lacks);
    const auto dimensions = buffer.dimensions();
    int32_t axes[kMostAxes];
    Require(dimensions.size() <= kMostAxes, "an operand of attention has too many axes");
    for (size_t i = 0; i < dimensions.size(); ++i)
      Learn(axes[i] = description_.Int(), dimensions[i]);
    int64_t stride = 1;
    for (size_t i = dimensions.size(); i-- > 0; stride *= dimensions[i]) {
      tensor.strides[axes[i]] = dimensions[i] == 1 ? 0 : stride;
    }
    return tensor;
  }

  Tensor<const float> ReadStored(Call& call, const char* name, Lacks lacks) {
    const ffi::AnyBuffer buffer = call.Next(name);
    int32_t axes = description_.Int();
    if (axes == 0) return Read<const float>(buffer, Type::F32, lacks);
    Tensor<const float> tensor = Begin<const float>(buffer, Type::F32, lacks);
    int64_t room = buffer.element_count() - 1;
    for (; axes > 0; --axes) {
      const int64_t axis = description_.Int(), size = description_.Int();
      Learn(axis, size);
      tensor.strides[axis] = description_.Int();
      room -= (size - 1) * tensor.strides[axis];
      Require(size > 0 && tensor.strides[axis] >= 0 && room >= 0, "the ", name, " do not fit");
    }
    int32_t offset = description_.Int();
    if (offset < 0) offset = *call.Ints("the offset", {});
    Require(offset >= 0 && offset <= room, "the ", name, " do not fit");
    tensor.data += offset;
    return tensor;
  }

 private:
  template <typename T>
  Tensor<T> Begin(const ffi::AnyBuffer& buffer, Type type, Lacks lacks) {
    Require(buffer.element_type() == type, "an operand of attention has the wrong type");
    own_ = lacked_ = 0;
    for (const Axis axis : lacks) lacked_ |= 1 << axis;
    return {static_cast<T*>(buffer.untyped_data()), {}};
  }

  void Learn(int64_t axis, int64_t size) {
    Require(axis >= 0 && axis < kMostAxes && !(own_ >> axis & 1) &&
                (!(known_ >> axis & 1) || sizes_[axis] == size),
            "the operands of attention disagree about axis ", axis);
    Require(!(lacked_ >> axis & 1), "an operand must lack axis ", axis);
    own_ |= 1 << axis, known_ |= own_;
    sizes_[axis] = size;
  }

  Numbers& description_;
  PerAxis& sizes_;
  int32_t known_ = 0, own_ = 0, lacked_ = 0;  // A bit for each axis.
};

void HandleAttention(Call& call, ffi::Span<const int32_t> numbers) {
  Stopwatch stopwatch;
  Numbers description(numbers.begin(), numbers.end());
  Attention a;
  a.scoring = {description.Float(), description.Float(), description.Float(), !!description.Int()};
  a.rounded_from = description.Int();
  a.reads_a_cache = description.Int();
  Reader reader(description, a.sizes);
  a.queries = reader.Read<const float>(call.Next("queries"), Type::F32, {kKeyAxis, kValueAxis});
  a.keys = reader.ReadStored(call, "keys", {kQueryAxis, kValueAxis});
  a.values = reader.ReadStored(call, "values", {kQueryAxis, kDepthAxis});
  a.out = reader.Read<float>(call.Result(0), Type::F32, {kKeyAxis, kDepthAxis});
  while (!description.empty()) {
    const int32_t term = description.Int();
    Require(term >= kBias && term <= kComparison, "unknown term ", term);
    if (term == kMask) {
      a.masks.push_back(
          reader.Read<const uint8_t>(call.Next("mask"), Type::PRED, {kDepthAxis, kValueAxis}));
    } else if (term == kComparison) {
      const int32_t relations = description.Int();
      const auto side = [&](Axis other) {
        return reader.Read<const int32_t>(call.Next("positions"), Type::S32,
                                          {other, kDepthAxis, kValueAxis});
      };
      a.comparisons.push_back({side(kKeyAxis), side(kQueryAxis), relations});
    } else {
      const float factor = description.Float();
      a.biases.push_back(
          {reader.Read<const float>(call.Next("bias"), Type::F32, {kDepthAxis, kValueAxis}), factor,
           term == kBiasAfterMask});
    }
  }
  size_t results = 1;
  for (int axis = 0; axis < kMostAxes; ++axis) {
    if (axis != kKeyAxis && axis != kDepthAxis) results *= a.sizes[axis];
  }
  Require(results == call.Result(0).element_count(), "the result of attention lacks an axis");
  Attend(a, call);
  AddToProfile("attention", stopwatch.Lap());
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Attention,
                              (Guarded<HandleAttention, ffi::Span<const int32_t>>),
                              BindCall().Attr<ffi::Span<const int32_t>>("description"));

}  // namespace jaxint8
