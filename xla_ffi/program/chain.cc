#include "program/chain.h"

#include <atomic>
#include <cmath>
#include <cstring>

#include "base/profile.h"

namespace jaxint8 {
namespace {

constexpr int64_t kMostStages = 6, kFewestLinesOfAPart = 3;
constexpr double kMostLinesMadeTwice = 0.6;  // The most recomputed lines, as a share of an image's.

std::atomic<int64_t> chains_run[2];

// Smaller bands lose more to their setup than they gain, even where L2 is small.
int64_t BandBytes() { return std::max<int64_t>(ThisMachine().l2_bytes / 2, 256 << 10); }

bool HasWindow(const Stage& stage) {
  return stage.head != Head::kCopy && !stage.window.IsPointwise();
}

int64_t Span(const WindowAxis& axis) { return (axis.taps - 1) * axis.dilation + 1; }

// Whether the lines under its windows follow one another, and none has only padding.
bool SlidesDown(const Stage& stage) {
  if (stage.head == Head::kCopy) return true;
  const auto& [depth, height, width] = stage.window.axes;
  const bool multiplies = stage.head == Head::kConvolution || stage.head == Head::kDepthwise;
  if (!multiplies || stage.out->type == Type::kSums) return false;
  return !HasWindow(stage) || (depth.size * depth.outputs * depth.taps == 1 && depth.before == 0 &&
                               stage.window.edge == Edge::kZeros && height.input_dilation == 1 &&
                               height.stride <= Span(height) && height.before < Span(height) &&
                               (height.outputs - 1) * height.stride - height.before < height.size);
}

// Whether all that the stage makes is the next one's input.
bool Feeds(const Stage& stage, const Program& program) {
  const Stage& next = (&stage)[1];
  const Buffer& made = stage.Final();
  if (next.joins != Joins::kSegment || !stage.StoresOnlyFinal()) return false;
  if (!next.codes) return next.input == &made && made.home == Home::kItem && stage.writes.empty();
  return made.home == Home::kTile && stage.writes.size() == 1 &&
         &program.stages[stage.writes[0].reader] == &next && stage.writes[0].count == made.width &&
         made.width == next.codes->width;
}

// How the lines of a chain's stages depend on one another.
class Lines {
 public:
  explicit Lines(Stages chain) : stages_(chain.first), count_(chain.last - chain.first) {
    const Stage* const first = std::find_if(chain.first, chain.last, HasWindow);
    const WindowAxis& height = (first < chain.last ? first : chain.last - 1)->window.axes[1];
    int64_t lines = height.size;
    for (int64_t at = 0; at < count_; ++at) {
      const Stage& stage = stages_[at];
      heights_[at] = HasWindow(stage) ? stage.window.axes[1] : WindowAxis{lines, lines};
      agree_ &= heights_[at].size == lines && stage.pixels % heights_[at].outputs == 0;
      lines = heights_[at].outputs;
    }
  }

  bool agree() const { return agree_; }
  int64_t count() const { return count_; }
  const WindowAxis& height(int64_t at) const { return heights_[at]; }
  int64_t OfResult() const { return heights_[count_ - 1].outputs; }
  int64_t Pixels(int64_t at) const { return stages_[at].pixels / heights_[at].outputs; }
  // The bytes in a line that stage `at` passes to the next.
  int64_t Bytes(int64_t at) const {
    return Pixels(at) * stages_[at].out->width * (stages_[at + 1].codes ? 1 : sizeof(float));
  }

  // Begin is the first input line that stage `at` needs for its lines from `line` on. End is the
  // end of those that it needs for the lines before `line`. Lines that no window reaches count too,
  // since the range check covers them.
  int64_t Begin(int64_t at, int64_t line) const {
    return line ? std::max<int64_t>(line * heights_[at].stride - heights_[at].before, 0) : 0;
  }
  int64_t End(int64_t at, int64_t line) const {
    const WindowAxis& own = heights_[at];
    if (line == 0 || line == own.outputs) return line ? own.size : 0;
    return std::min((line - 1) * own.stride - own.before + Span(own), own.size);
  }

  // Returns how many lines of the result one band has.
  int64_t OfABand() const {
    int64_t bytes = 0;
    for (int64_t at = 0; at + 1 < count_; ++at) bytes += Bytes(at) * heights_[at].outputs;
    return CeilDiv(OfResult(), CeilDiv(bytes, BandBytes()));
  }

 private:
  const Stage* const stages_;
  const int64_t count_;
  WindowAxis heights_[kMostStages];
  bool agree_ = true;
};

// Some lines of a stage, as a stage of its own whose buffers all have addresses.
class BandStage {
 public:
  // The band reads the input's lines [top, bottom). Its final floats go to `floats`, unless null.
  BandStage(const Stage& whole, const Frame& frame, Area area, int64_t lines, int64_t first_line,
            int64_t top, int64_t bottom, float* floats)
      : stage_(whole) {
    buffers_.reserve(3 + whole.epilogue.affine.size() + 4 * whole.tail.size());
    const auto place = [&](const Buffer*& pointer) {
      if (!pointer) return;
      Buffer b = *pointer;
      if (floats && pointer == &whole.Final()) {
        b.data = reinterpret_cast<char*>(floats), b.stride = b.width;
        b.home = Home::kResult, b.first = 0;
      } else if (b.home != Home::kTile) {
        b.data =
            reinterpret_cast<char*>(const_cast<float*>(frame.At(b, whole.pixels, area.row).data));
        b.home = Home::kResult, b.first = 0;
      }
      if (b.pixels == whole.pixels) b.pixels = area.rows, b.shared = false;
      pointer = &buffers_.emplace_back(b);
    };
    place(stage_.out), place(stage_.epilogue.residual);
    for (AffineStep& step : stage_.epilogue.affine) place(step.vector);
    for (Step& step : stage_.tail) {
      place(step.out);
      for (int i = 0; i < step.operation->operands; ++i) place(step.operands[i]);
    }
    stage_.pixels = area.rows;
    if (HasWindow(whole)) {
      WindowAxis& height = stage_.window.axes[1];
      height.before += top - first_line * height.stride;
      height.size = bottom - top, height.outputs = lines;
    } else {
      stage_.window = {};
      stage_.window.axes[2].size = stage_.window.axes[2].outputs = area.rows;
    }
    Buffer& input = buffers_.emplace_back(*whole.input);
    input.pixels = stage_.window.Inputs(), stage_.input = &input;
  }

  const Stage& stage() const { return stage_; }

 private:
  Stage stage_;
  std::vector<Buffer> buffers_;
};

// What one thread has measured of the codes of one CodeWrite, for the range check.
struct alignas(64) Seen {
  Extent extent{};
  Tally tally;
};

// Whether a write covers all of its reader's channels. If several stages each write a part, the
// reader checks the range itself.
bool IsWhole(const CodeWrite& write, const Stage& reader) {
  return write.count == reader.codes->width;
}

struct ChainCall {
  Stages chain;
  Frame frame;
  HeadInput input;
  float* kept;
  Backend backend;
};

// Computes one thread's share of the result's lines.
class Part {
 public:
  Part(const ChainCall& call, int64_t first, int64_t end)
      : call_(call), lines_(call.chain), last_(lines_.count() - 1), end_(end) {
    const int64_t bands = CeilDiv(end - first, lines_.OfABand());
    band_lines_ = CeilDiv(end - first, bands);
    int64_t begin = first, own = first, writes = 0;
    for (int64_t at = last_; at >= 0; --at) {
      made_[at] = {begin, begin, own};
      begin = lines_.Begin(at, begin), own = lines_.End(at, own);
    }
    for (int64_t at = 0; at <= last_; ++at) {
      made_[at].first_write = writes;
      writes += call.chain.first[at].writes.size();
    }
    seen_.resize(writes), samples_.resize(writes);
  }

  std::vector<Seen> Run(double* seconds) {
    int64_t bytes = 0;
    for (int64_t at = 0; at < last_; ++at) {
      made_[at].offset = bytes;
      bytes += RoundUp(MostLines(at) * lines_.Bytes(at) + kRowSlack, kLineBytes);
    }
    const Scratch<char> memory(bytes);
    memory_ = memory.data(), seconds_ = seconds;
    while (made_[last_].end < end_) Make(last_, std::min(made_[last_].end + band_lines_, end_));
    return std::move(seen_);
  }

 private:
  // The lines [first, end) of a stage that are at hand. Those before `own` are also computed by
  // another thread.
  struct Made {
    int64_t first, end, own, offset = 0, first_write = 0;
  };

  int64_t MostLines(int64_t of) const {
    int64_t most = 0;
    for (int64_t line = made_[last_].end; line < end_; line += band_lines_) {
      int64_t begin = line, end = std::min(line + band_lines_, end_);
      for (int64_t at = last_; at > of; --at)
        begin = lines_.Begin(at, begin), end = lines_.End(at, end);
      most = std::max(most, end - begin);
    }
    return most;
  }

  char* LineOf(int64_t at, int64_t line) const {
    return memory_ + made_[at].offset + (line - made_[at].first) * lines_.Bytes(at);
  }

  // Returns the lines [top, bottom) of the input of stage `at`, and computes any that are missing.
  HeadInput InputOf(int64_t at, int64_t top, int64_t bottom) {
    const Stage& stage = call_.chain.first[at];
    const int64_t channels = stage.input->width;
    if (at == 0) {
      HeadInput input = call_.input;
      const int64_t skipped = top * (stage.input->pixels / lines_.height(0).size);
      if (input.codes) input.codes += skipped * channels;
      if (!input.codes) input.floats.data += skipped * input.floats.stride;
      return input;
    }
    Made& before = made_[at - 1];
    std::memmove(LineOf(at - 1, before.first), LineOf(at - 1, top),
                 (before.end - top) * lines_.Bytes(at - 1));
    before.first = top;
    if (before.end < bottom) Make(at - 1, bottom);
    const char* const line = LineOf(at - 1, top);
    if (stage.codes) return {reinterpret_cast<const uint8_t*>(line), ScaleOf(stage), {}};
    return {nullptr, {}, {reinterpret_cast<const float*>(line), channels, false}};
  }

  // Computes the next lines of stage `at`, up to `end`.
  void Make(int64_t at, int64_t end) {
    const Stage& stage = call_.chain.first[at];
    Made& made = made_[at];
    const int64_t top = lines_.Begin(at, made.end), bottom = lines_.End(at, end);
    const HeadInput input = InputOf(at, top, bottom);
    const Area area{made.end * lines_.Pixels(at), (end - made.end) * lines_.Pixels(at), 0, 0};
    char* const own = at < last_ ? LineOf(at, made.end) : nullptr;
    float* const kept =
        at == last_ && call_.kept ? call_.kept + area.row * stage.out->width : nullptr;
    const BandStage band(stage, call_.frame, area, end - made.end, made.end, top, bottom,
                         stage.writes.empty() ? reinterpret_cast<float*>(own) : nullptr);
    std::vector<CodeTarget> targets;
    for (size_t i = 0; !kept && i < stage.writes.size(); ++i) {
      const Stage& reader = ReaderOf(stage.writes[i]);
      uint8_t* const codes = own ? reinterpret_cast<uint8_t*>(own)
                                 : CodesOf(reader, call_.frame) + area.row * reader.codes->width;
      targets.push_back(
          TargetOf(stage.writes[i], reader, codes, &seen_[made.first_write + i].extent));
    }
    Frame frame = call_.frame;
    frame.first_item = 0;
    Team alone;
    const Finisher finisher(band.stage(), frame, targets, kept);
    RunByPixels(finisher, nullptr, frame, input, call_.backend, alone);
    const int64_t others =
        std::clamp(made.own * lines_.Pixels(at) - area.row, int64_t{0}, area.rows);
    for (size_t i = 0; i < targets.size(); ++i) {
      const Stage& reader = ReaderOf(stage.writes[i]);
      if (reader.product.range || !IsWhole(stage.writes[i], reader)) continue;
      std::optional<Samples>& samples = samples_[made.first_write + i];
      if (!samples) samples.emplace(*reader.usual_range, ImageOf(reader));
      samples->Add(targets[i].output.codes + others * reader.codes->width, area.row + others,
                   area.row + area.rows, seen_[made.first_write + i].tally);
    }
    made.end = end;
    if (const double took = stopwatch_.Lap()) seconds_[at] += took;
  }

  const Stage& ReaderOf(const CodeWrite& write) const {
    return call_.frame.program->stages[write.reader];
  }

  const ChainCall call_;  // A copy, as another core may have made it.
  const Lines lines_;
  const int64_t last_, end_;
  int64_t band_lines_;
  Made made_[kMostStages];
  std::vector<Seen> seen_;
  std::vector<std::optional<Samples>> samples_;
  char* memory_ = nullptr;
  double* seconds_ = nullptr;
  Stopwatch stopwatch_;
};

}  // namespace

bool RunsInBands(Stages chain, const Frame& frame, int threads) {
  const int64_t count = chain.last - chain.first;
  const auto feeds = [&](const Stage& stage) { return Feeds(stage, *frame.program); };
  if (count < 2 || count > kMostStages || frame.items > 1 || chain.last[-1].pixels == 1 ||
      !std::all_of(chain.first, chain.last, SlidesDown) ||
      !std::all_of(chain.first, chain.last - 1, feeds)) {
    return false;
  }
  const Lines lines(chain);
  if (!lines.agree()) return false;
  if (threads == 1) return lines.OfABand() < lines.OfResult();
  for (int64_t at = 1; at < count; ++at) {
    const WindowAxis& height = lines.height(at);
    if ((Span(height) - height.stride) * (threads - 1) > kMostLinesMadeTwice * height.size)
      return false;
  }
  return lines.OfResult() >= kFewestLinesOfAPart * threads;
}

bool RunInBands(Stages chain, const Frame& frame, const HeadInput& input, float* kept,
                KnownCodes* known, Backend backend, Team& team, double* seconds) {
  Stopwatch stopwatch;
  const ChainCall call{chain, frame, input, kept, backend};
  const int64_t lines = Lines(chain).OfResult(), parts = team.size();
  const int64_t count = chain.last - chain.first;
  std::vector<std::vector<Seen>> seen(parts);
  std::vector<double> spent(parts * count);
  team.Run(parts, [&](int64_t part, int) {
    seen[part] = Part(call, CeilDiv(part * lines, parts), CeilDiv((part + 1) * lines, parts))
                     .Run(&spent[part * count]);
  });
  double* const own_seconds = seconds + (chain.first - frame.program->stages.data());
  ShareOut(stopwatch.Lap(), spent,
           [&](size_t at, double share) { own_seconds[at % count] += share; });
  if (kept) return true;
  size_t at = 0;
  for (const Stage& stage : chain) {
    for (const CodeWrite& write : stage.writes) {
      const Stage& reader = frame.program->stages[write.reader];
      Extent extent = known[write.reader].extent;
      Tally tally;
      for (const std::vector<Seen>& part : seen) {
        const Extent& own = part[at].extent;
        extent = {std::min(extent.low, own.low), std::max(extent.high, own.high),
                  extent.fault + own.fault};
        tally.Add(part[at].tally);
      }
      ++at;
      std::optional<bool> accepted;
      if (IsWhole(write, reader)) {
        accepted =
            !std::isnan(extent.fault) &&
            (reader.product.range || Suits(*reader.usual_range, ImageOf(reader), extent, tally));
      }
      if (&stage + 1 == chain.last) {
        known[write.reader].extent = extent, known[write.reader].accepted = accepted;
      } else if (!*accepted) {
        return ++chains_run[false], false;
      }
    }
  }
  return ++chains_run[true], true;
}

int64_t ChainsRun(bool kept) { return chains_run[kept]; }

}  // namespace jaxint8
