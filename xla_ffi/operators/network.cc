#include "operators/network.h"

#include <cmath>

#include "base/pages.h"
#include "base/profile.h"
#include "gemm/machine.h"
#include "operators/network_plan.h"
#include "operators/network_step.h"

namespace jaxint8 {
namespace {

// An image with less than this share of the usual range gets its own.
// jaxint8/_numerics/activations.py has the same rule.
constexpr float kLeastUse = 0.25f;

bool Suits(const float* usual, Extent extent) {
  const float low = std::min(usual[0], 0.0f), high = std::max(usual[1], 0.0f);
  return extent.low >= low && extent.high <= high &&
         extent.high - extent.low >= kLeastUse * (high - low);
}

// One image, taken through every step.
class ImageRun {
 public:
  ImageRun(const Network& network, const NetworkPlan& plan, int64_t image, Backend backend,
           Team& team)
      : network_(network),
        plan_(plan),
        image_(image),
        backend_(backend),
        team_(team),
        memory_(plan.bytes),
        scales_(plan.steps.size()),
        extents_(plan.steps.size()) {
    PreferHugePages(memory_.data(), plan.bytes);
  }

  void Run(double* seconds) {
    Stopwatch stopwatch;
    for (size_t at = 0; at < plan_.steps.size(); ++at) {
      if (plan_.steps[at].quantizes) QuantizeInput(at);
      Compute(at);
      seconds[at] += stopwatch.Lap();
    }
  }

 private:
  float* Made(size_t at) const {
    const NetworkStep& step = network_.steps[at];
    if (step.result) return step.result + image_ * step.Size();
    const int64_t place = plan_.steps[at].floats;
    return place == kNowhere ? nullptr : reinterpret_cast<float*>(&memory_[place]);
  }

  const float* Floats(int32_t array) const {
    if (array == NetworkStep::kAbsent) return nullptr;
    if (const int64_t inputs = network_.inputs.size(); array >= inputs) return Made(array - inputs);
    return network_.inputs[array].data + image_ * network_.inputs[array].size;
  }

  // The reader's codes on the scale that it has by now.
  CodeOutput Codes(size_t reader) const {
    const NetworkStep& step = network_.steps[reader];
    const float* const smoothing = step.product.smoothing;
    return {&memory_[plan_.steps[reader].codes], smoothing ? smoothing + step.channels : nullptr,
            scales_[reader], ReadsInDepthOrder(step), &extents_[reader]};
  }

  CodeOutput FirstTry(size_t reader) const {
    const NetworkStep& step = network_.steps[reader];
    const float* const range = step.product.range ? step.product.range : step.usual_range;
    scales_[reader] = range ? kernels_.scale_of_range(range[0], range[1]) : RowScale{1, 0};
    extents_[reader] = {};
    CodeOutput output = Codes(reader);
    if (!range) output.codes = nullptr;
    return output;
  }

  // Settles the reader's scale, and says whether its codes must be made again.
  bool NeedsSecondTry(size_t reader) const {
    const NetworkStep& step = network_.steps[reader];
    const float* const fixed = step.product.range;
    const Extent extent = extents_[reader];
    // A traced range cannot be checked beforehand, so a bad one shows as NaN.
    if (std::isnan(extent.fault) ||
        (fixed && !(fixed[1] * 0 >= fixed[0] * 0 && fixed[1] >= fixed[0]))) {
      scales_[reader].scale = NAN;
      return false;
    }
    if (fixed || (step.usual_range && Suits(step.usual_range, extent))) return false;
    scales_[reader] = kernels_.scale_of_range(extent.low, extent.high);
    return true;
  }

  void Quantize(const float* floats, size_t reader, const CodeOutput& output) const {
    const NetworkStep& step = network_.steps[reader];
    QuantizePixels(floats, step.window.Inputs(), step.channels, output, team_);
  }

  void QuantizeInput(size_t at) const {
    const float* const floats = Floats(network_.steps[at].input);
    Quantize(floats, at, FirstTry(at));
    if (NeedsSecondTry(at)) Quantize(floats, at, Codes(at));
  }

  void Compute(size_t at) {
    const NetworkStep& step = network_.steps[at];
    const PlannedStep& planned = plan_.steps[at];
    const bool takes_codes = step.TakesCodes();
    const StepArrays arrays{
        takes_codes ? static_cast<const void*>(&memory_[planned.codes]) : Floats(step.input),
        takes_codes ? scales_[at] : RowScale{}, Floats(step.residual), Floats(step.gates),
        Made(at)};
    outputs_.clear();
    for (const int32_t reader : planned.readers) outputs_.push_back(FirstTry(reader));
    RunStep(step, arrays, outputs_, backend_, team_);

    outputs_.clear();
    for (const int32_t reader : planned.readers) {
      if (!NeedsSecondTry(reader)) continue;
      arrays.out ? Quantize(arrays.out, reader, Codes(reader)) : outputs_.push_back(Codes(reader));
    }
    if (!outputs_.empty()) RunStep(step, arrays, outputs_, backend_, team_);
  }

  const Kernels& kernels_ = *ThisMachine().kernels;
  const Network& network_;
  const NetworkPlan& plan_;
  const int64_t image_;
  const Backend backend_;
  Team& team_;
  const Scratch<uint8_t> memory_;
  const Scratch<RowScale> scales_;  // Of the codes that each step reads.
  const Scratch<Extent> extents_;
  std::vector<CodeOutput> outputs_;
};

int ThreadsFor(const Network& network, int available) {
  std::vector<ProductShape> shapes;
  for (const NetworkStep& step : network.steps) {
    const int64_t depth = std::max(step.product.weights.depth, step.window.Taps());
    shapes.push_back({network.images * step.window.Outputs(), depth, step.features});
  }
  return ChooseChainSplit(Backend::kNative, shapes, available).threads;
}

}  // namespace

void RunNetwork(const Network& network, Backend backend, Pool& pool) {
  if (network.images == 0 || network.steps.empty()) return;
  Stopwatch stopwatch;
  backend = ForColdWeights(backend);
  Team team(pool, ThreadsFor(network, pool.Threads()));
  const NetworkPlan plan = PlanNetwork(network);
  for (const NetworkStep& step : network.steps) {
    if (step.result) PreferHugePages(step.result, network.images * step.Size() * sizeof(float));
  }
  const size_t steps = network.steps.size();
  std::vector<double> seconds(team.size() * steps);
  // Threads that have images of their own never meet. They share the steps of those left over.
  const int64_t whole = network.images / team.size() * team.size();
  team.Run(whole, [&](int64_t image, int member) {
    Team alone;
    ImageRun(network, plan, image, backend, alone).Run(&seconds[member * steps]);
  });
  for (int64_t image = whole; image < network.images; ++image) {
    ImageRun(network, plan, image, backend, team).Run(seconds.data());
  }
  ShareOutInProfile(stopwatch.Lap(), seconds, [&](size_t part) {
    const Weights& weights = network.steps[part % steps].product.weights;
    return weights.depth ? ProfileKey(weights) : "pixels";
  });
}

}  // namespace jaxint8
