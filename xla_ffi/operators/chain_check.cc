#include "base/require.h"
#include "operators/chain.h"

namespace jaxint8 {

void CheckStep(const Chain& chain, const Step& step) {
  using Kind = Slot::Kind;
  const auto slot = [&](int32_t index) -> const Slot& {
    Require(index >= 0 && index < static_cast<int64_t>(chain.slots.size()), "no slot ", index);
    return chain.slots[index];
  };
  const auto is_whole = [](const Slot& s) { return s.kind != Kind::kPassing; };
  const auto has_rows = [](const Slot& s) {
    return s.kind != Kind::kShared && s.kind != Kind::kConstant;
  };
  const Slot &out = slot(step.out), &a = slot(step.a);
  bool fits = has_rows(out) && out.kind != Kind::kInput && step.activation >= Activation::kNone &&
              step.activation <= Activation::kLast;
  if (step.product != Step::kAbsent) {
    fits &= is_whole(out) && is_whole(a) && has_rows(a);
    if (step.b != Step::kAbsent) {
      fits &= is_whole(slot(step.b)) && has_rows(slot(step.b)) && slot(step.b).width == out.width;
    }
  } else if (step.operation >= RowOperation::kAdd && step.operation < RowOperation::kCopy) {
    const int64_t least = std::min(a.width, slot(step.b).width);
    fits &= std::max(a.width, slot(step.b).width) == out.width && step.offset == 0 &&
            (least == 1 || least == out.width);
  } else if (step.operation == RowOperation::kSum) {
    fits &= out.width == 1 && step.offset == 0 && step.b == Step::kAbsent;
  } else {
    fits &= step.operation >= RowOperation::kCopy && step.operation <= RowOperation::kActivate &&
            step.offset >= 0 && step.offset + out.width <= a.width && step.b == Step::kAbsent;
  }
  Require(fits, "a step of the chain does not fit its slots");
}

}  // namespace jaxint8
