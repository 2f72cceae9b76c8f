#include "operators/network_step.h"

#include <cstring>

#include "gemm/machine.h"
#include "gemm/multiply.h"
#include "operators/window_codes.h"

namespace jaxint8 {
namespace {

using Source = NetworkStep::Source;

// How a tile gets at its windows.
enum class Access { kDirect, kTable, kGathered };

// A float32 total of more values would lose the low bits of each.
constexpr int64_t kMostTapsInOneSum = 256;

// The block and the group whose table or rows a member holds.
struct alignas(64) Loaded {
  int64_t block, group;
};

class StepRun {
 public:
  StepRun(const NetworkStep& step, const StepArrays& arrays, const std::vector<CodeOutput>& outputs,
          Backend backend, Team& team)
      : step_(step),
        weights_(step.product.weights),
        arrays_(arrays),
        outputs_(outputs),
        team_(team),
        pixels_(step.window.Outputs()),
        taps_(step.window.Taps()),
        element_bytes_(arrays.codes ? 1 : sizeof(float)),
        row_bytes_(weights_.floats ? weights_.depth * sizeof(float) : RoundUp(weights_.depth, 8)),
        tiling_(ChooseWindowTiling(
            backend, {pixels_, step.source == Source::kConvolution ? row_bytes_ : 0, step.features},
            taps_, team.size())),
        access_(ChooseAccess()),
        source_bytes_(
            RoundUp(kRowSlack + tiling_.rows * (access_ == Access::kTable ? taps_ * sizeof(char*)
                                                : access_ == Access::kGathered ? row_bytes_
                                                                               : 0),
                    64)),
        sums_bytes_(tiling_.rows * tiling_.columns * sizeof(int32_t)),
        member_bytes_(sizeof(Loaded) + source_bytes_ + 2 * sums_bytes_ +
                      RoundUp(outputs.size() * sizeof(Extent), 64)),
        memory_(team.size() * member_bytes_ + step.channels * element_bytes_ + kRowSlack),
        image_{arrays.codes ? reinterpret_cast<const char*>(arrays.codes)
                            : reinterpret_cast<const char*>(arrays.floats),
               &memory_[team.size() * member_bytes_], step.channels * element_bytes_} {
    if (RangesEachWindow()) window_codes_.emplace(step, image_, tiling_.rows, team.size());
  }

  void Run() {
    if (access_ != Access::kDirect) FillPadding();
    for (int member = 0; member < team_.size(); ++member) {
      *Of(member).loaded = {-1, -1};
      std::fill_n(Of(member).extents, outputs_.size(), Extent{});
    }
    const int64_t blocks = CeilDiv(pixels_, tiling_.rows),
                  strips = CeilDiv(step_.features, tiling_.columns);
    // Threads divide whichever is larger, so that each reads only its own part of that.
    const bool by_strips =
        access_ != Access::kGathered &&
        weights_.depth * weights_.columns > step_.window.Inputs() * step_.channels;
    team_.Run(blocks * strips, [&](int64_t task, int member) {
      by_strips ? RunTile(task % blocks, task / blocks, Of(member))
                : RunTile(task / strips, task % strips, Of(member));
    });
    for (int member = 0; member < team_.size(); ++member) {
      for (size_t i = 0; i < outputs_.size(); ++i) {
        Extent &whole = *outputs_[i].extent, &own = Of(member).extents[i];
        whole = {std::min(whole.low, own.low), std::max(whole.high, own.high),
                 whole.fault + own.fault};
      }
    }
  }

 private:
  struct Workspace {
    int member;
    Loaded* loaded;
    char* source;
    int32_t *sums, *spare_sums;
    Extent* extents;
  };
  struct Area {
    int64_t block, row, rows, column, columns, stride;
  };

  Workspace Of(int member) const {
    char* const loaded = &memory_[member * member_bytes_];
    char* const sums = loaded + sizeof(Loaded) + source_bytes_;
    return {member,
            reinterpret_cast<Loaded*>(loaded),
            loaded + sizeof(Loaded),
            reinterpret_cast<int32_t*>(sums),
            reinterpret_cast<int32_t*>(sums + sums_bytes_),
            reinterpret_cast<Extent*>(sums + 2 * sums_bytes_)};
  }

  bool RangesEachWindow() const { return step_.IsInt8() && !arrays_.codes; }

  // The epilogue knows one scale for each row, so these sums become floats before it.
  bool ScalesEachGroup() const { return window_codes_ && step_.groups > 1; }

  Access ChooseAccess() const {
    if (RangesEachWindow()) return Access::kGathered;
    if (step_.source != Source::kConvolution) {
      return step_.source == Source::kPixels ? Access::kDirect : Access::kTable;
    }
    if (step_.window.IsPointwise() && step_.groups == 1 &&
        (weights_.floats || ReadsInDepthOrder(step_))) {
      return Access::kDirect;
    }
    const bool in_place = ReadsInDepthOrder(step_) && tiling_.engine == Engine::kNative &&
                          IsExactInOnePass(Engine::kNative, weights_);
    return in_place ? Access::kTable : Access::kGathered;
  }

  void FillPadding() const {
    char* const padding = const_cast<char*>(image_.padding);
    if (step_.source == Source::kMaximum) {
      std::fill_n(reinterpret_cast<float*>(padding), step_.channels, -__builtin_inff());
    } else {
      std::memset(padding, arrays_.codes ? arrays_.scale.zero_point : 0, image_.bytes);
    }
  }

  Windows TableOf(const Area& area, int64_t channel, int64_t channels, const Workspace& own) const {
    const char** const table = reinterpret_cast<const char**>(own.source);
    if (own.loaded->block != area.block)
      FindPixels(step_.window, image_, area.row, area.rows, table);
    own.loaded->block = area.block;
    const char* const zeros = arrays_.scale.zero_point == 0 ? image_.padding : nullptr;
    return {table, taps_, area.rows, channel * element_bytes_, channels, zeros};
  }

  const char* RowsOf(const Area& area, int64_t group, const Workspace& own) const {
    if (access_ == Access::kDirect) return image_.data + area.row * image_.bytes;
    if (own.loaded->block == area.block && own.loaded->group == group) return own.source;
    *own.loaded = {area.block, group};
    uint8_t* const codes = reinterpret_cast<uint8_t*>(own.source);
    if (window_codes_) {
      window_codes_->Write(area.row, area.rows, group, own.member, codes);
      return own.source;
    }
    const int64_t bytes = image_.bytes / step_.groups;
    GatherWindows(step_.window, image_, area.row, area.rows,
                  {group * bytes, bytes, own.source, row_bytes_, step_.IsInt8()});
    if (step_.IsInt8() && !ReadsInDepthOrder(step_)) {
      kernels_.order_depth(codes, area.rows * row_bytes_);
    }
    return own.source;
  }

  // Columns [first, first + count) of the weights, which are multiples of 16 within one strip.
  void MultiplyGroup(const Area& area, int64_t group, int64_t first, int64_t count, int32_t* sums,
                     const Workspace& own) const {
    const auto corner = [&](const float* array) {
      return array ? array + area.row * step_.features + first : nullptr;
    };
    const Destination destination{corner(arrays_.out), corner(arrays_.residual), step_.features};
    if (weights_.floats) {
      const float* const panel = weights_.floats +
                                 first / kFloatPanel * kFloatPanel * weights_.depth +
                                 first % kFloatPanel;
      kernels_.multiply_float({reinterpret_cast<const float*>(RowsOf(area, group, own)), panel,
                               area.rows, weights_.depth, count, reinterpret_cast<float*>(sums)});
    } else if (access_ == Access::kTable) {
      const int64_t channels = step_.channels / step_.groups;
      kernels_.multiply_windows(
          TileOf(nullptr, area.rows, weights_, first, count, sums, destination),
          TableOf(area, group * channels, channels, own));
    } else {
      MultiplyTile(tiling_.engine, reinterpret_cast<const uint8_t*>(RowsOf(area, group, own)),
                   area.rows, weights_, first, count, sums, destination);
    }
    if (ScalesEachGroup()) {
      kernels_.finish({sums, count, area.rows, count, window_codes_->Scales(own.member),
                       weights_.scales + first, weights_.sums + first, nullptr, Activation::kNone,
                       nullptr, reinterpret_cast<float*>(sums), count});
    }
  }

  // Each group multiplies the vectors of columns that it has a part in, and keeps its own columns.
  void Multiply(const Area& area, const Workspace& own) const {
    const int64_t width = step_.features / step_.groups, end = area.column + area.columns;
    for (int64_t at = area.column; at < end;) {
      const int64_t group = at / width, until = std::min(end, (group + 1) * width);
      const int64_t first = at / 16 * 16, count = RoundUp(until, 16) - first;
      if (until - at == area.columns)
        return MultiplyGroup(area, group, first, count, own.sums, own);
      MultiplyGroup(area, group, first, count, own.spare_sums, own);
      for (int64_t row = 0; row < area.rows; ++row) {
        std::copy_n(own.spare_sums + row * count + at - first, until - at,
                    own.sums + row * area.stride + at - area.column);
      }
      at = until;
    }
  }

  void Reduce(const Area& area, const Workspace& own) const {
    WindowJob job{step_.source == Source::kMaximum ? Reduction::kMaximum : Reduction::kSum,
                  TableOf(area, area.column, area.columns, own),
                  area.rows,
                  nullptr,
                  0,
                  own.sums,
                  area.stride};
    if (weights_.floats) {
      job.reduction = Reduction::kFloatsTimesWeights;
      job.weights = weights_.floats + area.column * taps_;
      job.weight_stride = kFloatPanel;
    } else if (step_.IsInt8()) {
      job.reduction = Reduction::kCodesTimesWeights;
      job.weights = weights_.panels + area.column;
      job.weight_stride = weights_.panel_width;
    }
    const bool is_long_sum = job.reduction == Reduction::kSum && taps_ > kMostTapsInOneSum;
    is_long_sum ? SumInParts(job) : kernels_.reduce_windows(job);
  }

  void SumInParts(WindowJob job) const {
    float* const out = static_cast<float*>(job.out);
    const int64_t channels = job.windows.channels;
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
    for (int64_t tap = 0; tap < taps_; tap += kMostTapsInOneSum) {
      job.windows.pixels = table + tap * job.windows.stride;
      job.windows.taps = std::min(kMostTapsInOneSum, taps_ - tap);
      kernels_.reduce_windows(job);
      each([](double& total, float part) { total += part; });
    }
    each([](double total, float& sum) { sum = total; });
  }

  void StoreSums(const Area& area, const Workspace& own) const {
    const uint32_t zero_point = arrays_.scale.zero_point;
    for (int64_t row = 0; row < area.rows; ++row) {
      int32_t* const to =
          reinterpret_cast<int32_t*>(arrays_.out) + (area.row + row) * step_.features + area.column;
      for (int64_t n = 0; n < area.columns; ++n) {
        to[n] = own.sums[row * area.stride + n] - zero_point * weights_.sums[area.column + n];
      }
    }
  }

  void Finish(const Area& area, const Workspace& own) const {
    const int64_t corner = area.row * step_.features + area.column;
    const auto from = [](auto* array, int64_t offset) { return array ? array + offset : nullptr; };
    const bool reads_pixels = step_.source == Source::kPixels;
    const bool has_integers = step_.IsInt8() && !ScalesEachGroup();
    PixelJob job{
        reads_pixels ? static_cast<const void*>(image_.data + corner * sizeof(float)) : own.sums,
        reads_pixels ? step_.features : area.stride,
        area.rows,
        area.columns,
        arrays_.codes ? arrays_.scale : RowScale{1, 0},
        window_codes_ && has_integers ? window_codes_->Scales(own.member) : nullptr,
        from(has_integers ? weights_.scales : nullptr, area.column),
        from(has_integers ? weights_.sums : nullptr, area.column),
        from(step_.product.bias, area.column),
        from(step_.affine, area.column),
        from(step_.affine, step_.features + area.column),
        from(arrays_.gates, area.column),
        from(arrays_.residual, corner),
        step_.residual_last,
        step_.activation,
        step_.low,
        step_.high,
        nullptr,
        {},
        step_.features};
    // The floats go last, since they may overwrite the residual.
    for (size_t i = 0; i < std::max<size_t>(outputs_.size(), 1); ++i) {
      if (i + 1 >= outputs_.size()) job.out = from(arrays_.out, corner);
      if (!outputs_.empty()) {
        const CodeOutput& next = outputs_[i];
        job.next = {from(next.codes, corner), from(next.factors, area.column), next.scale,
                    next.in_depth_order, own.extents + i};
      }
      kernels_.finish_pixels(job);
    }
  }

  void RunTile(int64_t block, int64_t strip, const Workspace& own) const {
    const int64_t row = block * tiling_.rows, column = strip * tiling_.columns;
    const int64_t columns = std::min(tiling_.columns, step_.features - column);
    const Area area{block,  row,     std::min(tiling_.rows, pixels_ - row),
                    column, columns, RoundUp(columns, 16)};
    if (step_.source == Source::kConvolution) {
      Multiply(area, own);
    } else if (step_.source != Source::kPixels) {
      Reduce(area, own);
    }
    step_.gives_sums ? StoreSums(area, own) : Finish(area, own);
  }

  const Kernels& kernels_ = *ThisMachine().kernels;
  const NetworkStep& step_;
  const Weights& weights_;
  const StepArrays arrays_;
  const std::vector<CodeOutput>& outputs_;
  Team& team_;
  const int64_t pixels_, taps_, element_bytes_, row_bytes_;
  const Tiling tiling_;
  const Access access_;
  const int64_t source_bytes_, sums_bytes_, member_bytes_;
  const Scratch<char> memory_;
  const Pixels image_;
  std::optional<WindowCodes> window_codes_;
};

}  // namespace

bool ReadsInDepthOrder(const NetworkStep& step) {
  return step.source == Source::kConvolution && step.IsInt8() &&
         step.channels / step.groups % 8 == 0;
}

void RunStep(const NetworkStep& step, const StepArrays& arrays,
             const std::vector<CodeOutput>& outputs, Backend backend, Team& team) {
  if (step.source == Source::kDepthwise && step.IsInt8() && !arrays.codes) {
    const InFloat in_float(step);
    return StepRun(in_float.step(), arrays, outputs, backend, team).Run();
  }
  StepRun(step, arrays, outputs, backend, team).Run();
}

void QuantizePixels(const float* floats, int64_t pixels, int64_t channels, CodeOutput output,
                    Team& team) {
  const auto run = [&](const float* from, int64_t count, int64_t width, const CodeOutput& to) {
    NetworkStep step;
    step.channels = step.features = width;
    step.window.axes[2].size = step.window.axes[2].outputs = count;
    if (count)
      RunStep(step, {nullptr, {}, from, nullptr, nullptr, nullptr}, {to}, Backend::kNative, team);
  };
  // Pixels of a few channels are taken many at a time, to fill the vectors.
  constexpr int64_t kJoined = 64;
  if (channels < 16) {
    float factors[16 * kJoined];
    for (int64_t i = 0; i < channels * kJoined; ++i)
      factors[i] = output.factors ? output.factors[i % channels] : 1;
    CodeOutput joined = output;
    joined.factors = factors;
    run(floats, pixels / kJoined, channels * kJoined, joined);
    const int64_t done = pixels / kJoined * kJoined * channels;
    floats += done;
    output.codes += done;
    pixels %= kJoined;
  }
  run(floats, pixels, channels, output);
}

}  // namespace jaxint8
