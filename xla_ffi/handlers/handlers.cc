#include "handlers/handlers.h"

#include "base/require.h"
#include "handlers/call.h"
#include "operators/dense.h"
#include "operators/look_up.h"
#include "operators/recurrent.h"

namespace jaxint8 {
namespace {

Product DenseProduct(Call& call, const Rows& rows, int64_t columns) {
  const Product product = call.ProductOperands({rows.stride, columns, 1});
  Require(rows.type == Rows::Type::kFloat || !product.weights.TakesFloats(),
          "float weights need a float input");
  return product;
}

void HandleMatmul(Call& call) {
  const Rows rows = call.InputRows();
  const int64_t columns = call.ResultSize(0, 1);
  const Weights weights = call.PackedWeights({rows.stride, columns, 1});
  Require(rows.type != Rows::Type::kFloat && !weights.TakesFloats(), "matmul needs 8-bit operands");
  Matmul(rows, weights, call.IntResult(0, {rows.count, columns}), call.backend(), call);
}

void HandleDense(Call& call, int32_t activation_code) {
  const Activation activation{activation_code};
  Require(activation >= Activation::kNone && activation <= Activation::kLast, "unknown activation ",
          activation_code);
  const Rows rows = call.InputRows();
  const int64_t columns = call.ResultSize(0, 1);
  const Product product = DenseProduct(call, rows, columns);
  const float* const residual = call.Floats("the residual", {rows.count, columns}, true);
  Dense(rows, product, activation, residual, call.FloatResult(0, {rows.count, columns}),
        call.backend(), call);
  call.AddToProfile();
}

void HandleLookUp(Call& call, int32_t entries) {
  const int64_t count = call.ResultSize(0, 0), depth = call.ResultSize(0, 1);
  const int32_t* const ids = call.Ints("the ids", {count});
  const Product table = call.ProductOperands({depth, entries, 1}, Panels::kAny);
  Require(!table.weights.floats, "a look-up needs integer weights");
  LookUp(table, ids, count, call.FloatResult(0, {count, depth}), call);
}

bool Flag(const ffi::Dictionary& attributes, const char* name, bool is_optional = false) {
  if (is_optional && !attributes.contains(name)) return false;
  const auto flag = attributes.get<bool>(name);
  Require(flag.has_value(), "the attribute '", name, "' must be a bool");
  return *flag;
}

// x and y are [batch, time, features]. With `time_major` they are laid out with time outermost.
template <Cell kCell>
void HandleRecurrent(Call& call, const ffi::Dictionary& attributes) {
  const ffi::AnyBuffer x = call.Operand("x", 3);
  Require(x.element_type() == ffi::DataType::F32, "x must be float32");
  Recurrence r{};
  r.cell = kCell;
  r.batch = x.dimensions()[0];
  r.steps = x.dimensions()[1];
  r.units = call.ResultSize(0, 2);
  r.time_major = Flag(attributes, "time_major");
  r.reverse = Flag(attributes, "reverse");
  r.keep_order = Flag(attributes, "keep_order");
  r.resets_first = kCell == Cell::kGru && Flag(attributes, "resets_first", true);
  r.update_writes = kCell == Cell::kGru && Flag(attributes, "update_writes", true);
  r.x = static_cast<const float*>(x.untyped_data());
  if (Flag(attributes, "masked", true)) {
    r.mask = call.Ints("the mask", {r.batch, r.steps});
  } else {
    r.lengths = call.Ints("the lengths", {r.batch}, true);
  }
  r.input = call.ProductOperands({x.dimensions()[2], r.units, GateCount(kCell)});
  r.hidden = call.ProductOperands({r.units, r.units, GateCount(kCell)});
  r.y = call.FloatResult(0, {r.batch, r.steps, r.units});
  if (kCell == Cell::kLstm) {
    r.initial_c = call.Floats("c", {r.batch, r.units});
    r.final_c = call.FloatResult(1, {r.batch, r.units});
  }
  r.initial_h = call.Floats("h", {r.batch, r.units});
  r.final_h = call.FloatResult(kCell == Cell::kLstm ? 2 : 1, {r.batch, r.units});
  Recur(r, call.backend(), call);
  call.AddToProfile();
}

// Some attributes are optional, and XLA then wants all of them read from a dictionary.
template <Cell kCell>
ffi::Error GuardedRecurrent(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                            ffi::RemainingRets results, ffi::Dictionary attributes) {
  const auto backend = attributes.get<int32_t>("backend");
  if (!backend.has_value()) return backend.error();
  return Guarded<HandleRecurrent<kCell>>(pool, operands, results, *backend, attributes);
}

auto BindRecurrent() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

// Does nothing: its result is its operand, in place. The call only keeps XLA from merging the work
// on either side.
void HandleHold(Call&) {}

void HandleThreads(Call& call) { *call.IntResult(0, {}) = call.PoolThreads(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Matmul, Guarded<HandleMatmul>, BindCall());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Dense, (Guarded<HandleDense, int32_t>),
                              BindCall().Attr<int32_t>("activation"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8LookUp, (Guarded<HandleLookUp, int32_t>),
                              BindCall().Attr<int32_t>("entries"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Lstm, GuardedRecurrent<Cell::kLstm>, BindRecurrent());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Gru, GuardedRecurrent<Cell::kGru>, BindRecurrent());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Hold, Guarded<HandleHold>, BindCall());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Threads, Guarded<HandleThreads>, BindCall());

}  // namespace jaxint8
