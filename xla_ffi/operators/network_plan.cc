#include "operators/network_plan.h"

#include "base/require.h"

namespace jaxint8 {
namespace {

using Source = NetworkStep::Source;
constexpr int32_t kAbsent = NetworkStep::kAbsent;

// Hands out the lowest gap that fits, so that steps keep to memory that is already in cache.
class Arena {
 public:
  int64_t Take(int64_t bytes) {
    bytes = RoundUp(bytes + kRowSlack, 64);
    int64_t begin = 0;
    auto next = taken_.begin();
    for (; next != taken_.end() && next->first - begin < bytes; ++next) begin = next->second;
    taken_.insert(next, {begin, begin + bytes});
    size_ = std::max(size_, begin + bytes);
    return begin;
  }

  void Free(int64_t place) {
    const auto is_there = [&](const auto& span) { return span.first == place; };
    taken_.erase(std::remove_if(taken_.begin(), taken_.end(), is_there), taken_.end());
  }

  int64_t size() const { return size_; }

 private:
  std::vector<std::pair<int64_t, int64_t>> taken_;
  int64_t size_ = 0;
};

// The steps whose floats this one reads. The network's inputs come out negative.
std::array<int64_t, 3> FloatsRead(const Network& network, const NetworkStep& step, bool quantizes) {
  const int64_t inputs = network.inputs.size();
  return {step.TakesCodes() && !quantizes ? -1 : step.input - inputs, step.residual - inputs,
          step.gates - inputs};
}

}  // namespace

NetworkStep& AddStep(Network& network, const NetworkStep& step) {
  const auto size_of = [&](int32_t array) {
    const int64_t inputs = network.inputs.size();
    Require(array >= 0 && array - inputs < static_cast<int64_t>(network.steps.size()), "no array ",
            array);
    return array < inputs ? network.inputs[array].size : network.steps[array - inputs].Size();
  };
  step.window.Check();
  const bool mixes = step.source == Source::kConvolution;
  Require(step.source >= Source::kPixels && step.source <= Source::kSum &&
              std::min({step.channels, step.features, step.groups}) > 0 &&
              step.channels % step.groups == 0 && step.features % step.groups == 0 &&
              (mixes || (step.features == step.channels && step.groups == 1)) &&
              (step.source != Source::kPixels || step.window.IsPointwise()) &&
              size_of(step.input) == step.window.Inputs() * step.channels &&
              (step.residual == kAbsent || size_of(step.residual) == step.Size()) &&
              (step.gates == kAbsent || size_of(step.gates) == step.features) &&
              step.activation >= Activation::kNone && step.activation <= Activation::kLast,
          "a step of the network does not fit its arrays");
  if (1.0 * step.window.Outputs() * step.features > 1e15) throw std::bad_alloc();
  return network.steps.emplace_back(step);
}

NetworkPlan PlanNetwork(const Network& network) {
  const std::vector<NetworkStep>& steps = network.steps;
  std::vector<PlannedStep> planned(steps.size());
  std::vector<size_t> last_read(steps.size(), 0);
  for (size_t at = 0; at < steps.size(); ++at) {
    if (steps[at].TakesCodes()) {
      const int64_t maker = steps[at].input - static_cast<int64_t>(network.inputs.size());
      planned[at].quantizes = maker < 0 || steps[maker].features != steps[at].channels;
      if (!planned[at].quantizes) planned[maker].readers.push_back(at);
    }
    for (const int64_t maker : FloatsRead(network, steps[at], planned[at].quantizes)) {
      if (maker >= 0) last_read[maker] = at;
    }
  }

  Arena arena;
  for (size_t at = 0; at < steps.size(); ++at) {
    const NetworkStep& step = steps[at];
    PlannedStep& own = planned[at];
    if (own.quantizes) own.codes = arena.Take(step.window.Inputs() * step.channels);
    for (const int32_t reader : own.readers) planned[reader].codes = arena.Take(step.Size());
    const auto read = FloatsRead(network, step, own.quantizes);
    const auto ends_here = [&](int64_t maker) {
      return maker >= 0 && last_read[maker] == at && planned[maker].floats != kNowhere;
    };
    if (last_read[at] > at && !step.result) {
      const bool in_place = ends_here(read[1]) && read[1] != read[0] && read[1] != read[2];
      own.floats = in_place ? planned[read[1]].floats : arena.Take(step.Size() * sizeof(float));
    }
    arena.Free(own.codes);
    for (const int64_t maker : read) {
      if (ends_here(maker) && planned[maker].floats != own.floats)
        arena.Free(planned[maker].floats);
    }
    if (last_read[at] <= at) arena.Free(own.floats);
  }
  return {planned, arena.size()};
}

}  // namespace jaxint8
