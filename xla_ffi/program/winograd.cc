#include "program/winograd.h"

#include <cstring>
#include <utility>

#include "gemm/machine.h"
#include "program/endings.h"

namespace jaxint8 {
namespace {

constexpr int64_t kPoints = kPatchSide * kPatchSide, kOutputs = kPatchOutputs * kPatchOutputs;
// The largest Weights::column_bound for exact sums. They come out 64 times too large, which leaves
// them 26 bits.
constexpr int64_t kMostColumnBound = ((1 << 25) - 1) / 255;

// Bounds on the most patches in a block. With fewer, the weights would cost more than spilling from
// L2 does.
constexpr int64_t kFewestPatches = 32, kMostPatches = 64;
// The most patches of a full strip that are finished at once.
constexpr int64_t kMostFinishedPatches = 16;

// Transforming the codes takes as long as this many more columns, the sums as this many more
// channels, and the weights as this many more patches.
constexpr double kCodesInColumns = 6, kSumsInChannels = 12, kWeightsInPatches = 3.5;
// Threads that share a block each transform it, and wait for the codes that the others wrote.
constexpr double kSharedCodes = 3;
// The direct tile skips some padding, and hides more of its waits for memory.
constexpr double kLeastGain = 1.15;

// The window whose taps are the pixels of a patch.
Window PatchesOf(Window window) {
  for (WindowAxis* axis : {&window.axes[1], &window.axes[2]}) {
    axis->taps = kPatchSide, axis->stride = kPatchOutputs;
    axis->outputs = CeilDiv(axis->outputs, kPatchOutputs);
  }
  return window;
}

bool Suits(const Window& window, int64_t channels) {
  const auto& [depth, height, width] = window.axes;
  const auto is_plain = [](const WindowAxis& a) {
    return a.taps == 3 && a.stride == 1 && a.dilation == 1 && a.input_dilation == 1;
  };
  const bool is_flat = depth.size * depth.outputs * depth.taps == 1 && depth.before == 0;
  return is_flat && is_plain(height) && is_plain(width) && channels % 8 == 0;
}

class WinogradRun {
 public:
  WinogradRun(const Finisher& finisher, const Finisher* follower, const Frame& frame,
              const HeadInput& input, int64_t block, Team& team)
      : stage_(finisher.stage()),
        scale_(input.scale),
        team_(team),
        endings_(finisher, follower, frame, team.size()),
        window_(PatchesOf(stage_.window)),
        channels_(stage_.input->width),
        block_(block),
        stride_(block | 1),  // An even one would crowd the points into few sets of L1.
        point_values_(kPoints * stride_ * RoundUp(channels_, kPatchChannels) / 2),
        line_values_(stride_ * kPatchOutputs * kernels_.strip + 16),
        spare_values_(std::max(kPatchSide * (kPointPairs + stride_) * kernels_.strip / 2,
                               kMostFinishedPatches * kOutputs * kernels_.strip)),
        member_values_(point_values_ + kPatchSide * line_values_ + spare_values_),
        memory_(team.size() * member_values_),
        padding_(channels_ + kRowSlack),
        image_{reinterpret_cast<const char*>(input.codes), padding_.data(), channels_} {
    std::memset(padding_.data(), scale_.zero_point, channels_ + kRowSlack);
  }

  void Run() {
    struct alignas(64) Transformed {
      int64_t block = -1;
    };
    std::vector<Transformed> transformed(team_.size());
    const int64_t strips = CeilDiv(stage_.out->width, kernels_.strip), all = window_.Outputs();
    team_.Run(CeilDiv(all, block_) * strips, [&](int64_t task, int member) {
      const int64_t block = task / strips, first = block * block_;
      const Patches patches{&memory_[member * member_values_], std::min(block_, all - first),
                            stride_, channels_};
      if (std::exchange(transformed[member].block, block) != block) {
        const char* pixels[kPoints * kMostPatches];
        FindPixels(window_, image_, first, patches.count, pixels);
        kernels_.transform(pixels, patches);
      }
      RunStrip(patches, first, task % strips * kernels_.strip, member);
    });
    endings_.WidenExtents();
  }

 private:
  void RunStrip(const Patches& patches, int64_t first, int64_t column, int member) const {
    const Weights& weights = stage_.product.weights;
    const int64_t columns = std::min(kernels_.strip, stage_.out->width - column);
    const PatchSums sums{patches.points + point_values_, line_values_,
                         RoundUp(columns, kernels_.strip / 2)};
    int32_t* const spare = sums.lines + kPatchSide * line_values_;
    kernels_.multiply(
        {patches, weights.panels, weights.panel_width, weights.panel_bytes, column, spare, sums});

    const int64_t height = stage_.window.axes[1].outputs, width = stage_.window.axes[2].outputs;
    const int64_t across = window_.axes[2].outputs;
    const int64_t most = kMostFinishedPatches * kernels_.strip / sums.columns;
    for (int64_t done = 0; done < patches.count;) {
      const int64_t at = (first + done) % across, x = at * kPatchOutputs;
      const int64_t y = (first + done) / across * kPatchOutputs;
      const int64_t count = std::min({patches.count - done, across - at, most});
      const int64_t span = std::min(count * kPatchOutputs, width - x);
      kernels_.restore(sums, done * kPatchOutputs, span, spare);
      // Whole lines follow one another in the result.
      const int64_t lines = std::min(kPatchOutputs, height - y), step = span == width ? lines : 1;
      for (int64_t line = 0; line < lines; line += step) {
        endings_.Finish({(y + line) * width + x, step * span, column, columns},
                        {spare + line * span * sums.columns, sums.columns, true, scale_}, member);
      }
      done += count;
    }
  }

  const WinogradKernels& kernels_ = *ThisMachine().kernels->winograd;
  const Stage& stage_;
  const RowScale scale_;
  Team& team_;
  const Endings endings_;
  const Window window_;
  const int64_t channels_, block_, stride_;
  const int64_t point_values_, line_values_, spare_values_, member_values_;
  const Scratch<int32_t> memory_;
  const Scratch<char> padding_;
  const Pixels image_;
};

}  // namespace

std::optional<int64_t> ChooseWinogradBlock(Backend backend, const Window& window, int64_t channels,
                                           int64_t features, int threads) {
  const Machine& machine = ThisMachine();
  const WinogradKernels* const own = machine.kernels->winograd;
  if (!own || backend == Backend::kOneDnn || !Suits(window, channels)) return std::nullopt;

  const int64_t patches = PatchesOf(window).Outputs(), strips = CeilDiv(features, own->strip);
  const double columns = 1.0 * RoundUp(features, own->strip / 2) / strips;
  // The vector instructions of the busiest thread.
  const auto cost = [&](int64_t block) {
    const int64_t tasks = CeilDiv(CeilDiv(patches, block) * strips, threads);
    const double codes = kCodesInColumns * block * RoundUp(channels, own->strip / 2) *
                         (tasks % strips ? kSharedCodes : 1);
    const double strip = block * (channels + kSumsInChannels) + kWeightsInPatches * channels;
    return (CeilDiv(tasks, strips) * codes + tasks * strip * columns) * kPoints / own->density;
  };
  // A block's points and sums should stay in L2, beside the images.
  const int64_t patch_bytes = 2 * kPoints * channels + 4 * kPatchSide * kPatchOutputs * own->strip;
  const int64_t most =
      std::clamp(machine.l2_bytes * 3 / 4 / patch_bytes, kFewestPatches, kMostPatches);
  const int64_t fewest_blocks = CeilDiv(patches, most);
  int64_t best = CeilDiv(patches, fewest_blocks);
  for (int64_t blocks = fewest_blocks + 1; blocks < fewest_blocks + threads; ++blocks) {
    if (cost(CeilDiv(patches, blocks)) < cost(best)) best = CeilDiv(patches, blocks);
  }

  const bool has_rival = backend == Backend::kAuto && machine.onednn;
  const double speed = std::max(has_rival ? machine.onednn->traits.costs.speed : 1, 1.0);
  const double direct = 9.0 * window.Outputs() * channels * RoundUp(features, 16) /
                        (machine.kernels->tile.density * speed * threads);
  return kLeastGain * cost(best) < direct ? std::optional(best) : std::nullopt;
}

std::optional<int64_t> ChooseWinogradBlock(Backend backend, const Stage& stage,
                                           const HeadInput& input, int threads) {
  const bool is_product = stage.head == Head::kConvolution && stage.groups == 1 && input.codes;
  if (!is_product || stage.product.weights.column_bound > kMostColumnBound) return std::nullopt;
  return ChooseWinogradBlock(backend, stage.window, stage.input->width, stage.out->width, threads);
}

void RunByWinograd(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                   const HeadInput& input, int64_t block, Team& team) {
  WinogradRun(finisher, follower, frame, input, block, team).Run();
}

}  // namespace jaxint8
