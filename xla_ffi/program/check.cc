// Validates a program. One that passes stays within its buffers, however it was made.
#include <cstdlib>

#include "base/require.h"
#include "gemm/machine.h"
#include "program/program.h"

namespace jaxint8 {
namespace {

template <typename Enum>
bool Within(Enum value, Enum last) {
  return value >= Enum{} && value <= last;
}

void CheckBuffer(const Buffer& b, Program& program) {
  Require(Within(b.home, Home::kTile) && Within(b.type, Type::kSums) && b.place >= 0 &&
              b.pixels > 0 && b.width > 0 && b.first >= 0 && b.first + b.width <= b.stride &&
              (b.data || b.home >= Home::kCall) && (b.home != Home::kItem || !b.shared),
          "a buffer of the program is malformed");
  const double bytes = 1.0 * b.pixels * b.stride * b.ElementBytes();
  // So that no size or offset that follows from these can overflow.
  if (bytes + 1.0 * b.place * kLineBytes > 1e15 / (b.shared ? 1 : program.items))
    throw std::bad_alloc();
  if (b.home == Home::kCall || b.home == Home::kItem) {
    int64_t& lines = b.home == Home::kItem ? program.item_lines
                     : b.shared            ? program.shared_lines
                                           : program.call_lines;
    lines = std::max(lines, b.place + CeilDiv(bytes, kLineBytes));
  } else if (b.home == Home::kBlock) {
    program.block_lines =
        std::max(program.block_lines, b.place + CeilDiv(b.stride * 4, kLineBytes));
  } else if (b.home == Home::kTile) {
    Require(b.place < 4096, "a stage needs too many tiles");
    program.tiles = std::max(program.tiles, b.place + 1);
  }
}

class StageCheck {
 public:
  StageCheck(Program& program, size_t at) : program_(program), at_(at), s_(program.stages[at]) {}

  void Run() {
    Fits(Within(s_.head, Head::kCopy) && Within(s_.joins, Joins::kLoop) && s_.pixels > 0);
    Fits(s_.head != Head::kNone || (!s_.tail.empty() && s_.writes.empty() && !s_.codes));
    s_.once = s_.head == Head::kNone && s_.tail[0].out && s_.tail[0].out->shared;
    if (s_.head != Head::kNone) CheckHead(), CheckEpilogue();
    for (const Step& step : s_.tail) CheckStep(step);
    Fits(s_.head != Head::kProduct || s_.Final().home != Home::kTile);
    CheckJoin();
  }

 private:
  void Fits(bool condition) const {
    Require(condition, "stage ", at_, " of the program does not fit its buffers");
  }

  // Checks an operand, which must have a row for each of the stage's, or one that they share.
  void Reads(const Buffer* b, bool may_be_half = false) {
    Fits(b && (b->pixels == s_.pixels || b->pixels == 1) && (b->shared || !s_.once));
    Fits(b->type == Type::kFloat32 || (may_be_half && b->type <= Type::kFloat16));
    if (b->home >= Home::kBlock) Fits(b->pixels == s_.pixels && b->shared == s_.once);
    if (b->home == Home::kBlock) Fits(s_.RunsByRows() && !s_.once), uses_blocks_ = true;
    s_.by_item |= b->shared ? b->pixels > 1 : b->pixels < s_.pixels;
    s_.widest = std::max(s_.widest, b->home == Home::kTile ? b->stride : b->width);
  }

  void Writes(const Buffer* b, int64_t pixels, bool may_be_half = false) {
    Reads(b, may_be_half);
    Fits(b->pixels == pixels && b->shared == s_.once && b->home != Home::kOperand &&
         b->home != Home::kConstant);
  }

  void CheckStep(const Step& step) {
    const Operation& operation = *step.operation;
    const bool copies = &operation == ThisMachine().kernels->operations;
    const bool changes_width =
        operation.reach == Reach::kPixel || operation.reach == Reach::kRepeat;
    const bool takes = operation.reach == Reach::kTake;
    Writes(step.out, operation.reach == Reach::kItem ? 1 : s_.pixels, copies);
    const Buffer &out = *step.out, *const a = step.operands[0];
    for (int i = 0; i < operation.operands; ++i) {
      Reads(step.operands[i], copies && out.type == Type::kFloat32);
      const int64_t width = step.operands[i]->width;
      Fits(changes_width || takes || width == out.width || width == 1);
      if (s_.head != Head::kNone && step.operands[i]->home == Home::kTile) Fits(width == out.width);
    }
    if (a->type != out.type) Fits(a->width == out.width);
    if (changes_width) {
      Fits(operation.reach == Reach::kRepeat ? out.width % a->width == 0
                                             : a->width % out.width == 0);
    }
    for (const ChannelRun& run : step.runs) {
      const auto lies_in = [&](int64_t first, int64_t spacing, int64_t width) {
        const int64_t last = first + (run.count - int64_t{1}) * spacing;
        return std::min(first, last) >= 0 && std::max(first, last) < width;
      };
      Fits(run.count > 0 && run.count <= out.width && lies_in(run.to, run.to_step, out.width) &&
           lies_in(run.from, run.from_step, a->width));
    }
    if (operation.reach == Reach::kItem) {
      s_.totals = true;
      Fits(a->pixels == s_.pixels && a->width == out.width && out.home < Home::kBlock && !s_.once);
    }
    if (s_.head != Head::kNone) Fits(operation.reach == Reach::kElement && out.width == Width());
  }

  int64_t Width() const { return s_.out->width; }

  void CheckHead() {
    Fits(s_.input && s_.out && s_.input->type == Type::kFloat32 && !s_.input->shared);
    const Buffer& input = *s_.input;
    if (s_.out->type == Type::kSums) {
      Fits(s_.codes && s_.tail.empty() && s_.writes.empty() && s_.out->home == Home::kResult &&
           s_.out->pixels == s_.pixels && !s_.out->shared);
    } else {
      Writes(s_.out, s_.pixels);
      Fits(s_.tail.empty() || s_.out->home == Home::kTile);
    }
    const bool mixes = s_.head == Head::kProduct || s_.head == Head::kConvolution;
    Fits(s_.groups > 0 && input.width % s_.groups == 0 && Width() % s_.groups == 0 &&
         (mixes || input.width == Width()) && (s_.groups == 1 || s_.head == Head::kConvolution));
    int64_t depth = 0;
    if (s_.head == Head::kProduct || s_.head == Head::kCopy) {
      Reads(&input);
      Fits(input.pixels == s_.pixels && input.home != Home::kTile);
      if (s_.head == Head::kProduct) depth = input.width, Fits(s_.writes.empty());
    } else if (s_.head == Head::kResampling) {
      s_.resampling.Check(input.pixels);
      Fits(s_.resampling.Outputs() == s_.pixels && input.home < Home::kBlock);
    } else {
      CheckWindow();
      Fits(input.home < Home::kBlock || (s_.codes && input.home == Home::kTile));
      if (s_.head == Head::kDepthwise) depth = s_.window.Taps();
      if (s_.head == Head::kConvolution) depth = s_.window.Taps() * (input.width / s_.groups);
    }
    CheckWeights(depth);
    CheckCodes();
  }

  // No array bounds a pool's taps or its padding, yet each tap takes memory and has an offset.
  void CheckWindow() const {
    const Window& window = s_.window;
    window.Check();
    Fits(window.Inputs() == s_.input->pixels && window.Outputs() == s_.pixels &&
         window.Taps() <= 8 * window.Inputs() + (1 << 20));
    for (const WindowAxis& a : window.axes) {
      const double reach =
          1.0 * a.outputs * a.stride + 1.0 * a.taps * a.dilation + std::abs(a.before);
      Fits(reach * s_.input->stride < 1e17);
    }
  }

  void CheckWeights(int64_t depth) const {
    const Weights& weights = s_.product.weights;
    Fits(depth ? weights.columns == Width() : !weights.depth);
    if (const Buffer* const m = s_.matrix) {
      Fits(s_.head == Head::kProduct && m->home == Home::kOperand && m->shared &&
           m->type <= Type::kFloat16 && m->width == m->stride && Width() % m->width == 0 &&
           m->pixels == Width() / m->width * depth &&
           (m->width == 1 || m->width == Width() || m->width % kFloatPanel == 0));
    }
    if (s_.taps.empty()) return Fits(weights.depth == depth);
    const int64_t channels = s_.input->width / s_.groups;
    Fits(s_.head == Head::kConvolution && channels % 8 == 0 &&
         static_cast<int64_t>(s_.taps.size()) == s_.window.Taps() && depth <= weights.depth);
    for (const int64_t tap : s_.taps) Fits(tap >= 0 && (tap + 1) * channels <= weights.depth);
  }

  void CheckCodes() const {
    if (const Buffer* const codes = s_.codes) {
      Fits(s_.IsInt8() && !s_.RunsByRows() && (s_.product.range || s_.usual_range) &&
           codes->type == Type::kCodes && codes->home == Home::kItem &&
           codes->pixels == s_.input->pixels && codes->width == s_.input->width &&
           codes->stride == codes->width && s_.codes_of >= 0 &&
           s_.codes_of <= static_cast<int64_t>(at_));
      const Stage& first = program_.stages[s_.codes_of];
      Fits(first.codes == codes && first.codes_of == s_.codes_of);
    }
    for (const CodeWrite& write : s_.writes) {
      Fits(write.reader > static_cast<int64_t>(at_) &&
           write.reader < static_cast<int64_t>(program_.stages.size()));
      const Stage& reader = program_.stages[write.reader];
      Fits(reader.codes && reader.codes_of == write.reader && reader.codes->pixels == s_.pixels &&
           write.first >= 0 && write.count > 0 && write.to >= 0 &&
           write.first + write.count <= Width() && write.to + write.count <= reader.codes->width);
      // Depth order moves codes within groups of eight.
      const bool is_whole = write.count == Width() && write.count == reader.codes->width;
      Fits(is_whole || (write.first | write.count | write.to) % 8 == 0);
      Fits(s_.tail.empty() || (s_.tail.back().out && s_.Final().type == Type::kFloat32));
      if (const Buffer* const x = reader.input; x && IsUnstoredPart(s_, write, *x)) {
        Fits(write.count == Width() && (x->home == Home::kItem || x->home == Home::kCall));
      }
    }
  }

  void CheckEpilogue() {
    const Epilogue& e = s_.epilogue;
    for (const AffineStep& step : e.affine) {
      Reads(step.vector);
      s_.by_item |= !step.vector->shared;  // A tile has one set of factors, even with one pixel.
      Fits(Within(step.kind, AffineStep::Kind::kDivide) && step.vector->pixels == 1 &&
           step.vector->home < Home::kBlock &&
           (step.vector->width == Width() || step.vector->width == 1));
    }
    if (e.residual) {
      Reads(e.residual);
      Fits(e.residual->width == Width() && e.residual->home != Home::kTile);
    }
    Fits(Within(e.activation,
                s_.head == Head::kProduct ? Activation::kLast : Activation::kLeakyRelu));
    if (s_.head != Head::kProduct) return;
    Fits(e.affine.size() <= 1 && (e.residual_last || !e.residual));
    for (const AffineStep& step : e.affine) {
      Fits(step.kind == AffineStep::Kind::kAdd && step.vector->shared &&
           step.vector->width == Width());
    }
  }

  void CheckJoin() const {
    Fits(!(s_.totals && uses_blocks_));
    if (s_.joins == Joins::kNothing) return;
    Fits(at_ > 0);
    const Stage& before = program_.stages[at_ - 1];
    Fits(!s_.once && !before.once);
    if (s_.joins == Joins::kSection) return;
    if (s_.joins == Joins::kSegment && !s_.RunsByRows()) return Fits(!before.RunsByRows());
    const bool pools = s_.head == Head::kMaximum || s_.head == Head::kSum;
    if (pools) Fits(before.head == Head::kConvolution);
    if (pools || s_.head == Head::kCopy) {
      return Fits(s_.joins == Joins::kLoop && !before.RunsByRows() &&
                  before.joins != Joins::kLoop && s_.input == &before.Final());
    }
    Fits(s_.RunsByRows() && before.RunsByRows() && !s_.totals && !before.totals &&
         s_.pixels == before.pixels);
    if (s_.joins == Joins::kSegment) return;
    Fits(s_.head == Head::kProduct && before.head == Head::kProduct && s_.input == before.input);
  }

  Program& program_;
  const size_t at_;
  Stage& s_;
  bool uses_blocks_ = false;
};

}  // namespace

void CheckProgram(Program& program) {
  for (const Buffer& buffer : program.buffers) CheckBuffer(buffer, program);
  for (size_t at = 0; at < program.stages.size(); ++at) StageCheck(program, at).Run();
}

}  // namespace jaxint8
