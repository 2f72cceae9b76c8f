// Runs items through the sections of a program. As it goes, it decides whether each convolution
// reads codes (uint8 activations) or floats.
#include <cmath>
#include <memory>

#include "base/pages.h"
#include "base/profile.h"
#include "base/require.h"
#include "gemm/machine.h"
#include "program/by_pixels.h"
#include "program/by_rows.h"
#include "program/chain.h"
#include "program/taps.h"

namespace jaxint8 {
namespace {

// Small images go through the stages together, until they have about this many pixels.
constexpr int64_t kPixelsAtOnce = 384;
constexpr int64_t kWaryStages = 4;
// A stage with fewer multiply-adds is over before another thread could join in.
constexpr int64_t kLeastSharedWork = 200'000;

// Returns the stages from `first` on that are joined by `joins` or something closer.
Stages Joined(const Stage* first, const Stage* end, Joins joins) {
  return {first, std::find_if(first + 1, end, [&](const Stage& s) { return s.joins < joins; })};
}

// Some items, taken through every stage of a section.
class SectionRun {
 public:
  SectionRun(Stages section, const Frame& frame, bool has_scratch, Backend backend, Team& team)
      : section_(section),
        frame_(frame),
        backend_(backend),
        team_(team),
        bytes_(has_scratch ? frame.program->item_lines * kLineBytes * frame.items + kRowSlack : 0),
        memory_(bytes_),
        inputs_(has_scratch ? frame.program->stages.size() : 0) {
    frame_.item = memory_.data();
    PreferHugePages(memory_.data(), bytes_);
  }

  // `seconds` has an entry for each stage of the program.
  void Run(double* seconds) {
    for (const Stage* stage = section_.first; stage < section_.last;) {
      const Stages segment = Joined(stage, section_.last, Joins::kSegment);
      double* const own = seconds + (stage - frame_.program->stages.data());
      if (stage->RunsByRows() && !stage->totals) {
        RunByRows(segment, frame_, backend_, team_, own);
      } else if (stage->totals) {
        Stopwatch stopwatch;
        RunTotals(*stage, frame_, team_);
        *own += stopwatch.Lap();
      } else if (!ComputeInBands(segment, seconds)) {
        ComputeInTurn(segment, own);
      }
      stage = segment.last;
    }
  }

 private:
  using Floats = std::shared_ptr<const Scratch<float>>;

  int64_t NumberOf(const Stage& stage) const { return &stage - frame_.program->stages.data(); }

  bool Accepts(const Stage& reader) {
    KnownCodes& input = inputs_[reader.codes_of];
    if (input.accepted) return *input.accepted;
    return input.accepted.emplace(
        !std::isnan(input.extent.fault) &&
        (reader.product.range ||
         Suits(*reader.usual_range, ImageOf(reader), input.extent, CodesOf(reader, frame_))));
  }

  HeadInput InputOf(const Stage& stage) {
    if (stage.codes && Accepts(stage)) return {CodesOf(stage, frame_), ScaleOf(stage), {}};
    // An image of low magnitude or contrast, or one that fails twice running, is likely to fail
    // again. Its floats cost far less than running a stage twice.
    if (const int64_t at = NumberOf(stage); stage.codes && at > last_declined_) {
      const bool is_faint =
          stage.usual_range && Holds(*stage.usual_range, inputs_[stage.codes_of].extent);
      if (is_faint || at - last_declined_ <= 2) wary_until_ = at + kWaryStages;
      last_declined_ = at;
    }
    const Buffer& x = *stage.input;
    if (x.home != Home::kTile) return {nullptr, {}, frame_.At(x, x.pixels, 0)};
    const Floats& floats = inputs_[stage.codes_of].floats;
    Require(floats != nullptr, "a stage of the program has no input");
    return {nullptr, {}, {floats->data(), x.width, false}};
  }

  bool IsWary(const Stage& stage) const { return NumberOf(stage) < wary_until_; }

  Team& TeamOf(const Stage& stage) {
    const int64_t depth = std::max(stage.product.weights.depth, stage.window.Taps()) + 32;
    return 1.0 * frame_.items * stage.pixels * stage.out->width * depth < kLeastSharedWork ? alone_
                                                                                           : team_;
  }

  bool LacksFloats(const Stage& maker, const CodeWrite& write) const {
    const Buffer& x = *frame_.program->stages[write.reader].input;
    if (x.home != Home::kTile) return IsUnstoredPart(maker, write, x);
    return maker.Final().home == Home::kTile && x.width == maker.out->width;
  }

  void Serve(const CodeWrite& write, const Floats& floats) {
    const Buffer& x = *frame_.program->stages[write.reader].input;
    if (x.home == Home::kTile) {
      inputs_[write.reader].floats = floats;
      return;
    }
    float* const part = const_cast<float*>(frame_.At(x, x.pixels, 0).data) + write.to;
    ThisMachine().kernels->copy_rows(
        {{{floats->data(), write.count, false}}, x.pixels, write.count, part, x.stride});
  }

  static float* Keep(const Stage& stage, Floats& kept) {
    kept = std::make_shared<const Scratch<float>>(stage.pixels * stage.out->width);
    return kept->data();
  }

  Finisher FinisherOf(const Stage& stage, Floats& kept) {
    std::vector<CodeTarget> targets;
    for (const CodeWrite& write : stage.writes) {
      const Stage& reader = frame_.program->stages[write.reader];
      targets.push_back(
          TargetOf(write, reader, CodesOf(reader, frame_), &inputs_[write.reader].extent));
      // A pool that follows its convolution cannot run again.
      const bool is_pooled = stage.joins == Joins::kLoop && stage.head != Head::kCopy;
      if ((IsWary(stage) || is_pooled) && !kept && LacksFloats(stage, write)) Keep(stage, kept);
    }
    return {stage, frame_, std::move(targets), kept ? kept->data() : nullptr};
  }

  // Gives the stage's floats to each reader whose range check fails. If they were not kept, it
  // calls again(floats) to recompute them.
  template <typename Again>
  void ServeReaders(const Stage& stage, Floats& kept, const Again& again) {
    for (const CodeWrite& write : stage.writes) {
      if (!LacksFloats(stage, write) || Accepts(frame_.program->stages[write.reader])) continue;
      if (!kept) again(Keep(stage, kept));
      Serve(write, kept);
    }
  }

  void ServeReaders(const Stage& stage, const HeadInput& input, Floats& kept) {
    ServeReaders(stage, kept, [&](float* floats) {
      RunByPixels({stage, frame_, {}, floats}, nullptr, frame_, input, backend_, TeamOf(stage));
    });
  }

  void ForgetInput(const Stage& stage) {
    const Stage* const next = &stage + 1;
    if (stage.codes && (next == section_.last || next->codes != stage.codes)) {
      inputs_[stage.codes_of].floats.reset();
    }
  }

  void Compute(const Stage& stage, const Stage* copy) {
    const HeadInput input = InputOf(stage);
    Floats kept, copy_kept;
    const Finisher finisher = FinisherOf(stage, kept);
    std::optional<Finisher> follower;
    if (copy) follower.emplace(FinisherOf(*copy, copy_kept));
    RunByPixels(finisher, copy ? &*follower : nullptr, frame_, input, backend_, TeamOf(stage));
    ServeReaders(stage, input, kept);
    if (copy) ServeReaders(*copy, InputOf(*copy), copy_kept);
    ForgetInput(stage);
  }

  void ComputeInTurn(Stages segment, double* seconds) {
    Stopwatch stopwatch;
    for (const Stage *stage = segment.first, *end; stage < segment.last; stage = end) {
      end = Joined(stage, segment.last, Joins::kLoop).last;
      Compute(*stage, end > stage + 1 ? stage + 1 : nullptr);
      seconds[stage - segment.first] += stopwatch.Lap();
    }
  }

  // Runs a chain depth first if it can, and returns whether it did. Floats that are kept round
  // their codes differently, so it never does while any would be.
  bool ComputeInBands(Stages chain, double* seconds) {
    if (!RunsInBands(chain, frame_, team_.size())) return false;
    const HeadInput input = InputOf(*chain.first);
    const auto run = [&](float* kept) {
      return RunInBands(chain, frame_, input, kept, inputs_.data(), backend_, team_, seconds);
    };
    if (IsWary(*chain.first) || !run(nullptr)) return false;
    Floats kept;
    ServeReaders(chain.last[-1], kept, run);
    ForgetInput(*chain.first);
    return true;
  }

  const Stages section_;
  Frame frame_;
  const Backend backend_;
  Team& team_;
  Team alone_;
  const int64_t bytes_;
  const Scratch<char> memory_;
  std::vector<KnownCodes> inputs_;
  int64_t last_declined_ = -1 - kWaryStages, wary_until_ = 0;  // Numbers of stages.
};

// Whether a section needs scratch for each item. A segment of rows that needs none takes all the
// items, a block at a time.
bool NeedsItemScratch(Stages section) {
  const auto is_there = [](const Buffer* b) { return b && b->home == Home::kItem; };
  for (const Stage& s : section) {
    const bool is_segment =
        s.RunsByRows() && !s.totals && (&s == section.first || s.joins >= Joins::kSegment);
    if (!is_segment || is_there(s.input) || is_there(s.out) || is_there(s.epilogue.residual)) {
      return true;
    }
    for (const Step& step : s.tail) {
      if (is_there(step.out) || std::any_of(step.operands, step.operands + 3, is_there))
        return true;
    }
  }
  return false;
}

// Returns how many items go through a section together. That changes no result, since a stage that
// shares a range across an image takes only one.
int64_t ItemsAtOnce(Stages section, int64_t items) {
  int64_t pixels = 1;
  for (const Stage& stage : section) {
    const WindowAxis& outer = stage.window.axes[0];
    const bool is_idle = std::max({outer.size, outer.outputs, outer.taps, outer.stride,
                                   outer.input_dilation}) == 1 &&
                         outer.before == 0;
    if (!is_idle || stage.codes || !stage.writes.empty()) return 1;
    pixels = std::max({pixels, stage.pixels, stage.input ? stage.input->pixels : 1});
  }
  return std::clamp<int64_t>(kPixelsAtOnce / pixels, 1, items);
}

// `seconds` has an entry for each stage of each member.
void RunSection(Stages section, const Frame& whole, Backend backend, Team& team, double* seconds) {
  const Program& program = *whole.program;
  const bool has_scratch = NeedsItemScratch(section);
  const int64_t items = section.first->once ? 1 : program.items;
  const int64_t size = has_scratch ? ItemsAtOnce(section, items) : items;
  const auto run = [&](int64_t group, Team& own, int member) {
    Frame frame = whole;
    frame.first_item = group * size, frame.items = std::min(size, items - group * size);
    SectionRun(section, frame, has_scratch, backend, own)
        .Run(seconds + member * program.stages.size());
  };
  // Threads that have items of their own never meet. They share the stages of those left over.
  const int64_t groups = CeilDiv(items, size), even = groups / team.size() * team.size();
  team.Run(even, [&](int64_t group, int member) {
    Team alone;
    run(group, alone, member);
  });
  for (int64_t group = even; group < groups; ++group) run(group, team, 0);
}

void MarkColdWeights(Program& program) {
  int64_t bytes = 0;
  for (const Stage& stage : program.stages) {
    bytes += ShapeOf(1, stage.product.weights).WeightBytes();
  }
  for (Stage& stage : program.stages) {
    stage.product.weights.cold = stage.head == Head::kProduct && !StaysInL2({1, 1, bytes});
  }
}

}  // namespace

void RunProgram(Program& program, Backend backend, Pool& pool) {
  if (program.items == 0 || program.stages.empty()) return;
  Stopwatch stopwatch;
  MarkColdWeights(program);
  const Stages all{program.stages.data(), program.stages.data() + program.stages.size()};
  std::vector<ProductShape> shapes;
  AddShapes(all, program.items, shapes);
  Team team(pool, ChooseRowSplit(backend, shapes, pool.Threads()).threads), alone;
  if (all.first->once) team.SummonAll();
  for (const Buffer& b : program.buffers) {
    if (b.home != Home::kResult || b.first) continue;
    PreferHugePages(b.data, program.items * b.pixels * b.stride * b.ElementBytes());
  }
  const TapWeights taps(program, team);
  const Scratch<char> shared(program.shared_lines * kLineBytes);
  const Scratch<char> call(program.call_lines * kLineBytes * program.items);
  std::vector<double> seconds(team.size() * program.stages.size());
  for (const Stage* stage = all.first; stage < all.last;) {
    const Stages section = Joined(stage, all.last, Joins::kSection);
    RunSection(section, {&program, shared.data(), call.data()}, backend, stage->once ? alone : team,
               seconds.data());
    stage = section.last;
  }
  ShareOut(stopwatch.Lap(), seconds, [&](size_t part, double share) {
    const Stage& stage = program.stages[part % program.stages.size()];
    if (share == 0) return;
    const Weights& weights = stage.product.weights;
    const std::string_view other = stage.matrix         ? "floats"
                                   : stage.RunsByRows() ? "steps"
                                                        : "pixels";
    AddToProfile(weights.panels || weights.floats ? ProfileKey(weights) : other, share);
  });
}

}  // namespace jaxint8
