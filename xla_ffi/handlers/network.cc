// The program is a count of inputs, and then the fields of each step in the order that they are
// read here. The operands are the inputs, [images, size], and then those of each step.
// jaxint8/_ops/network.py writes it.
#include "operators/network.h"

#include <cmath>
#include <cstring>

#include "handlers/call.h"
#include "handlers/handlers.h"

namespace jaxint8 {
namespace {

using Source = NetworkStep::Source;
enum Gives : int32_t { kNothing, kFloats, kSums };

NetworkStep ReadStep(Numbers& program) {
  NetworkStep step;
  step.source = Source{program.Int()};
  for (int32_t* array : {&step.input, &step.gates, &step.residual}) *array = program.Int();
  for (int64_t* count : {&step.channels, &step.features, &step.groups}) *count = program.Int();
  step.residual_last = program.Int();
  step.activation = Activation{program.Int()};
  step.low = program.Float();
  step.high = program.Float();
  step.window.edge = Edge{program.Int()};
  for (WindowAxis& axis : step.window.axes) {
    axis = {program.Int(), program.Int(), program.Int(), program.Int(),
            program.Int(), program.Int(), program.Int()};
  }
  return step;
}

void ReadProduct(Call& call, NetworkStep& step) {
  const bool depthwise = step.source == Source::kDepthwise;
  if (depthwise || step.source == Source::kConvolution) {
    const int64_t depth = step.window.Taps() * (depthwise ? 1 : step.channels / step.groups);
    Require(depth < INT32_MAX, "a window has too many values");
    step.product = call.ProductOperands({depth, step.features, 1}, step.channels,
                                        depthwise ? Panels::kDepthwise : Panels::kForThisCpu);
    const ffi::AnyBuffer usual = call.Next("the usual range");
    Require(usual.element_type() == ffi::DataType::F32 && usual.size_bytes() <= sizeof(UsualRange),
            "the usual range must be at most 4 float32 numbers");
    if (usual.size_bytes()) {
      std::memcpy(&step.usual_range.emplace(), usual.untyped_data(), usual.size_bytes());
    }
  }
}

// Folds the operations on each channel into factors and shifts. XLA would run a small program for
// each layer, which costs a tenth of the time of one image.
std::vector<float> ReadAffine(Call& call, Numbers& program, int64_t features) {
  enum Operation : int32_t { kAdd, kSubtract, kMultiply, kDivide, kDivideByRoot };
  std::vector<float> affine;
  for (int32_t left = program.Int(); left > 0; --left) {
    if (affine.empty()) affine.assign(features, 1), affine.resize(2 * features);
    const int32_t operation = program.Int();
    const float number = program.Float();
    const float* const vector = call.Floats("a value for each channel", {features}, true);
    Require(operation >= kAdd && operation <= kDivideByRoot, "no operation ", operation);
    float *const factors = affine.data(), *const shifts = factors + features;
    // One loop for each operation, so that each vectorizes.
    const auto each = [&](const auto& body) {
      for (int64_t n = 0; n < features; ++n) body(n, vector ? vector[n] + number : number);
    };
    const auto scale = [&](int64_t n, float factor) { factors[n] *= factor, shifts[n] *= factor; };
    switch (operation) {
      case kAdd: each([&](int64_t n, float x) { shifts[n] += x; }); break;
      case kSubtract: each([&](int64_t n, float x) { shifts[n] -= x; }); break;
      case kMultiply: each(scale); break;
      case kDivide: each([&](int64_t n, float x) { scale(n, 1 / x); }); break;
      default: each([&](int64_t n, float x) { scale(n, 1 / std::sqrt(x)); });
    }
  }
  return affine;
}

void HandleNetwork(Call& call, ffi::Span<const int32_t> numbers) {
  Numbers program(numbers);
  Network network{call.ResultSize(0, 0), {}, {}};
  for (int32_t left = program.Int(); left > 0; --left) {
    const ffi::AnyBuffer x = call.Operand("an input", 2);
    Require(x.element_type() == ffi::DataType::F32 && x.dimensions()[0] == network.images,
            "an input must be float32, with a row for each image");
    network.inputs.push_back({static_cast<const float*>(x.untyped_data()), x.dimensions()[1]});
  }
  std::vector<std::vector<float>> affines;
  for (size_t results = 0; !program.empty();) {
    NetworkStep& step = AddStep(network, ReadStep(program));
    ReadProduct(call, step);
    affines.push_back(ReadAffine(call, program, step.features));
    if (!affines.back().empty()) step.affine = affines.back().data();
    const int32_t gives = program.Int();
    step.gives_sums = gives == kSums;
    if (step.gives_sums) {
      Require(step.IsInt8() && step.product.range && program.empty(),
              "only a last step in INT8, with a range, gives sums");
      step.result =
          reinterpret_cast<float*>(call.IntResult(results++, {network.images, step.Size()}));
    } else if (gives == kFloats) {
      step.result = call.FloatResult(results++, {network.images, step.Size()});
    }
  }
  RunNetwork(network, call.backend(), call);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Network, (Guarded<HandleNetwork, ffi::Span<const int32_t>>),
                              BindCall().Attr<ffi::Span<const int32_t>>("program"));

}  // namespace jaxint8
