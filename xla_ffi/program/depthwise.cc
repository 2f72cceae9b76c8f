#include "program/depthwise.h"

#include <cstring>

#include "gemm/machine.h"
#include "program/depthwise_tiles.h"
#include "program/endings.h"

namespace jaxint8 {
namespace {

constexpr int64_t kMostTaps = 9;  // The most taps along one axis.
// The most outputs that are taken from a line at once, and that are finished at once. Fewer would
// fit L1 better, but pay more for the epilogue's setup.
constexpr int64_t kMostSpan = 64, kMostFinished = 112;
// The most output lines in a task. Each task pairs up its first input lines again.
constexpr int64_t kBandLines = 28;

class LineRun {
 public:
  LineRun(const Finisher& finisher, const Finisher* follower, const Frame& frame,
          const HeadInput& input, Team& team)
      : stage_(finisher.stage()),
        height_(stage_.window.axes[1]),
        width_(stage_.window.axes[2]),
        channels_(stage_.out->width),
        input_(input),
        team_(team),
        endings_(finisher, follower, frame, team.size()),
        phases_(2 / width_.stride),
        line_taps_((width_.taps + phases_) / 2),
        span_(CeilDiv(width_.outputs, CeilDiv(width_.outputs, kMostSpan))),
        lines_at_once_(span_ == width_.outputs ? kMostFinished / span_ : 1),
        weight_values_(phases_ * height_.taps * line_taps_ * kPairedChannels),
        line_values_((CeilDiv(span_, phases_) + line_taps_ - 1) * kPairedChannels),
        member_values_(weight_values_ + height_.taps * line_values_ +
                       (lines_at_once_ * span_ + 1) * kPairedChannels),
        memory_(team.size() * member_values_) {
    std::memset(padding_, input.scale.zero_point, sizeof padding_);
  }

  void Run() {
    const int64_t strips = CeilDiv(channels_, kPairedChannels);
    // Threads divide the image as those of the layers around it do, by whichever is larger.
    const bool by_strips = channels_ > stage_.pixels && strips >= 2 * team_.size();
    int64_t bands = CeilDiv(height_.outputs, kBandLines);
    if (!by_strips) bands = std::min(RoundUp(bands, team_.size()), height_.outputs);
    team_.Run(bands * strips, [&](int64_t task, int member) {
      const int64_t band = by_strips ? task % bands : task / strips;
      RunBand(band * height_.outputs / bands, (band + 1) * height_.outputs / bands,
              (by_strips ? task / bands : task % strips) * kPairedChannels, member);
    });
    endings_.WidenExtents();
  }

 private:
  void PairUpWeights(int64_t column, int64_t columns, int32_t* out) const {
    static constexpr uint8_t kZeros[kPairedChannels + kRowSlack] = {};
    const Weights& weights = stage_.product.weights;
    const uint8_t* const first = reinterpret_cast<const uint8_t*>(weights.panels) + column;
    for (int64_t phase = 0; phase < phases_; ++phase) {
      for (int64_t line = 0; line < height_.taps; ++line, out += line_taps_ * kPairedChannels) {
        kernels_.pair_up({first + line * width_.taps * weights.panel_width, weights.panel_width,
                          width_.taps, kZeros, -phase, line_taps_, columns, true, out});
      }
    }
  }

  // Widens the input's line `y` into pairs, from the first tap of output `x` on.
  void PairUpLine(int64_t y, int64_t x, int64_t steps, int64_t column, int64_t columns,
                  int32_t* out) const {
    const bool is_inside = y >= 0 && y < height_.size;
    kernels_.pair_up({input_.codes + (is_inside ? y : 0) * width_.size * channels_ + column,
                      channels_, is_inside ? width_.size : 0, padding_,
                      x * width_.stride - width_.before, steps + line_taps_ - 1, columns, false,
                      out, 2 * height_.stride * width_.size * channels_});
  }

  // Computes the outputs of lines [first, end), for one strip of channels.
  void RunBand(int64_t first, int64_t end, int64_t column, int member) const {
    const int64_t columns = std::min(kPairedChannels, channels_ - column), taps = height_.taps;
    int32_t* const weights = &memory_[member * member_values_];
    int32_t *const ring = weights + weight_values_, *const sums = ring + taps * line_values_;
    PairUpWeights(column, columns, weights);
    for (int64_t x = 0; x < width_.outputs; x += span_) {
      const int64_t span = std::min(span_, width_.outputs - x), steps = CeilDiv(span, phases_);
      int64_t oldest = 0, waiting = 0;  // A line of the ring, and the lines of sums.
      for (int64_t y = first; y < end; ++y) {
        const int64_t fresh = y == first ? taps : std::min(taps, height_.stride);
        for (int64_t tap = taps - fresh; tap < taps; ++tap) {
          PairUpLine(y * height_.stride - height_.before + tap, x, steps, column, columns,
                     ring + oldest * line_values_);
          if (++oldest == taps) oldest = 0;
        }
        const int32_t* pairs[kMostTaps * kMostTaps];
        for (int64_t tap = 0, line = oldest; tap < taps; ++tap) {
          for (int64_t i = 0; i < line_taps_; ++i) {
            pairs[tap * line_taps_ + i] = ring + line * line_values_ + i * kPairedChannels;
          }
          if (++line == taps) line = 0;
        }
        kernels_.slide({pairs, taps * line_taps_, weights, phases_, steps, columns,
                        sums + waiting * span * kPairedChannels});
        if (++waiting < lines_at_once_ && y + 1 < end) continue;
        endings_.Finish({(y + 1 - waiting) * width_.outputs + x, waiting * span, column, columns},
                        {sums, kPairedChannels, true, input_.scale}, member);
        waiting = 0;
      }
    }
  }

  const Kernels& kernels_ = *ThisMachine().kernels;
  const Stage& stage_;
  const WindowAxis height_, width_;
  const int64_t channels_;
  const HeadInput input_;
  Team& team_;
  const Endings endings_;
  const int64_t phases_, line_taps_;  // `line_taps_` counts pairs of taps.
  const int64_t span_, lines_at_once_;
  const int64_t weight_values_, line_values_, member_values_;
  const Scratch<int32_t> memory_;
  uint8_t padding_[kPairedChannels + kRowSlack];
};

}  // namespace

bool RunsByLines(const Stage& stage, const HeadInput& input) {
  const auto& [depth, height, width] = stage.window.axes;
  const auto is_plain = [](const WindowAxis& a) {
    return a.taps <= kMostTaps && a.dilation == 1 && a.input_dilation == 1;
  };
  const bool is_flat = depth.size * depth.outputs * depth.taps == 1 && depth.before == 0;
  return stage.head == Head::kDepthwise && (input.codes || SlidesInPlace(stage, input)) &&
         stage.out->type != Type::kSums && stage.window.edge == Edge::kZeros && is_flat &&
         is_plain(height) && is_plain(width) && width.stride <= 2;
}

void RunByLines(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                const HeadInput& input, Team& team) {
  if (SlidesInPlace(finisher.stage(), input))
    return SlideInPlace(finisher, follower, frame, input, team);
  LineRun(finisher, follower, frame, input, team).Run();
}

}  // namespace jaxint8
