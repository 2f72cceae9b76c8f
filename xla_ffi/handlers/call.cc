#include "handlers/call.h"

#include <algorithm>

#include "base/require.h"
#include "gemm/machine.h"
#include "operators/companions.h"

namespace jaxint8 {
namespace {

using Type = ffi::DataType;

template <typename Sizes>
std::string Describe(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void* Checked(const ffi::AnyBuffer& buffer, const char* name, Type type, Dimensions shape,
              bool optional) {
  if (optional && buffer.element_count() == 0) return nullptr;
  Require(buffer.element_type() == type, name, " must be ",
          type == Type::F32 ? "float32" : "int32");
  const auto sizes = buffer.dimensions();
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end())) {
    Reject(name, " must have shape ", Describe(shape), ", but has ", Describe(sizes));
  }
  return buffer.untyped_data();
}

}  // namespace

Call::Call(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
           int32_t backend)
    : pool_(pool), operands_(operands), results_(results), backend_(Backend{backend}) {
  Require(backend_ >= Backend::kAuto && backend_ <= Backend::kNative, "unknown backend ", backend);
  Require(ThisMachine().kernels,
          "this CPU has no tuned kernels. Compile the program here, or with JAXINT8_BACKEND=xla.");
}

ffi::AnyBuffer Call::NextWhole(const char* name) {
  auto buffer = operands_.get<ffi::AnyBuffer>(next_++);
  Require(buffer.has_value(), "the operand '", name, "' is missing");
  return *buffer;
}

// A uint32 operand announces a slice. For each leading axis of the stack after it, it holds 0 and
// the index, or 1 and the wrap of an index that follows the stack.
ffi::AnyBuffer Call::Next(const char* name) {
  const ffi::AnyBuffer first = NextWhole(name);
  if (first.element_type() != Type::U32) return first;
  const ffi::AnyBuffer stack = NextWhole(name);
  const auto sizes = stack.dimensions();
  const size_t axes = first.element_count() / 2;
  Require(axes <= sizes.size(), "the stack of '", name, "' has too few axes");
  const uint32_t* pair = static_cast<const uint32_t*>(first.untyped_data());
  char* data = static_cast<char*>(stack.untyped_data());
  int64_t bytes = stack.size_bytes();
  for (size_t axis = 0; axis < axes; ++axis, pair += 2) {
    const int64_t index = pair[0] ? Start(sizes[axis] - 1, pair[1]) : pair[1];
    Require(index < sizes[axis], "the stack of '", name, "' has no slice ", index);
    bytes /= sizes[axis];
    data += index * bytes;
  }
  slices_.push_front({XLA_FFI_Buffer_STRUCT_SIZE, nullptr,
                      static_cast<XLA_FFI_DataType>(stack.element_type()), data,
                      static_cast<int64_t>(sizes.size() - axes),
                      const_cast<int64_t*>(sizes.begin() + axes)});
  return ffi::AnyBuffer(&slices_.front());
}

int64_t Call::Start(int64_t highest, int64_t wrap) {
  const char* const name = "an index";
  const int64_t index =
      *static_cast<int32_t*>(Checked(NextWhole(name), name, Type::S32, {}, false));
  Require(highest >= 0, "a slice is larger than its array");
  return std::clamp<int64_t>(index < 0 ? index + wrap : index, 0, highest);
}

ffi::AnyBuffer Call::Operand(const char* name, size_t rank) {
  const ffi::AnyBuffer buffer = Next(name);
  Require(buffer.dimensions().size() == rank, name, " must have ", rank, " axes");
  return buffer;
}

const float* Call::Floats(const char* name, Dimensions shape, bool optional) {
  return static_cast<const float*>(Checked(Next(name), name, Type::F32, shape, optional));
}

const int32_t* Call::Ints(const char* name, Dimensions shape, bool optional) {
  return static_cast<const int32_t*>(Checked(Next(name), name, Type::S32, shape, optional));
}

Rows Call::InputRows() {
  const ffi::AnyBuffer x = Operand("x", 2);
  Rows rows;
  switch (x.element_type()) {
    case Type::F32: rows.type = Rows::Type::kFloat; break;
    case Type::U8: rows.type = Rows::Type::kUint8; break;
    case Type::S8: rows.type = Rows::Type::kInt8; break;
    default: Reject("x must be float32, uint8 or int8");
  }
  rows.data = x.untyped_data();
  rows.count = x.dimensions()[0];
  rows.stride = x.dimensions()[1];
  rows.scales = Floats("the scales of x", {rows.count}, true);
  rows.zero_points = Ints("the zero points of x", {rows.count}, true);
  return rows;
}

Weights ViewWeights(const ffi::AnyBuffer& stack, int64_t slice, int64_t slices, WeightShape shape,
                    int64_t panel_width) {
  const int64_t size = stack.element_count() / slices;
  const Type type = stack.element_type();
  if (type == Type::F32) {
    return ViewFloatWeights(static_cast<const float*>(stack.untyped_data()) + slice * size, size,
                            shape);
  }
  Require(type == Type::S8 || type == Type::U8, "packed weights must be int8, uint8 or float32");
  return ViewPackedWeights(type == Type::S8 ? kInt8Format : kInt4Format,
                           static_cast<const int8_t*>(stack.untyped_data()) + slice * size, size,
                           shape, panel_width);
}

Weights Call::PackedWeights(WeightShape shape, Panels panels) {
  const ffi::AnyBuffer packed = Next("weights");
  int64_t width = panels == Panels::kDepthwise ? kDepthwisePanel : ThisMachine().panel_width;
  if (panels == Panels::kAny && packed.dimensions().size() == 2) {
    const int64_t own = packed.dimensions()[1] / 4;
    if (own == 1 || own == 8 || own == 16 || own == 64) width = own;
  }
  return ViewWeights(packed, 0, 1, shape, width);
}

Product Call::ProductOperands(WeightShape shape, Panels panels) {
  Product product{PackedWeights(shape, panels)};
  product.bias = Floats("the bias", {shape.gates * shape.units}, true);
  product.range = Floats("the input range", {2}, true);
  product.smoothing = Floats("the smoothing", {2, shape.channels}, true);
  if (profile_key_.empty() && !product.weights.floats) profile_key_ = ProfileKey(product.weights);
  return WithCompanions(product);
}

ffi::AnyBuffer Call::Result(size_t result) const {
  auto buffer = results_.get<ffi::AnyBuffer>(result);
  Require(buffer.has_value(), "result ", result, " is missing");
  return **buffer;
}

int64_t Call::ResultSize(size_t result, size_t axis) const {
  const auto sizes = Result(result).dimensions();
  Require(axis < sizes.size(), "result ", result, " has too few axes");
  return sizes[axis];
}

float* Call::FloatResult(size_t result, Dimensions shape) const {
  return static_cast<float*>(Checked(Result(result), "a result", Type::F32, shape, false));
}

int32_t* Call::IntResult(size_t result, Dimensions shape) const {
  return static_cast<int32_t*>(Checked(Result(result), "a result", Type::S32, shape, false));
}

}  // namespace jaxint8
