// The program is a count of slots, each slot's kind and width (or a constant's bits), and then each
// step's operation (-1 for a product), activation, out, a, b and offset. The operands are those of
// the slots and then those of the products, in order.
#include "operators/chain.h"

#include "handlers/call.h"
#include "handlers/handlers.h"

namespace jaxint8 {
namespace {

Slot ReadSlot(Call& call, Numbers& program, int64_t rows, size_t& results) {
  using Kind = Slot::Kind;
  Slot slot{Kind{program.Int()}, 1};
  if (slot.kind == Kind::kConstant) {
    slot.constant = program.Float();
    return slot;
  }
  slot.width = program.Int();
  Require(slot.width > 0 && slot.kind >= Kind::kInput && slot.kind <= Kind::kPassing, "a bad slot");
  if (slot.kind == Kind::kOutput) slot.data = call.FloatResult(results++, {rows, slot.width});
  if (slot.kind == Kind::kInput) {
    slot.data = const_cast<float*>(call.Floats("an input", {rows, slot.width}));
  }
  if (slot.kind == Kind::kShared) {
    slot.data = const_cast<float*>(call.Floats("a shared input", {slot.width}));
  }
  return slot;
}

void HandleChain(Call& call, ffi::Span<const int32_t> numbers) {
  Numbers program(numbers);
  Chain chain{call.ResultSize(0, 0), {}, {}, {}};
  size_t results = 0;
  for (int32_t left = program.Int(); left > 0; --left) {
    chain.slots.push_back(ReadSlot(call, program, chain.rows, results));
  }
  while (!program.empty()) {
    const int32_t operation = program.Int();
    const int32_t product = operation < 0 ? chain.products.size() : Step::kAbsent;
    const Step step{product,       RowOperation{operation}, Activation{program.Int()},
                    program.Int(), program.Int(),           program.Int(),
                    program.Int()};
    CheckStep(chain, step);
    chain.steps.push_back(step);
    if (product == Step::kAbsent) continue;
    chain.products.push_back(
        call.ProductOperands({chain.slots[step.a].width, chain.slots[step.out].width, 1}));
    Require(!chain.products.back().weights.floats, "a chain needs INT8 weights");
  }
  Require(!chain.products.empty(), "a chain needs a product");
  RunChain(chain, call.backend(), call);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Chain, (Guarded<HandleChain, ffi::Span<const int32_t>>),
                              BindCall().Attr<ffi::Span<const int32_t>>("program"));

}  // namespace jaxint8
