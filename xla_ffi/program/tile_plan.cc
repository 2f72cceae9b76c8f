#include "program/tile_plan.h"

#include "gemm/machine.h"
#include "gemm/multiply.h"
#include "program/bands.h"
#include "program/line_weights.h"

namespace jaxint8 {
namespace {

constexpr int64_t kMostThinRows = 256;

Window WindowOver(const Stage& stage, int64_t items) {
  Window window = stage.window;
  if (window.IsPointwise()) {
    window = {};
    window.axes[2].size = window.axes[2].outputs = items * stage.pixels;
  } else if (items > 1) {
    window.axes[0].size = window.axes[0].outputs = items;
  }
  return window;
}

bool IsThin(const TilePlan& plan, const Finisher& finisher, Backend backend) {
  const bool has_dense_rows = plan.window.IsPointwise() || !ReadsInDepthOrder(plan.stage);
  const bool is_one_pass = finisher.targets().size() <= 1 && plan.stage.out->type != Type::kSums;
  return plan.stage.head == Head::kConvolution && plan.stage.groups == 1 && plan.input.codes &&
         has_dense_rows && is_one_pass && IsThinProduct(backend, plan.row_bytes, plan.features) &&
         IsExactInOnePass(*ThisMachine().native, plan.weights);
}

// Returns a thin product's tiling. No sums have to stay in L1, so tiles grow for as long as the
// threads have plenty of them.
Tiling Taller(const TilePlan& plan, Tiling tiling, int threads) {
  const int64_t strips = CeilDiv(plan.features, tiling.columns);
  const int64_t fewest = threads > 1 ? CeilDiv(8 * threads, strips) : 1;
  const int64_t blocks = std::max(fewest, CeilDiv(plan.pixels, kMostThinRows));
  tiling.rows = RoundUp(std::max(tiling.rows, CeilDiv(plan.pixels, blocks)), 4);
  return tiling;
}

Tiling TilingFor(const TilePlan& plan, const Finisher& finisher, Backend backend, int threads) {
  if (plan.stage.head == Head::kConvolution && plan.weights.panels) {
    const Tiling tiling = ChooseConvolutionTiling(
        backend, plan.window, plan.channels, plan.features, plan.stage.groups, plan.input.codes,
        threads, plan.input.scale.zero_point == 0);
    return plan.is_thin ? Taller(plan, tiling, threads) : tiling;
  }
  const int64_t joined = finisher.joined();
  const int64_t depth = plan.stage.head == Head::kConvolution ? plan.row_bytes : 0;
  Tiling tiling = ChooseWindowTiling(
      backend, {{CeilDiv(plan.pixels, joined), depth, plan.features, /*is_int8=*/false}, plan.taps},
      threads);
  tiling.rows *= joined;
  return tiling;
}

Access ChooseAccess(const TilePlan& plan) {
  if (plan.RangesEachWindow()) return Access::kGathered;
  if (plan.tiling.in_bands) return Access::kBand;
  if (plan.stage.head != Head::kConvolution) {
    return plan.stage.head == Head::kCopy ? Access::kDirect : Access::kTable;
  }
  if (plan.window.IsPointwise() && plan.stage.groups == 1 &&
      (plan.weights.floats ? plan.input.floats.stride == plan.channels
                           : ReadsInDepthOrder(plan.stage))) {
    return Access::kDirect;
  }
  const bool has_few_channels =
      plan.input.codes && plan.stage.groups == 1 && LineWeights::Suit(plan.window, plan.channels);
  const bool in_place = (ReadsInDepthOrder(plan.stage) || has_few_channels) &&
                        plan.tiling.engine->Supports(Source::kTable) &&
                        IsExactInOnePass(*plan.tiling.engine, plan.weights);
  if (!in_place) return Access::kGathered;
  // With few channels, a tile would spend much of its time going from tap to tap.
  const WindowAxis& width = plan.window.axes[2];
  const bool taps_touch = plan.stage.groups == 1 && width.dilation * width.input_dilation == 1;
  const bool by_lines = taps_touch && width.taps > 1 && plan.channels <= 128 && width.size >= 16;
  return by_lines || has_few_channels ? Access::kTableOfLines : Access::kTable;
}

}  // namespace

bool ReadsInDepthOrder(const Stage& stage) {
  return stage.head == Head::kConvolution && stage.IsInt8() &&
         stage.input->width / stage.groups % 8 == 0;
}

bool IsThinProduct(Backend backend, int64_t depth, int64_t columns) {
  const ThinKernels& thin = ThisMachine().kernels->thin;
  return backend != Backend::kOneDnn && thin.pays && thin.pays(depth, columns);
}

Tiling ChooseConvolutionTiling(Backend backend, const Window& window, int64_t channels,
                               int64_t features, int64_t groups, bool has_codes, int threads,
                               bool pads_with_zeros) {
  const int64_t own = channels / groups;
  WindowShape shape{{window.Outputs(), RoundUp(window.Taps() * own, 8), features}, window.Taps()};
  shape.is_grouped = groups > 1;
  shape.has_table =
      has_codes && (own % 8 == 0 ? groups > 1 || !window.IsPointwise()
                                 : groups == 1 && LineWeights::Suit(window, channels));
  if (has_codes && groups == 1 && Bands::Suit(window, channels, features)) {
    shape.band_width = window.axes[2].outputs;
    const Tiling tiling = ChooseWindowTiling(backend, shape, threads);
    if (!tiling.in_bands) return tiling;
    if (const auto fitted = Bands(window, channels, pads_with_zeros).Fit(tiling)) return *fitted;
    shape.band_width = 0;
  }
  return ChooseWindowTiling(backend, shape, threads);
}

TilePlan::TilePlan(const Finisher& finisher, const Weights& weights, const HeadInput& input,
                   int64_t items, Backend backend, int threads)
    : stage(finisher.stage()),
      weights(weights),
      input(input),
      window(WindowOver(stage, items)),
      pixels(items * stage.pixels),
      taps(stage.head == Head::kResampling ? stage.resampling.Taps() : window.Taps()),
      channels(stage.input->width),
      features(stage.out->width),
      element_bytes(input.codes ? 1 : sizeof(float)),
      row_bytes(weights.floats ? weights.depth * sizeof(float) : RoundUp(weights.depth, 8)) {
  const bool is_shallow = IsThin(*this, finisher, backend);
  // Reading a few channels in place is faster still.
  is_thin = is_shallow && !LineWeights::Suit(window, channels);
  tiling = TilingFor(*this, finisher, is_shallow ? Backend::kNative : backend, threads);
  access = ChooseAccess(*this);
}

}  // namespace jaxint8
