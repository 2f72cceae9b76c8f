#include "program/depthwise_tiles.h"

#include "gemm/machine.h"
#include "program/endings.h"

namespace jaxint8 {
namespace {

constexpr int64_t kStrip = 64, kMostSums = 112 * kStrip;
static_assert(kStrip == kFloatPanel);

// Returns the job for the strip of channels at `column`, in one of the frame's images.
DepthwiseJob JobOf(const Stage& stage, const HeadInput& input, int64_t item, int64_t column) {
  const WindowAxis &height = stage.window.axes[1], &width = stage.window.axes[2];
  const Weights& weights = stage.product.weights;
  DepthwiseJob job{};
  job.height = height.size, job.width = width.size, job.taps = width.taps, job.step = width.stride;
  job.channels = std::min(kStrip, stage.out->width - column);
  job.sums_stride = RoundUp(job.channels, 16);
  if (weights.floats) {
    job.weights = weights.floats + column * weights.depth, job.weight_stride = kFloatPanel;
  } else {
    job.weights = weights.panels + column, job.weight_stride = weights.panel_width;
    job.scales = weights.scales + column;
    job.smoothing = stage.Smoothing() ? stage.Smoothing() + column : nullptr;
  }
  if (input.codes) {
    job.image = input.codes + column, job.stride = stage.out->width;
    job.zero_point = input.scale.zero_point;
  } else {
    job.stride = input.floats.stride;
    job.image = input.floats.data + item * stage.input->pixels * job.stride + column;
  }
  return job;
}

}  // namespace

bool SlidesInPlace(const Stage& stage, const HeadInput& input) {
  const auto& [depth, height, width] = stage.window.axes;
  return (input.codes ? ThisMachine().kernels->thin.slide_quads != nullptr
                      : input.floats.stride > 0) &&
         height.taps == width.taps && height.stride == width.stride &&
         (width.taps == 3 || width.taps == 5 || width.taps == 7);
}

void SlideInPlace(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                  const HeadInput& input, Team& team) {
  const Kernels& kernels = *ThisMachine().kernels;
  const Stage& stage = finisher.stage();
  const WindowAxis &height = stage.window.axes[1], &width = stage.window.axes[2];
  const int64_t channels = stage.out->width, strips = CeilDiv(channels, kStrip);
  // Quads give two lines at once, so a tile has parts of two long lines.
  const int64_t most = kMostSums / std::min(RoundUp(channels, 16), kStrip);
  const int64_t spans = CeilDiv(width.outputs, most / 2), span = CeilDiv(width.outputs, spans);
  // Threads divide the image as those of the layers around it do, by whichever is larger.
  const bool by_strips = channels > stage.pixels && strips >= 2 * team.size();
  int64_t lines = spans > 1 ? 2 : most / span / 2 * 2;
  if (!by_strips) lines = std::min(lines, CeilDiv(frame.items * height.outputs, team.size()));
  const int64_t bands = CeilDiv(height.outputs, lines), all_bands = frame.items * bands;
  const Endings endings(finisher, follower, frame, team.size());
  const Scratch<int32_t> tiles(team.size() * (kMostSums + kStrip));
  team.Run(all_bands * strips, [&](int64_t task, int member) {
    const int64_t band = by_strips ? task % all_bands : task / strips;
    const int64_t column = (by_strips ? task / all_bands : task % strips) * kStrip;
    const int64_t item = band / bands, y = band % bands * lines;
    int32_t* const sums = &tiles[member * (kMostSums + kStrip)];
    DepthwiseJob job = JobOf(stage, input, item, column);
    job.top = y * height.stride - height.before, job.lines = std::min(lines, height.outputs - y);
    job.sums = sums;
    const int64_t at_once = spans > 1 ? 1 : job.lines;
    for (int64_t x = 0; x < width.outputs; x += span) {
      job.left = x * width.stride - width.before, job.outputs = std::min(span, width.outputs - x);
      (input.codes ? kernels.thin.slide_quads : kernels.slide_floats)(job);
      for (int64_t line = 0; line < job.lines; line += at_once) {
        Sums own{sums + line * job.outputs * job.sums_stride, job.sums_stride};
        if (input.codes) own.are_integers = true, own.scale = input.scale;
        const int64_t row = item * stage.pixels + (y + line) * width.outputs + x;
        endings.Finish({row, at_once * job.outputs, column, job.channels}, own, member);
      }
    }
  });
  endings.WidenExtents();
}

}  // namespace jaxint8
