// What one value of a stage should be, given the values that the call stored before it.
// So errors do not add up, and no code is ever rounded the other way.
#pragma once

#include "program_call.h"
#include "scalar_steps.h"

namespace jaxint8 {

struct Position {
  int64_t item, pixel, channel;
};

class ScalarStage {
 public:
  ScalarStage(const RandomProgram& program, const ProgramCall& call, size_t at)
      : call_(call), s_(program.stages[at]), layer_(program.layers[at]) {
    for (int64_t item = 0; s_.codes && item < program.items; ++item)
      accepted.push_back(Accepts(item));
  }

  // The largest term so far, which rounding errors are in proportion to.
  double size = 1;
  std::vector<bool> accepted;  // The codes of each item.

  double Read(const Buffer& b, Position at) {
    if (&b == s_.out && b.home == Home::kTile) return OfEpilogue(at);
    const int64_t row = (b.shared ? 0 : at.item) * b.pixels + (b.pixels > 1 ? at.pixel : 0);
    const int64_t index = row * b.stride + b.first + (b.width > 1 ? at.channel : 0);
    const void* const data = call_.placed[b.place].data;
    if (b.type == Type::kFloat32) return Noted(static_cast<const float*>(data)[index]);
    if (b.type == Type::kSums) return static_cast<const int32_t*>(data)[index];
    return HalfValue(static_cast<const uint16_t*>(data)[index], b.type == Type::kBfloat16);
  }

  double OfStep(const Step& step, Position at) {
    const ScalarStep scalar = ScalarStepOf(step.operation->name);
    const Buffer& a = *step.operands[0];
    const Reach reach = step.operation->reach;
    if (reach == Reach::kRepeat)
      return Read(a, {at.item, at.pixel, at.channel * a.width / step.out->width});
    for (const ChannelRun& run : step.runs) {
      for (int64_t i = 0; i < run.count; ++i) {
        if (run.to + i * run.to_step == at.channel)
          return Read(a, {at.item, at.pixel, run.from + i * run.from_step});
      }
    }
    if (reach == Reach::kElement) {
      double x[3] = {};
      for (int i = 0; i < step.operation->operands; ++i) x[i] = Read(*step.operands[i], at);
      return scalar(x[0], x[1], x[2]);
    }
    const int64_t count = reach == Reach::kItem ? a.pixels : a.width / step.out->width;
    if (reach == Reach::kPixel) at.channel *= count;
    double total = Read(a, at);
    for (int64_t i = 1; i < count; ++i) {
      ++(reach == Reach::kItem ? at.pixel : at.channel);
      total = Noted(scalar(total, Read(a, at), 0));
    }
    return total;
  }

  double OfEpilogue(Position at) {
    const Epilogue& e = s_.epilogue;
    double y = Noted(s_.matrix ? OfMatrix(at) : layer_ ? OfWeights(at) : OfPixels(at));
    for (const AffineStep& step : e.affine) {
      const char* const names[] = {"add", "sub", "mul", "div"};
      const double x = Read(*step.vector, at);
      if (step.kind == AffineStep::Kind::kDivide) size /= std::min(std::abs(x), 1.0);
      if (step.kind == AffineStep::Kind::kMultiply) size *= std::max(std::abs(x), 1.0);
      y = ScalarStepOf(names[static_cast<int>(step.kind)])(y, x, 0);
    }
    const double residual = e.residual ? Read(*e.residual, at) : 0;
    const char* const names[] = {"copy", "relu",       "gelu",       "tanh",      "sigmoid",
                                 "silu", "exact_gelu", "hard_swish", "leaky_relu"};
    y = ScalarStepOf(names[static_cast<int>(e.activation)])(y + residual * !e.residual_last,
                                                            e.slope, 0);
    return std::clamp<double>(y, e.low, e.high) + residual * e.residual_last;
  }

 private:
  double Noted(double value) { return size = std::max(size, std::abs(value)), value; }

  static int64_t InputAt(const WindowAxis& axis, Edge edge, int64_t output, int64_t tap) {
    int64_t at = output * axis.stride + tap * axis.dilation - axis.before;
    if (at % axis.input_dilation) return -1;
    at /= axis.input_dilation;
    while (at < 0 || at >= axis.size) {
      if (edge == Edge::kZeros) return -1;
      at = edge == Edge::kWrap || axis.size == 1 ? at + (at < 0 ? axis.size : -axis.size)
           : at < 0                              ? -at
                                                 : 2 * axis.size - 2 - at;
    }
    return at;
  }

  double UnderTap(Position at, int64_t tap) {
    if (s_.head == Head::kProduct || s_.head == Head::kCopy) return Read(*s_.input, at);
    int64_t pixel = 0, stride = 1;
    for (int i = 2; i >= 0; --i) {
      const WindowAxis& axis = s_.window.axes[i];
      const int64_t own = InputAt(axis, s_.window.edge, at.pixel % axis.outputs, tap % axis.taps);
      if (own < 0) return s_.fill;
      pixel += own * stride, stride *= axis.size, tap /= axis.taps, at.pixel /= axis.outputs;
    }
    return Read(*s_.input, {at.item, pixel, at.channel});
  }

  double OfSample(Position at, int64_t tap) {
    const ResampledAxis &lines = s_.resampling.axes[0], &columns = s_.resampling.axes[1];
    const int64_t i = at.pixel / columns.outputs * lines.taps + tap / columns.taps;
    const int64_t j = at.pixel % columns.outputs * columns.taps + tap % columns.taps;
    at.pixel = lines.offsets[i] + columns.offsets[j];
    const bool is_padding = lines.offsets[i] < 0 || columns.offsets[j] < 0;
    return (is_padding ? s_.fill : Read(*s_.input, at)) * lines.weights[i] * columns.weights[j];
  }

  double OfPixels(Position at) {
    const bool samples = s_.head == Head::kResampling, is_maximum = s_.head == Head::kMaximum;
    double y = is_maximum ? -INFINITY : 0;
    for (int64_t tap = 0; tap < (samples ? s_.resampling.Taps() : s_.window.Taps()); ++tap) {
      const double x = samples ? OfSample(at, tap) : UnderTap(at, tap);
      y = Noted(is_maximum ? std::max(y, x) : y + x);
    }
    return y;
  }

  double OfMatrix(Position at) {
    const int64_t depth = s_.input->width, inner = s_.matrix->width;
    double y = 0;
    for (int64_t k = 0; k < depth; ++k) {
      y = Noted(y + Read(*s_.input, {at.item, at.pixel, k}) *
                        Read(*s_.matrix, {0, at.channel / inner * depth + k, at.channel % inner}));
    }
    return y;
  }

  float Smoothed(float x, int64_t channel) const {
    const float* const smoothing = s_.product.smoothing;
    if (smoothing && s_.head == Head::kProduct) x -= smoothing[channel];
    return smoothing ? x * smoothing[s_.input->width + channel] : x;
  }

  // The usual ranges of random programs ask either for no detail or for more than any image has.
  bool Accepts(int64_t item) {
    if (!s_.usual_range) return true;
    const UsualRange& usual = *s_.usual_range;
    float low = 0, high = 0;
    for (int64_t pixel = 0; pixel < s_.input->pixels; ++pixel) {
      for (int64_t n = 0; n < s_.input->width; ++n) {
        const float x = Smoothed(Read(*s_.input, {item, pixel, n}), n);
        low = std::min(low, x), high = std::max(high, x);
      }
    }
    int64_t pixels = 1;
    for (const WindowAxis& a : s_.window.axes) pixels *= a.margin_before + a.size + a.margin_after;
    return low >= usual.low && high <= usual.high &&
           (usual.least_detail ? pixels == 1 : 4 * (high - low) >= usual.high - usual.low);
  }

  double OfWeights(Position at) {
    const Weights& weights = s_.product.weights;
    const bool is_depthwise = s_.head == Head::kDepthwise;
    const int64_t count = is_depthwise ? 1 : s_.input->width / s_.groups;
    const int64_t first =
        is_depthwise ? at.channel : at.channel / (weights.columns / s_.groups) * count;
    const bool reads_codes = s_.codes && accepted[at.item];
    std::vector<float> row(weights.depth);
    float low = 0, high = 0;
    for (int64_t tap = 0; tap < s_.window.Taps(); ++tap) {
      for (int64_t c = 0; c < count; ++c) {
        const int64_t k = (s_.taps.empty() ? tap : s_.taps[tap]) * count + c;
        row[k] = Smoothed(UnderTap({at.item, at.pixel, first + c}, tap), first + c);
        // An input that no filter reads is no part of its window's range.
        bool is_read = s_.head == Head::kProduct;
        for (int64_t n = 0; n < weights.columns && !is_read; ++n) is_read = layer_->Weight(k, n);
        if (is_read) low = std::min(low, row[k]), high = std::max(high, row[k]);
      }
    }
    if (s_.HasFloatInput() || (is_depthwise && !reads_codes))
      return layer_->Apply(row.data(), at.channel);
    if (s_.product.range) low = s_.product.range[0], high = s_.product.range[1];
    if (reads_codes && s_.usual_range) low = s_.usual_range->low, high = s_.usual_range->high;
    const RowScale scale = ThisMachine().kernels->scale_of_range(low, high);
    for (float& x : row) {
      x = std::clamp<float>(std::rint(x * (1 / scale.scale)), -scale.zero_point,
                            255 - scale.zero_point);
    }
    if (s_.out->type == Type::kSums) return layer_->Dot<double>(row.data(), at.channel);
    for (float& x : row) x *= scale.scale;
    return layer_->Apply(row.data(), at.channel);
  }

  const ProgramCall& call_;
  const Stage& s_;
  const Layer* const layer_;
};

}  // namespace jaxint8
