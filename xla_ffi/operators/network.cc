#include "operators/network.h"

#include <cmath>
#include <memory>

#include "base/pages.h"
#include "base/profile.h"
#include "gemm/machine.h"
#include "operators/network_plan.h"
#include "operators/network_step.h"

namespace jaxint8 {
namespace {

// Small images go through the steps together, until they have about this many pixels.
constexpr int64_t kPixelsAtOnce = 384;
constexpr int64_t kWarySteps = 4;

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
        extents_(plan.steps.size()),
        declined_(plan.steps.size()) {
    PreferHugePages(memory_.data(), plan.bytes);
  }

  void Run(double* seconds) {
    Stopwatch stopwatch;
    for (size_t at = 0; at < plan_.steps.size(); ++at) {
      Compute(at);
      declined_[at].reset();
      seconds[at] += stopwatch.Lap();
    }
  }

 private:
  using Floats = std::shared_ptr<const Scratch<float>>;

  float* Made(size_t at) const {
    const NetworkStep& step = network_.steps[at];
    if (step.result) return step.result + image_ * step.Size();
    const int64_t place = plan_.steps[at].floats;
    return place == kNowhere ? nullptr : reinterpret_cast<float*>(&memory_[place]);
  }

  const float* Array(int32_t array) const {
    if (array == NetworkStep::kAbsent) return nullptr;
    if (const int64_t inputs = network_.inputs.size(); array >= inputs) return Made(array - inputs);
    return network_.inputs[array].data + image_ * network_.inputs[array].size;
  }

  // Where the reader's codes go, on its static or its usual range.
  CodeOutput Codes(size_t reader) const {
    const NetworkStep& step = network_.steps[reader];
    scales_[reader] = step.product.range
                          ? kernels_.scale_of_fixed_range(step.product.range)
                          : kernels_.scale_of_range(step.usual_range->low, step.usual_range->high);
    extents_[reader] = {};
    return {&memory_[plan_.steps[reader].codes], step.Smoothing(), scales_[reader],
            ReadsInDepthOrder(step), &extents_[reader]};
  }

  bool AcceptsCodes(size_t reader) const {
    const NetworkStep& step = network_.steps[reader];
    if (std::isnan(extents_[reader].fault)) return false;
    const ImageCodes image{&memory_[plan_.steps[reader].codes], step.window.Inputs(), step.channels,
                           scales_[reader], extents_[reader]};
    return step.product.range || Suits(*step.usual_range, image);
  }

  StepArrays ArraysOf(size_t at) const {
    const NetworkStep& step = network_.steps[at];
    const PlannedStep& planned = plan_.steps[at];
    StepArrays arrays{nullptr, {}, nullptr, Array(step.residual), Array(step.gates), Made(at)};
    if (planned.quantizes) {
      QuantizePixels(Array(step.input), step.window.Inputs(), step.channels, Codes(at), team_);
    }
    if (declined_[at]) {
      arrays.floats = declined_[at]->data();
    } else if (!step.TakesCodes() || (planned.quantizes && !AcceptsCodes(at))) {
      arrays.floats = Array(step.input);
    } else {
      arrays.codes = &memory_[planned.codes];
      arrays.scale = scales_[at];
    }
    return arrays;
  }

  void Compute(size_t at) {
    const NetworkStep& step = network_.steps[at];
    const std::vector<int32_t>& readers = plan_.steps[at].readers;
    StepArrays arrays = ArraysOf(at);
    Floats kept;
    const auto keep = [&] {
      kept = std::make_shared<const Scratch<float>>(step.Size());
      return kept->data();
    };
    // An image that was unusual a moment ago is likely to be so again. Its floats cost far less
    // than running the step twice.
    wary_steps_ = step.TakesCodes() && !arrays.codes ? kWarySteps : wary_steps_ - 1;
    if (wary_steps_ > 0 && !arrays.out && !readers.empty()) arrays.out = keep();
    outputs_.clear();
    for (const int32_t reader : readers) outputs_.push_back(Codes(reader));
    RunStep(step, arrays, outputs_, backend_, team_);

    for (const int32_t reader : readers) {
      if (AcceptsCodes(reader)) continue;
      if (!kept && arrays.out) {
        std::copy_n(arrays.out, step.Size(), keep());  // The plan may reuse their place too soon.
      } else if (!kept) {
        arrays.out = keep();
        RunStep(step, arrays, {}, backend_, team_);
      }
      declined_[reader] = kept;
    }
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
  std::vector<Floats> declined_;  // The input of each step that did not accept its codes.
  std::vector<CodeOutput> outputs_;
  int64_t wary_steps_ = 0;
};

int ThreadsFor(const Network& network, int available) {
  std::vector<ProductShape> shapes;
  for (const NetworkStep& step : network.steps) {
    const int64_t depth = std::max(step.product.weights.depth, step.window.Taps());
    shapes.push_back({network.images * step.window.Outputs(), depth, step.features});
  }
  return ChooseChainSplit(Backend::kNative, shapes, available).threads;
}

// How many images can be taken as one, with a new outer axis. That changes no result unless a step
// has something that belongs to a whole image.
int64_t ImagesAtOnce(const Network& network) {
  int64_t pixels = 1;
  for (const NetworkStep& step : network.steps) {
    const WindowAxis& outer = step.window.axes[0];
    const bool is_idle = outer.size * outer.outputs * outer.taps * outer.stride == 1 &&
                         outer.input_dilation == 1 && outer.before == 0;
    if (!is_idle || step.TakesCodes() || step.gates != NetworkStep::kAbsent) return 1;
    pixels = std::max({pixels, step.window.Inputs(), step.window.Outputs()});
  }
  return std::clamp<int64_t>(kPixelsAtOnce / pixels, 1, network.images);
}

// The network on `groups` groups of `size` images each, from the image `first`.
Network Grouped(Network network, int64_t first, int64_t groups, int64_t size) {
  network.images = groups;
  for (NetworkInput& input : network.inputs) {
    input = {input.data + first * input.size, size * input.size};
  }
  for (NetworkStep& step : network.steps) {
    if (step.result) step.result += first * step.Size();
    step.window.axes[0].size = step.window.axes[0].outputs = size;
  }
  return network;
}

// `seconds` has an entry for each step of each member.
void RunImages(const Network& network, Backend backend, Team& team, double* seconds) {
  const NetworkPlan plan = PlanNetwork(network);
  // Threads that have images of their own never meet. They share the steps of those left over.
  const int64_t whole = network.images / team.size() * team.size();
  team.Run(whole, [&](int64_t image, int member) {
    Team alone;
    ImageRun(network, plan, image, backend, alone).Run(seconds + member * network.steps.size());
  });
  for (int64_t image = whole; image < network.images; ++image) {
    ImageRun(network, plan, image, backend, team).Run(seconds);
  }
}

}  // namespace

void RunNetwork(const Network& network, Backend backend, Pool& pool) {
  if (network.images == 0 || network.steps.empty()) return;
  Stopwatch stopwatch;
  backend = ForColdWeights(backend);
  Team team(pool, ThreadsFor(network, pool.Threads()));
  for (const NetworkStep& step : network.steps) {
    if (step.result) PreferHugePages(step.result, network.images * step.Size() * sizeof(float));
  }
  const size_t steps = network.steps.size();
  std::vector<double> seconds(team.size() * steps);
  if (const int64_t size = ImagesAtOnce(network); size > 1) {
    const int64_t groups = network.images / size, rest = network.images % size;
    RunImages(Grouped(network, 0, groups, size), backend, team, seconds.data());
    if (rest) RunImages(Grouped(network, groups * size, 1, rest), backend, team, seconds.data());
  } else {
    RunImages(network, backend, team, seconds.data());
  }
  ShareOutInProfile(stopwatch.Lap(), seconds, [&](size_t part) {
    const Weights& weights = network.steps[part % steps].product.weights;
    return weights.depth ? ProfileKey(weights) : "pixels";
  });
}

}  // namespace jaxint8
