// The handler of fused programs, which passes XLA's buffers to program/read.h.
#include "handlers/call.h"
#include "handlers/handlers.h"
#include "program/read.h"

namespace jaxint8 {
namespace {

std::optional<Type> TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::F32: return Type::kFloat32;
    case ffi::DataType::BF16: return Type::kBfloat16;
    case ffi::DataType::F16: return Type::kFloat16;
    case ffi::DataType::S32: return Type::kSums;
    default: return std::nullopt;
  }
}

Argument ArrayOf(const ffi::AnyBuffer& buffer) {
  const auto sizes = buffer.dimensions();
  const int64_t rank = sizes.size();
  return {buffer.untyped_data(), TypeOf(buffer.element_type()), rank, rank ? sizes.front() : 1,
          rank ? sizes.back() : 1};
}

class CallArguments final : public Arguments {
 public:
  explicit CallArguments(Call& call) : call_(call) {}

  Argument NextArray(const char* name) override { return ArrayOf(call_.Next(name)); }
  Argument Result(int64_t number) override { return ArrayOf(call_.Result(number)); }
  Product NextProduct(WeightShape shape, bool depthwise) override {
    return call_.ProductOperands(shape, depthwise ? Panels::kDepthwise : Panels::kForThisCpu);
  }

 private:
  Call& call_;
};

void HandleProgram(Call& call, ffi::Span<const int32_t> numbers) {
  CallArguments arguments(call);
  ReadAndRunProgram({numbers.begin(), numbers.end()}, arguments, call.backend(), call);
}

// Rejects the calls that earlier releases exported and this one cannot read.
ffi::Error HandleRetired(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return ffi::Error::InvalidArgument(
      "jaxint8: this program was exported by an earlier release. Load its model with jaxint8.load, "
      "and "
      "export it again.");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Program, (Guarded<HandleProgram, ffi::Span<const int32_t>>),
                              BindCall().Attr<ffi::Span<const int32_t>>("program"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Retired, HandleRetired,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace jaxint8
