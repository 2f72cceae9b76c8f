// Networks on fenced buffers, against scalar arithmetic and against their steps alone.
#include <deque>

#include "fixtures.h"
#include "operators/network.h"

namespace jaxint8 {
namespace {

using Source = NetworkStep::Source;
using Sizes = std::array<int64_t, 3>;

// Owns what its steps point to.
struct RandomSteps {
  NetworkStep Next(Sizes sizes, int64_t channels, bool keeps_shape) {
    NetworkStep step;
    step.source = Source(Between(0, 1) ? 1 : Between(0, 4));
    step.channels = step.features = channels;
    step.window.edge = Edge(Between(0, 3) ? 0 : Between(1, 2));
    for (int i = 0; i < 3; ++i) {
      WindowAxis& axis = step.window.axes[i];
      axis.size = axis.outputs = sizes[i];
      if (step.source == Source::kPixels || sizes[i] == 1 || Between(0, 4) == 0) continue;
      axis.taps = Between(1, 4), axis.dilation = Between(1, 2), axis.before = Between(-1, 3);
      if (!keeps_shape) axis.stride = Between(1, 3), axis.outputs = Between(1, sizes[i] + 2);
      if (step.window.edge == Edge::kZeros && Between(0, 5) == 0) axis.input_dilation = 2;
    }
    if (step.source == Source::kMaximum) step.low = -1;  // A window may be all padding.
    if (step.source == Source::kConvolution) {
      step.groups = channels % 2 || Between(0, 2) ? 1 : 2;
      if (!keeps_shape)
        step.features = step.groups * (Between(0, 1) ? Between(1, 90) : 16 * Between(1, 5));
    }
    const bool depthwise = step.source == Source::kDepthwise;
    layer = nullptr;
    if (depthwise || step.source == Source::kConvolution) {
      const int64_t depth = step.window.Taps() * (depthwise ? 1 : channels / step.groups);
      layer = &layers.emplace_back(WeightShape{depth, step.features, 1},
                                   Kind(Between(0, 1) ? 0 : Between(0, 3)), depthwise);
      step.product = layer->product;
    }
    return step;
  }

  std::deque<Layer> layers;
  const Layer* layer = nullptr;  // Of the last step.
};

Sizes RandomSizes() {
  return {Between(0, 5) ? 1 : 3, Between(0, 3) ? Between(2, 12) : 1, Between(2, 25)};
}
int64_t RandomChannels() { return Between(0, 1) ? Between(1, 20) : 8 * Between(1, 10); }

int64_t InputAt(const WindowAxis& axis, Edge edge, int64_t output, int64_t tap) {
  int64_t at = output * axis.stride + tap * axis.dilation - axis.before;
  if (at % axis.input_dilation) return -1;
  at /= axis.input_dilation;
  while (at < 0 || at >= axis.size) {
    if (edge == Edge::kZeros) return -1;
    at = edge == Edge::kWrap ? at + (at < 0 ? axis.size : -axis.size)
         : at < 0            ? -at
                             : 2 * axis.size - 2 - at;
  }
  return at;
}

double Expected(const NetworkStep& step, const Layer* layer, const float* image, int64_t output,
                int64_t n) {
  const int64_t count = step.source == Source::kConvolution ? step.channels / step.groups : 1;
  const int64_t first =
      step.source == Source::kConvolution ? n / (step.features / step.groups) * count : n;
  std::vector<float> window;
  double most = step.low, sum = 0;
  for (int64_t tap = 0; tap < step.window.Taps(); ++tap) {
    int64_t pixel = 0, stride = 1, taps = tap, outputs = output;
    for (int i = 2; i >= 0 && pixel >= 0; --i) {
      const WindowAxis& axis = step.window.axes[i];
      const int64_t at = InputAt(axis, step.window.edge, outputs % axis.outputs, taps % axis.taps);
      pixel = at < 0 ? -1 : pixel + at * stride;
      stride *= axis.size, taps /= axis.taps, outputs /= axis.outputs;
    }
    for (int64_t c = 0; c < count; ++c)
      window.push_back(pixel < 0 ? 0 : image[pixel * step.channels + first + c]);
    if (pixel >= 0) most = std::max<double>(most, window.back());
    sum += window.back();
  }
  return layer ? layer->Apply(window.data(), n) : step.source == Source::kMaximum ? most : sum;
}

void AStepMatchesScalarArithmetic(Backend backend, Pool& pool) {
  const float range[] = {-100 / 64.0f, 155 / 64.0f};
  for (int round = 0; round < 200; ++round) {
    std::snprintf(current_case, sizeof current_case, "step %d", round);
    RandomSteps steps;
    NetworkStep step = steps.Next(RandomSizes(), RandomChannels(), false);
    const int64_t images = Between(1, 4), size = step.window.Inputs() * step.channels;
    const auto x = Random<float>(images * size, -100, 155, 1 / 64.0f);
    Buffer<float> y(images * step.Size());
    const bool by_window = Between(0, 1);
    if (!by_window) step.product.range = range;
    step.result = y.data();
    Network network{images, {{x.data(), size}}, {}};
    AddStep(network, step);
    RunNetwork(network, backend, pool);
    for (size_t at = 0; at < y.size(); at += Between(1, 1 + y.size() / 100)) {
      const double expected = Expected(step, steps.layer, &x[at / step.Size() * size],
                                       at % step.Size() / step.features, at % step.features);
      // These inputs lie on the static range's grid. On a window's own, each moves by half a step.
      double rounding = 0;
      for (int64_t k = 0; by_window && k < step.product.weights.depth; ++k) {
        rounding += std::abs(steps.layer->Weight(k, at % step.features)) / 128;
      }
      CHECK(std::abs(y[at] - expected) < 1e-4 * (1 + std::abs(expected)) + rounding);
    }
  }
}

void ANetworkMatchesItsStepsAlone(Backend backend, Pool& pool) {
  const UsualRange usual_ranges[] = {
      {-0.1f, 0.1f, 0, 0}, {-2, 2, 0, 0}, {-5, 5, 0.01f, 0.1f}, {-99, 99, 9, 0}};
  int inexact = 0;
  for (int round = 0; round < 40; ++round) {
    std::snprintf(current_case, sizeof current_case, "network %d", round);
    const Sizes sizes = RandomSizes();
    const int64_t channels = RandomChannels(), images = Between(1, 4);
    const int64_t size = sizes[0] * sizes[1] * sizes[2] * channels;
    const auto factors = Random<float>(2 * channels, 5, 15, 0.1f);
    RandomSteps steps;
    std::deque<Buffer<float>> arrays{Random<float>(images * size, -99, 99, 0.02f)};
    Network whole{images, {{arrays[0].data(), size}}, {}};
    for (int32_t made = 1; made < 9; ++made) {
      NetworkStep step = steps.Next(sizes, channels, true);
      step.input = Between(0, 2) ? made - 1 : Between(0, made - 1);
      step.residual = Between(0, 1) ? Between(0, made - 1) : NetworkStep::kAbsent;
      step.residual_last = Between(0, 1);
      step.activation =
          Activation(Between(0, 1) || step.source == Source::kMaximum ? 0 : Between(1, 7));
      if (Between(0, 1)) step.affine = step.product.smoothing = factors.data();
      if (Between(0, 3)) step.usual_range = usual_ranges[Between(0, 3)];
      AddStep(whole, step);

      Network alone{images, {}, {}};
      for (const auto& array : arrays) alone.inputs.push_back({array.data(), size});
      AddStep(alone, step).result = arrays.emplace_back(images * size).data();
      RunNetwork(alone, backend, pool);
    }
    Buffer<float> y(images * size);
    whole.steps.back().result = y.data();
    RunNetwork(whole, backend, pool);
    inexact += y != arrays.back();
    for (size_t i = 0; i < y.size(); ++i) CHECK(std::abs(y[i] - arrays.back()[i]) < 0.05f);
  }
  // A network joins two steps' factors, whose rounding now and then moves a code by one.
  CHECK(inexact <= 2);
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  CHECK(ThisMachine().kernels != nullptr);
  ThreadPool pool(3);
  for (const Backend backend : Backends()) {
    AStepMatchesScalarArithmetic(backend, pool);
    ANetworkMatchesItsStepsAlone(backend, pool);
  }
  std::printf("ok: networks on %s\n", ThisMachine().kernels->name);
}
