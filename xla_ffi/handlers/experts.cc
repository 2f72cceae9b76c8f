#include "operators/experts.h"

#include "gemm/machine.h"
#include "handlers/call.h"
#include "handlers/handlers.h"
#include "operators/companions.h"

namespace jaxint8 {
namespace {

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
    const Weights weights =
        ViewWeights(stack, expert, count, {depth, columns, 1}, ThisMachine().panel_width);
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
