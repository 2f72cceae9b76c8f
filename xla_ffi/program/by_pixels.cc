#include "program/by_pixels.h"

#include <cstring>
#include <utility>

#include "base/require.h"
#include "gemm/machine.h"
#include "gemm/multiply.h"
#include "program/bands.h"
#include "program/depthwise.h"
#include "program/endings.h"
#include "program/window_codes.h"

namespace jaxint8 {
namespace {

// How a tile gets at its windows.
enum class Access { kDirect, kTable, kTableOfLines, kBand, kGathered };

// A float32 total of more values would lose the low bits of each.
constexpr int64_t kMostTapsInOneSum = 256;

constexpr int64_t kMostThinRows = 256;

// The block and the group whose table or rows a member holds.
struct alignas(64) Loaded {
  int64_t block, group;
};

// Several items are one image, with a new outer axis.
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

class StageRun {
 public:
  StageRun(const Stage& stage, const Weights& weights, const Finisher& finisher,
           const Finisher* follower, const Frame& frame, const HeadInput& input, Backend backend,
           Team& team)
      : stage_(stage),
        weights_(weights),
        frame_(frame),
        input_(input),
        team_(team),
        finisher_(finisher),
        endings_(finisher, follower, frame, team.size()),
        window_(WindowOver(stage, frame.items)),
        pixels_(frame.items * stage.pixels),
        taps_(stage.head == Head::kResampling ? stage.resampling.Taps() : window_.Taps()),
        channels_(stage.input->width),
        features_(stage.out->width),
        element_bytes_(input.codes ? 1 : sizeof(float)),
        row_bytes_(weights.floats ? weights.depth * sizeof(float) : RoundUp(weights.depth, 8)),
        tiling_(TilingFor(backend)),
        access_(ChooseAccess()),
        is_thin_(IsThin(tiling_)),
        bands_(tiling_.in_bands ? std::optional(Bands(window_, channels_)) : std::nullopt),
        source_bytes_(RoundUp(kRowSlack + SourceBytes(), 64)),
        sums_bytes_(stage.head == Head::kCopy || is_thin_
                        ? 0
                        : tiling_.rows * tiling_.columns * sizeof(int32_t)),
        member_bytes_(sizeof(Loaded) + source_bytes_ + 2 * sums_bytes_),
        memory_(team.size() * member_bytes_ + PaddingValues() * element_bytes_ + kRowSlack),
        image_{input.codes ? reinterpret_cast<const char*>(input.codes)
                           : reinterpret_cast<const char*>(input.floats.data),
               &memory_[team.size() * member_bytes_],
               input.codes ? channels_ : input.floats.stride * element_bytes_} {
    if (RangesEachWindow())
      window_codes_.emplace(stage, window_, image_, tiling_.rows, team.size());
  }

  void Run() {
    if (access_ != Access::kDirect) FillPadding();
    for (int member = 0; member < team_.size(); ++member) *Of(member).loaded = {-1, -1};
    const int64_t blocks = CeilDiv(pixels_, tiling_.rows),
                  strips = CeilDiv(features_, tiling_.columns);
    // Threads divide whichever is larger, so that each reads only its own part of that.
    const bool by_strips = access_ != Access::kGathered && access_ != Access::kBand &&
                           weights_.depth * weights_.columns > window_.Inputs() * channels_;
    team_.Run(blocks * strips, [&](int64_t task, int member) {
      by_strips ? RunTile(task % blocks, task / blocks, Of(member))
                : RunTile(task / strips, task % strips, Of(member));
    });
    endings_.WidenExtents();
  }

 private:
  struct Workspace {
    int member;
    Loaded* loaded;
    char* source;
    int32_t *sums, *spare_sums;
  };
  struct Block : Area {
    int64_t block, stride;
  };

  Workspace Of(int member) const {
    char* const loaded = &memory_[member * member_bytes_];
    char* const sums = loaded + sizeof(Loaded) + source_bytes_;
    return {member, reinterpret_cast<Loaded*>(loaded), loaded + sizeof(Loaded),
            reinterpret_cast<int32_t*>(sums), reinterpret_cast<int32_t*>(sums + sums_bytes_)};
  }

  // Whether the epilogue multiplies too. A single strip of our tile is faster without that.
  bool IsThin(const Tiling& tiling) const {
    const bool has_dense_rows = window_.IsPointwise() || !ReadsInDepthOrder(stage_);
    const bool is_one_pass = finisher_.targets().size() <= 1 && stage_.out->type != Type::kSums;
    return kernels_.multiply_pixels && tiling.engine == ThisMachine().native &&
           stage_.head == Head::kConvolution && stage_.groups == 1 && input_.codes &&
           has_dense_rows && is_one_pass && row_bytes_ <= kMostThinDepth && features_ > 16 &&
           IsExactInOnePass(*tiling.engine, weights_);
  }

  // No sums have to stay in L1, so tiles grow for as long as the threads have plenty of them.
  Tiling Taller(Tiling tiling) const {
    const int64_t strips = CeilDiv(features_, tiling.columns);
    const int64_t fewest = team_.size() > 1 ? CeilDiv(8 * team_.size(), strips) : 1;
    const int64_t blocks = std::max(fewest, CeilDiv(pixels_, kMostThinRows));
    tiling.rows = RoundUp(std::max(tiling.rows, CeilDiv(pixels_, blocks)), 4);
    return tiling;
  }

  Tiling TilingFor(Backend backend) const {
    if (stage_.head == Head::kConvolution && weights_.panels) {
      const Tiling tiling = ChooseConvolutionTiling(backend, window_, channels_, features_,
                                                    stage_.groups, input_.codes, team_.size());
      return IsThin(tiling) ? Taller(tiling) : tiling;
    }
    const int64_t joined = finisher_.joined();
    const int64_t depth = stage_.head == Head::kConvolution ? row_bytes_ : 0;
    Tiling tiling = ChooseWindowTiling(
        backend, {{CeilDiv(pixels_, joined), depth, features_, /*is_int8=*/false}, taps_},
        team_.size());
    tiling.rows *= joined;
    return tiling;
  }

  // A table points at one pixel of padding. The others copy or read a line of it.
  int64_t PaddingValues() const {
    return channels_ * (access_ == Access::kTable ? 1 : window_.axes[2].taps);
  }

  int64_t SourceBytesOfARow() const {
    if (access_ == Access::kTableOfLines) return window_.Lines() * sizeof(char*) + row_bytes_;
    if (access_ != Access::kTable) return access_ == Access::kGathered ? row_bytes_ : 0;
    return taps_ * (sizeof(char*) + (stage_.head == Head::kResampling ? sizeof(float) : 0));
  }

  int64_t SourceBytes() const {
    return bands_ ? bands_->Of(0, tiling_.rows, false).Bytes() : tiling_.rows * SourceBytesOfARow();
  }

  bool RangesEachWindow() const { return weights_.panels && !input_.codes; }

  // The epilogue knows one scale for each row, so these sums become floats before it.
  bool ScalesEachGroup() const { return window_codes_ && stage_.groups > 1; }

  Access ChooseAccess() const {
    if (RangesEachWindow()) return Access::kGathered;
    if (tiling_.in_bands) return Access::kBand;
    if (stage_.head != Head::kConvolution) {
      return stage_.head == Head::kCopy ? Access::kDirect : Access::kTable;
    }
    if (window_.IsPointwise() && stage_.groups == 1 &&
        (weights_.floats ? input_.floats.stride == channels_ : ReadsInDepthOrder(stage_))) {
      return Access::kDirect;
    }
    const bool in_place = ReadsInDepthOrder(stage_) && tiling_.engine->Supports(Source::kTable) &&
                          IsExactInOnePass(*tiling_.engine, weights_);
    if (!in_place) return Access::kGathered;
    // With few channels, a tile would spend much of its time going from tap to tap.
    const WindowAxis& width = window_.axes[2];
    const bool taps_touch = stage_.groups == 1 && width.dilation * width.input_dilation == 1;
    const bool by_lines = taps_touch && width.taps > 1 && channels_ <= 128 && width.size >= 16;
    return by_lines ? Access::kTableOfLines : Access::kTable;
  }

  void FillPadding() const {
    char* const padding = const_cast<char*>(image_.padding);
    if (input_.codes) {
      std::memset(padding, input_.scale.zero_point, PaddingValues());
    } else {
      std::fill_n(reinterpret_cast<float*>(padding), PaddingValues(), stage_.fill);
    }
  }

  float* SampleWeights(const Workspace& own) const {
    return reinterpret_cast<float*>(own.source + tiling_.rows * taps_ * sizeof(char*));
  }

  Windows TableOf(const Block& area, int64_t channel, int64_t channels,
                  const Workspace& own) const {
    const char** const table = reinterpret_cast<const char**>(own.source);
    const bool is_loaded = std::exchange(own.loaded->block, area.block) == area.block;
    const char* const zeros = input_.scale.zero_point == 0 ? image_.padding : nullptr;
    if (access_ == Access::kTableOfLines) {
      char* const copies = own.source + tiling_.rows * window_.Lines() * sizeof(char*);
      if (!is_loaded) FindLines(window_, image_, area.row, area.rows, table, copies);
      return {table, window_.Lines(), area.rows, 0, PaddingValues(), zeros};
    }
    if (!is_loaded && stage_.head == Head::kResampling) {
      FindSamples(stage_.resampling, image_, stage_.input->pixels, area.row, area.rows, table,
                  SampleWeights(own));
    } else if (!is_loaded) {
      FindPixels(window_, image_, area.row, area.rows, table);
    }
    return {table, taps_, area.rows, channel * element_bytes_, channels, zeros};
  }

  const char* RowsOf(const Block& area, int64_t group, const Workspace& own) const {
    if (access_ == Access::kDirect) return image_.data + area.row * image_.stride;
    if (own.loaded->block == area.block && own.loaded->group == group) return own.source;
    *own.loaded = {area.block, group};
    uint8_t* const codes = reinterpret_cast<uint8_t*>(own.source);
    if (window_codes_) {
      window_codes_->Write(area.row, area.rows, group, own.member, codes);
      return own.source;
    }
    const int64_t bytes = channels_ / stage_.groups * element_bytes_;
    GatherWindows(window_, image_, area.row, area.rows,
                  {group * bytes, bytes, own.source, row_bytes_, input_.codes != nullptr});
    if (input_.codes && !ReadsInDepthOrder(stage_)) {
      kernels_.order_depth(codes, area.rows * row_bytes_);
    }
    return own.source;
  }

  // Columns [first, first + count) of the weights, which are multiples of 16 within one strip.
  void MultiplyGroup(const Block& area, int64_t group, int64_t first, int64_t count, int32_t* sums,
                     const Workspace& own) const {
    const Destination destination = finisher_.DestinationOf(frame_, area.row, first);
    if (weights_.floats) {
      const float* const panel = weights_.floats +
                                 first / kFloatPanel * kFloatPanel * weights_.depth +
                                 first % kFloatPanel;
      kernels_.multiply_float({reinterpret_cast<const float*>(RowsOf(area, group, own)), panel,
                               area.rows, weights_.depth, count, reinterpret_cast<float*>(sums)});
    } else if (access_ == Access::kTable || access_ == Access::kTableOfLines) {
      const int64_t channels = channels_ / stage_.groups;
      kernels_.multiply_windows(
          TileOf(nullptr, area.rows, weights_, first, count, sums, destination),
          TableOf(area, group * channels, channels, own));
    } else if (access_ == Access::kBand) {
      const Band band = bands_->Of(area.row, area.rows, input_.scale.zero_point == 0);
      if (std::exchange(own.loaded->block, area.block) != area.block) {
        bands_->Write(band, area.row, image_, own.source);
      }
      MultiplyTile(*tiling_.engine, reinterpret_cast<const uint8_t*>(own.source), area.rows,
                   weights_, first, count, sums, destination, &band);
    } else {
      MultiplyTile(*tiling_.engine, reinterpret_cast<const uint8_t*>(RowsOf(area, group, own)),
                   area.rows, weights_, first, count, sums, destination);
    }
    if (ScalesEachGroup()) {
      kernels_.finish({sums, count, area.rows, count, window_codes_->Scales(own.member),
                       weights_.scales + first, weights_.sums + first, nullptr, Activation::kNone,
                       nullptr, 0, reinterpret_cast<float*>(sums), count});
    }
  }

  // Each group multiplies the vectors of columns that it has a part in, and keeps its own columns.
  void Multiply(const Block& area, const Workspace& own) const {
    const int64_t width = features_ / stage_.groups, end = area.column + area.columns;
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

  void Reduce(const Block& area, const Workspace& own) const {
    WindowJob job{stage_.head == Head::kMaximum ? Reduction::kMaximum : Reduction::kSum,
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
    } else if (weights_.panels) {
      job.reduction = Reduction::kCodesTimesWeights;
      job.weights = weights_.panels + area.column;
      job.weight_stride = weights_.panel_width;
    } else if (stage_.head == Head::kResampling) {
      job.reduction = Reduction::kWeightedSum;
      job.weights = SampleWeights(own);
      job.weight_stride = area.rows;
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

  void StoreSums(const Block& area, const Workspace& own) const {
    const uint32_t zero_point = input_.scale.zero_point;
    for (int64_t row = 0; row < area.rows; ++row) {
      const float* const pixel = frame_.At(*stage_.out, stage_.pixels, area.row + row).data;
      int32_t* const to = reinterpret_cast<int32_t*>(const_cast<float*>(pixel)) + area.column;
      for (int64_t n = 0; n < area.columns; ++n) {
        to[n] = own.sums[row * area.stride + n] - zero_point * weights_.sums[area.column + n];
      }
    }
  }

  void RunTile(int64_t block, int64_t strip, const Workspace& own) const {
    const int64_t row = block * tiling_.rows, column = strip * tiling_.columns;
    const int64_t columns = std::min(tiling_.columns, features_ - column);
    const Block area{
        {row, std::min(tiling_.rows, pixels_ - row), column, columns}, block, RoundUp(columns, 16)};
    Sums sums{own.sums, area.stride, weights_.panels && !ScalesEachGroup()};
    if (stage_.head == Head::kCopy) {
      sums = {input_.floats.data + row * input_.floats.stride + column, input_.floats.stride};
    } else if (is_thin_) {
      sums.data = RowsOf(area, 0, own), sums.stride = row_bytes_ / sizeof(int32_t);
      sums.thin = {weights_.panels, weights_.panel_width, weights_.panel_bytes, column};
    } else {
      stage_.head == Head::kConvolution ? Multiply(area, own) : Reduce(area, own);
    }
    if (stage_.out->type == Type::kSums) return StoreSums(area, own);
    if (input_.codes) sums.scale = input_.scale;
    if (window_codes_ && sums.are_integers) sums.scales = window_codes_->Scales(own.member);
    endings_.Finish(area, sums, own.member);
  }

  const Kernels& kernels_ = *ThisMachine().kernels;
  const Stage& stage_;
  const Weights& weights_;
  const Frame& frame_;
  const HeadInput input_;
  Team& team_;
  const Finisher& finisher_;
  const Endings endings_;
  const Window window_;
  const int64_t pixels_, taps_, channels_, features_, element_bytes_, row_bytes_;
  const Tiling tiling_;
  const Access access_;
  const bool is_thin_;
  const std::optional<Bands> bands_;
  const int64_t source_bytes_, sums_bytes_, member_bytes_;
  const Scratch<char> memory_;
  const Pixels image_;
  std::optional<WindowCodes> window_codes_;
};

}  // namespace

bool ReadsInDepthOrder(const Stage& stage) {
  return stage.head == Head::kConvolution && stage.IsInt8() &&
         stage.input->width / stage.groups % 8 == 0;
}

Tiling ChooseConvolutionTiling(Backend backend, const Window& window, int64_t channels,
                               int64_t features, int64_t groups, bool has_codes, int threads) {
  const int64_t own = channels / groups;
  WindowShape shape{{window.Outputs(), RoundUp(window.Taps() * own, 8), features}, window.Taps()};
  shape.is_grouped = groups > 1;
  shape.has_table = has_codes && own % 8 == 0 && (groups > 1 || !window.IsPointwise());
  if (has_codes && groups == 1 && Bands::Suit(window, channels)) {
    shape.band_width = window.axes[2].outputs;
  }
  return ChooseWindowTiling(backend, shape, threads);
}

void RunByPixels(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                 const HeadInput& input, Backend backend, Team& team) {
  const Stage& stage = finisher.stage();
  Require(input.codes || stage.out->type != Type::kSums, "exact sums need finite inputs");
  if (RunsByLines(stage, input)) return RunByLines(finisher, follower, frame, input, team);
  std::optional<InFloat> in_float;
  if (stage.head == Head::kDepthwise && stage.IsInt8() && !input.codes) in_float.emplace(stage);
  const Weights& weights = in_float ? in_float->weights : stage.product.weights;
  StageRun(stage, weights, finisher, follower, frame, input, backend, team).Run();
}

}  // namespace jaxint8
