#include "program/reduce.h"

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// A float32 total of more values would lose the low bits of each.
constexpr int64_t kMostTapsInOneSum = 256;

void SumInParts(WindowJob job) {
  float* const out = static_cast<float*>(job.out);
  const int64_t channels = job.windows.channels, taps = job.windows.taps;
  const Scratch<double> totals(job.rows * channels);
  std::fill_n(totals.data(), job.rows * channels, 0);
  const auto each = [&](const auto& body) {
    for (int64_t row = 0; row < job.rows; ++row) {
      for (int64_t n = 0; n < channels; ++n) {
        body(totals[row * channels + n], out[row * job.out_stride + n]);
      }
    }
  };
  const char* const* const table = job.windows.pixels;
  for (int64_t tap = 0; tap < taps; tap += kMostTapsInOneSum) {
    job.windows.pixels = table + tap * job.windows.stride;
    job.windows.taps = std::min(kMostTapsInOneSum, taps - tap);
    ThisMachine().kernels->reduce_windows(job);
    each([](double& total, float part) { total += part; });
  }
  each([](double total, float& sum) { sum = total; });
}

}  // namespace

void ReduceTile(const TilePlan& plan, const TileSource& source, const PixelTile& tile, int member,
                void* sums) {
  WindowJob job{plan.stage.head == Head::kMaximum ? Reduction::kMaximum : Reduction::kSum,
                source.TableOf(tile, tile.column, tile.columns, member),
                tile.rows,
                nullptr,
                0,
                sums,
                tile.stride};
  if (plan.weights.floats) {
    job.reduction = Reduction::kFloatsTimesWeights;
    job.weights = plan.weights.floats + tile.column * plan.taps;
    job.weight_stride = kFloatPanel;
  } else if (plan.weights.panels) {
    job.reduction = Reduction::kCodesTimesWeights;
    job.weights = plan.weights.panels + tile.column;
    job.weight_stride = plan.weights.panel_width;
  } else if (plan.stage.head == Head::kResampling) {
    job.reduction = Reduction::kWeightedSum;
    job.weights = source.SampleWeights(member);
    job.weight_stride = tile.rows;
  }
  const bool is_long_sum = job.reduction == Reduction::kSum && plan.taps > kMostTapsInOneSum;
  is_long_sum ? SumInParts(job) : ThisMachine().kernels->reduce_windows(job);
}

}  // namespace jaxint8
