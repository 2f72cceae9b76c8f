// The description is the scale, cap and fill as bits, whether the fill adds, `rounded_from`, and
// the axes of the queries, keys, values and result. Then comes each term: its kind, a bias's factor
// or a comparison's relations, and the axes of its operands. jaxint8/_fusion/attention_call.py
// writes it.
#include "operators/attention.h"

#include "base/profile.h"
#include "handlers/call.h"
#include "handlers/handlers.h"

namespace jaxint8 {
namespace {

using Type = ffi::DataType;
enum Term : int32_t { kBias, kBiasAfterMask, kMask, kComparison };

// Sizes and strides come from the buffers, which must agree on the size of each axis.
class Reader {
 public:
  Reader(Numbers& description, PerAxis& sizes) : description_(description), sizes_(sizes) {
    sizes_.fill(1);
  }

  template <typename T>
  Tensor<T> Read(const ffi::AnyBuffer& buffer, Type type, std::initializer_list<Axis> lacks) {
    Require(buffer.element_type() == type, "an operand of attention has the wrong type");
    Tensor<T> tensor{static_cast<T*>(buffer.untyped_data()), {}};
    const auto dimensions = buffer.dimensions();
    int32_t axes[kMostAxes], own = 0;
    Require(dimensions.size() <= kMostAxes, "an operand of attention has too many axes");
    for (size_t i = 0; i < dimensions.size(); ++i) {
      const int32_t axis = axes[i] = description_.Int();
      Require(axis >= 0 && axis < kMostAxes && !(own >> axis & 1) &&
                  (!(known_ >> axis & 1) || sizes_[axis] == dimensions[i]),
              "the operands of attention disagree about axis ", axis);
      own |= 1 << axis;
      sizes_[axis] = dimensions[i];
    }
    known_ |= own;
    for (const Axis axis : lacks) Require(!(own >> axis & 1), "an operand must lack axis ", axis);
    int64_t stride = 1;
    for (size_t i = dimensions.size(); i-- > 0; stride *= dimensions[i]) {
      tensor.strides[axes[i]] = dimensions[i] == 1 ? 0 : stride;
    }
    return tensor;
  }

 private:
  Numbers& description_;
  PerAxis& sizes_;
  int32_t known_ = 0;
};

void HandleAttention(Call& call, ffi::Span<const int32_t> numbers) {
  Stopwatch stopwatch;
  Numbers description(numbers);
  Attention a;
  a.scoring = {description.Float(), description.Float(), description.Float(), !!description.Int()};
  a.rounded_from = description.Int();
  Reader reader(description, a.sizes);
  a.queries = reader.Read<const float>(call.Next("queries"), Type::F32, {kKeyAxis, kValueAxis});
  a.keys = reader.Read<const float>(call.Next("keys"), Type::F32, {kQueryAxis, kValueAxis});
  a.values = reader.Read<const float>(call.Next("values"), Type::F32, {kQueryAxis, kDepthAxis});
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
