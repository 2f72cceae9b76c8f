// The program is a count of slots, each slot's kind and width (or a constant's bits), and then each
// step's operation (-1 for a product), activation, out, a, b and offset. The operands are those of
// the slots and then those of the products, in order. A product's offset, unless it is 0, is one
// more than the shared slot that is added to its bias.
#include "operators/chain.h"

#include <algorithm>
#include <functional>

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

// `sum` holds the result, where the product has a bias of its own.
const float* ShiftedBias(const Chain& chain, const Step& step, std::vector<float>& sum) {
  const int64_t index = step.offset - 1, width = chain.slots[step.out].width;
  Require(index >= 0 && index < static_cast<int64_t>(chain.slots.size()), "no slot ", index);
  const Slot& shift = chain.slots[index];
  Require(shift.kind == Slot::Kind::kShared && shift.width == width, "a bias does not fit");
  const float* const bias = chain.products[step.product].bias;
  if (!bias) return shift.data;
  sum.resize(width);
  std::transform(bias, bias + width, shift.data, sum.begin(), std::plus<>());
  return sum.data();
}

void HandleChain(Call& call, ffi::Span<const int32_t> numbers) {
  Numbers program(numbers);
  Chain chain{call.ResultSize(0, 0), {}, {}, {}};
  std::vector<std::vector<float>> biases;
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
    if (step.offset) chain.products.back().bias = ShiftedBias(chain, step, biases.emplace_back());
  }
  Require(!chain.products.empty(), "a chain needs a product");
  int64_t bytes = 0;
  for (const Product& own : chain.products) bytes += own.weights.depth * own.weights.columns;
  for (Product& own : chain.products) own.weights.cold = !StaysInL2({chain.rows, 1, bytes});
  RunChain(chain, call.backend(), call);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Chain, (Guarded<HandleChain, ffi::Span<const int32_t>>),
                              BindCall().Attr<ffi::Span<const int32_t>>("program"));

}  // namespace jaxint8
