// The handlers of an output layer that is fused with log-softmax or top-k. The description of
// adjusted logits is the first column that is kept and the number of those, and then each step: the
// code of its operation, and the kind of each operand. The operands' arrays follow those of the
// product. jaxint8/_ops/heads.py writes it.
#include "operators/heads.h"

#include "base/numbers.h"
#include "gemm/machine.h"
#include "handlers/call.h"
#include "handlers/handlers.h"

namespace jaxint8 {
namespace {

using Description = ffi::Span<const int32_t>;
enum Kind : int32_t { kLogits, kNumber, kForEachRow, kForEachColumn };

RowOperand ReadOperand(Call& call, int32_t kind, int64_t rows, int64_t columns) {
  const char* const name = "an operand of a step";
  switch (kind) {
    case kLogits: return {};
    case kNumber: return {call.Floats(name, {}), 0, true};
    case kForEachRow: return {call.Floats(name, {rows}), 1, true};
    case kForEachColumn: return {call.Floats(name, {columns}), 0, false};
    default: Reject("unknown kind of operand ", kind);
  }
}

Logits ReadLogits(Call& call, const Rows& rows, int32_t columns, Description numbers) {
  Logits logits{call.ProductOperands({rows.stride, columns, 1})};
  Require(rows.type == Rows::Type::kFloat || !logits.product.weights.TakesFloats(),
          "float weights need a float input");
  Numbers description(numbers.begin(), numbers.end());
  if (description.empty()) return logits;
  logits.first_column = description.Int();
  logits.columns = description.Int();
  Require(logits.first_column >= 0 && logits.columns > 0 &&
              logits.first_column + logits.columns <= columns,
          "the logits that are kept must lie among the ", columns, " columns");
  const Kernels& kernels = *ThisMachine().kernels;
  while (!description.empty()) {
    const auto is_it = [code = description.Int()](const Operation& own) {
      return own.code == code && own.reach == Reach::kElement;
    };
    const Operation* const found = std::find_if(kernels.operations, kernels.operations_end, is_it);
    Require(found != kernels.operations_end, "the logits have an unknown step");
    LogitStep& step = logits.steps.emplace_back(LogitStep{found->run, {}});
    for (int i = 0; i < found->operands; ++i) {
      step.operands[i] = ReadOperand(call, description.Int(), rows.count, logits.columns);
    }
  }
  return logits;
}

void HandleLogProb(Call& call, int32_t columns, Description description) {
  const Rows rows = call.InputRows();
  const Logits logits = ReadLogits(call, rows, columns, description);
  const int32_t* const targets = call.Ints("the targets", {rows.count});
  DenseLogProb(rows, logits, targets, call.FloatResult(0, {rows.count}), call.backend(), call);
  call.AddToProfile();
}

void HandleTopK(Call& call, int32_t columns, Description description) {
  const Rows rows = call.InputRows();
  const Logits logits = ReadLogits(call, rows, columns, description);
  const int64_t k = call.ResultSize(0, 1);
  Require(k >= 1 && k <= logits.columns, "k must be between 1 and ", logits.columns, ", but is ",
          k);
  DenseTopK(rows, logits, k, call.FloatResult(0, {rows.count, k}),
            call.IntResult(1, {rows.count, k}), call.backend(), call);
  call.AddToProfile();
}

template <auto kHandle>
void Plain(Call& call, int32_t columns) {
  kHandle(call, columns, {});
}

auto BindPlain() { return BindCall().Attr<int32_t>("columns"); }
auto BindAdjusted() { return BindPlain().Attr<Description>("description"); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8LogProb, (Guarded<Plain<HandleLogProb>, int32_t>),
                              BindPlain());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8TopK, (Guarded<Plain<HandleTopK>, int32_t>), BindPlain());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8AdjustedLogProb,
                              (Guarded<HandleLogProb, int32_t, Description>), BindAdjusted());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8AdjustedTopK, (Guarded<HandleTopK, int32_t, Description>),
                              BindAdjusted());

}  // namespace jaxint8
