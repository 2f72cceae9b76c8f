#include "operators/experts.h"

#include "gemm/machine.h"
#include "handlers/call.h"
#include "handlers/handlers.h"
#include "operators/companions.h"

namespace jaxint8 {
namespace {

Weights WeightsOf(const ffi::AnyBuffer& stack, int64_t expert, WeightShape shape) {
  const int64_t size = stack.element_count() / stack.dimensions()[0];
  if (stack.element_type() == ffi::DataType::F32) {
    return ViewFloatWeights(static_cast<const float*>(stack.untyped_data()) + expert * size, size,
                            shape);
  }
  Require(stack.element_type() == ffi::DataType::S8, "the weights must be int8 or float32");
  return ViewInt8Weights(static_cast<const int8_t*>(stack.untyped_data()) + expert * size, size,
                         shape, ThisMachine().panel_width);
}

// The weights, bias, range and smoothing each have a leading axis of experts.
void HandleExperts(Call& call) {
  Stopwatch stopwatch;
  const Rows rows = call.InputRows();
  Require(rows.type == Rows::Type::kFloat, "experts need a float input");
  const int32_t* const ids = call.Ints("the ids", {rows.count});
  const ffi::AnyBuffer stack = call.Next("weights");
  Require(stack.dimensions().size() > 1 && stack.element_count() > 0,
          "the weights must be a stack of experts");
  const int64_t count = stack.dimensions()[0], depth = rows.stride, columns = call.ResultSize(0, 1);
  const float* const biases = call.Floats("the bias", {count, columns}, true);
  const float* const ranges = call.Floats("the input range", {count, 2}, true);
  const float* const smoothings = call.Floats("the smoothing", {count, 2, depth}, true);

  std::string_view key;
  const auto product = [&](int64_t expert) {
    const auto own = [&](const float* all, int64_t size) {
      return all ? all + expert * size : all;
    };
    const Weights weights = WeightsOf(stack, expert, {depth, columns, 1});
    if (!weights.floats) key = ProfileKey(weights);
    return WithCompanions(
        {weights, own(biases, columns), own(ranges, 2), own(smoothings, 2 * depth)});
  };
  Experts(rows, ids, {count, columns, product}, call.FloatResult(0, {rows.count, columns}),
          call.backend(), call);
  AddToProfile(key, stopwatch.Lap());
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Experts, Guarded<HandleExperts>, BindCall());

}  // namespace jaxint8
