#include "program/stage.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr int64_t kNarrow = 16, kJoined = 64;

template <typename T>
T* From(T* array, int64_t offset) {
  return array ? array + offset : nullptr;
}

// Returns a buffer as an operand for an area. Behind a head, a tile holds only the area's columns.
RowOperand OperandOf(const Stage& stage, const Buffer& buffer, const Frame& frame, Area area) {
  RowOperand operand = frame.At(buffer, stage.pixels, area.row);
  if (stage.head == Head::kNone) return operand;
  if (buffer.home == Home::kTile) return {operand.data - buffer.first, area.columns, false};
  const int64_t skipped = buffer.width > 1 ? area.column * buffer.ElementBytes() : 0;
  operand.data =
      reinterpret_cast<const float*>(reinterpret_cast<const char*>(operand.data) + skipped);
  return operand;
}

// Runs an element-wise operation. Adjacent rows that would leave vectors partly empty are joined
// into longer ones. An operand row that they share is then repeated.
void RunJoined(const Operation& operation, RowJob job) {
  constexpr int64_t kMostFloats = 256;
  const int64_t joined = kJoined / std::gcd(job.columns, kJoined), width = joined * job.columns;
  const auto joins = [&](const RowOperand& own) {
    return own.stride == 0 || (own.stride == job.columns && !own.repeats);
  };
  if (joined == 1 || width > kMostFloats || job.rows < 2 * joined ||
      job.out_stride != job.columns ||
      !std::all_of(job.operands, job.operands + operation.operands, joins)) {
    return operation.run(job);
  }
  alignas(64) float shared[3][kMostFloats];
  RowJob wide = job;
  wide.rows /= joined, wide.columns = wide.out_stride = width;
  for (int i = 0; i < operation.operands; ++i) {
    RowOperand& own = wide.operands[i];
    own.stride *= joined;
    job.operands[i].data += wide.rows * own.stride;
    if (own.stride || own.repeats) continue;
    for (int64_t n = 0; n < width; n += job.columns)
      std::copy_n(own.data, job.columns, shared[i] + n);
    own.data = shared[i];
  }
  operation.run(wide);
  job.out += wide.rows * width, job.rows %= joined;
  if (job.rows) operation.run(job);
}

void RunElementWise(const Step& step, RowJob job) {
  bool is_one_row = job.out_stride == job.columns;
  const Buffer& a = *step.operands[0];
  for (int i = 0; i < step.operation->operands; ++i) {
    RowOperand& operand = job.operands[i];
    operand.repeats = step.operands[i]->width == 1 && (job.columns > 1 || !operand.stride) &&
                      a.type == step.out->type;
    is_one_row &= operand.stride == (operand.repeats ? 0 : job.columns);
  }
  if (is_one_row) job.columns *= job.rows, job.rows = 1;
  if (a.type == step.out->type) return RunJoined(*step.operation, job);
  const Kernels& kernels = *ThisMachine().kernels;
  const bool widens = step.out->type == Type::kFloat32;
  const Type half = widens ? a.type : step.out->type;
  const HalfKernels& own = half == Type::kBfloat16 ? kernels.bfloat16 : kernels.float16;
  (widens ? own.widen : own.narrow)(job);
}

int64_t JoinedPixels(const Stage& stage, const std::vector<CodeTarget>& targets) {
  const int64_t width = stage.out->width;
  const auto is_dense = [&](const CodeTarget& t) {
    return t.count == width && t.output.stride == width;
  };
  const bool joins = stage.head == Head::kCopy && width < kNarrow && stage.tail.empty() &&
                     !stage.epilogue.residual && stage.input->stride == width &&
                     stage.out->stride == width &&
                     std::all_of(targets.begin(), targets.end(), is_dense);
  return joins ? kJoined : 1;
}

PixelJob Skipping(PixelJob job, int64_t columns) {
  job.sums = static_cast<const float*>(job.sums) + (job.thin.panels ? 0 : columns);
  job.thin.column += columns;
  job.column_sums = From(job.column_sums, columns);
  for (auto* array : {&job.column_scales, &job.bias, &job.factors, &job.shifts, &job.residual}) {
    *array = From(*array, columns);
  }
  return job;
}

void FinishPixels(const Kernels& kernels, const PixelJob& job) {
  (job.thin.panels ? kernels.thin.multiply_pixels : kernels.finish_pixels)(job);
}

void Repeat(float* values, int64_t count, int64_t times) {
  for (int64_t i = count; i < count * times; ++i) values[i] = values[i - count];
}

}  // namespace

void RunStep(const Stage& stage, const Step& step, const Frame& frame, Area area, float* total,
             bool begins) {
  const Operation& operation = *step.operation;
  RowJob job{{}, area.rows, stage.head == Head::kNone ? step.out->width : area.columns, total, 0};
  for (int i = 0; i < operation.operands; ++i) {
    job.operands[i] = OperandOf(stage, *step.operands[i], frame, area);
  }
  if (operation.reach == Reach::kItem) {
    RowOperand& rows = job.operands[0];
    job.operands[1].data = begins ? rows.data : total;
    if (begins && --job.rows) rows.data += rows.stride;
    return operation.run(job);
  }
  const RowOperand out = OperandOf(stage, *step.out, frame, area);
  job.out = const_cast<float*>(out.data), job.out_stride = out.stride;
  job.operand_columns = step.operands[0]->width;
  job.runs = step.runs.data(), job.runs_end = job.runs + step.runs.size();
  operation.reach == Reach::kElement ? RunElementWise(step, job) : operation.run(job);
}

Finisher::Finisher(const Stage& stage, const Frame& frame, std::vector<CodeTarget> targets,
                   float* kept)
    : stage_(stage),
      kernels_(*ThisMachine().kernels),
      width_(stage.out->width),
      targets_(std::move(targets)),
      kept_(kept),
      joined_(JoinedPixels(stage, targets_)),
      bias_(stage.product.bias) {
  if (!stage.epilogue.affine.empty()) FoldAffine(frame);
  if (joined_ == 1) return;
  joined_smoothing_.resize(targets_.size() * width_ * joined_);
  float* own = joined_smoothing_.data();
  for (CodeTarget& target : targets_) {
    if (!target.output.factors) continue;
    Repeat(std::copy_n(target.output.factors, width_, own) - width_, width_, joined_);
    target.output.factors = own;
    own += width_ * joined_;
  }
}

void Finisher::FoldAffine(const Frame& frame) {
  const std::vector<AffineStep>& steps = stage_.epilogue.affine;
  if (stage_.head == Head::kProduct) {
    const float* const shift = frame.At(*steps[0].vector, 1, 0).data;
    affine_.resize(bias_ ? width_ : 0);
    if (bias_) std::transform(bias_, bias_ + width_, shift, affine_.begin(), std::plus<>());
    bias_ = bias_ ? affine_.data() : shift;
    return;
  }
  const auto is_shared = [](const AffineStep& step) { return step.vector->shared; };
  const int64_t count = width_ * joined_;
  const int64_t items = std::all_of(steps.begin(), steps.end(), is_shared) ? 1 : frame.items;
  affine_stride_ = items > 1 ? 2 * count : 0;
  affine_.resize(items * 2 * count);
  for (int64_t item = 0; item < items; ++item) {
    float *const factors = &affine_[item * 2 * count], *const shifts = factors + count;
    std::fill_n(factors, width_, 1);
    for (const auto& [kind, vector] : steps) {
      const float* const values = frame.At(*vector, 1, item).data;
      // One loop for each case, so that each vectorizes.
      const auto each = [&, width = width_, repeats = vector->width == 1](const auto& body) {
        const float first = *values;
        for (int64_t n = 0; repeats && n < width; ++n) body(n, first);
        for (int64_t n = 0; !repeats && n < width; ++n) body(n, values[n]);
      };
      const auto scale = [&](int64_t n, float x) { factors[n] *= x, shifts[n] *= x; };
      using Kind = AffineStep::Kind;
      switch (kind) {
        case Kind::kAdd: each([&](int64_t n, float x) { shifts[n] += x; }); break;
        case Kind::kSubtract: each([&](int64_t n, float x) { shifts[n] -= x; }); break;
        case Kind::kMultiply: each(scale); break;
        case Kind::kDivide: each([&](int64_t n, float x) { scale(n, 1 / x); });
      }
    }
    int infinite = 0;
    for (int64_t n = 0; n < width_; ++n) infinite |= std::abs(factors[n]) == __builtin_inff();
    unfolded_.push_back(infinite);
    Repeat(factors, width_, joined_), Repeat(shifts, width_, joined_);
  }
}

// Takes the sums through the affine steps one by one, and gives the job that finishes `values`.
PixelJob Finisher::Unfolded(const Frame& frame, Area area, PixelJob job, float* values) const {
  PixelJob plain = job;
  plain.factors = plain.shifts = plain.residual = nullptr, plain.activation = Activation::kNone;
  plain.low = -__builtin_inff(), plain.high = __builtin_inff();
  plain.out = values, plain.out_stride = area.columns;
  FinishPixels(kernels_, plain);
  for (const auto& [kind, vector] : stage_.epilogue.affine) {
    const float* const operand = OperandOf(stage_, *vector, frame, area).data;
    for (int64_t i = 0; i < area.rows * area.columns; ++i) {
      const float x = values[i], y = operand[vector->width == 1 ? 0 : i % area.columns];
      const float results[] = {x + y, x - y, x * y, x / y};
      values[i] = results[static_cast<int>(kind)];
    }
  }
  job.sums = values, job.sums_stride = area.columns, job.input = {1, 0};
  job.row_scales = nullptr, job.column_sums = nullptr, job.thin = {};
  job.column_scales = job.bias = job.factors = job.shifts = nullptr;
  return job;
}

// Where the stage's final floats go, if anywhere.
RowOperand Finisher::Floats(const Frame& frame, const Buffer& buffer, Area area) const {
  if (buffer.home != Home::kTile) return OperandOf(stage_, buffer, frame, area);
  return {From(kept_, area.row * width_ + area.column), width_, false};
}

Destination Finisher::DestinationOf(const Frame& frame, int64_t row, int64_t column) const {
  const Area area{row, 0, column, 0};
  const Buffer &last = stage_.Final(), *const residual = stage_.epilogue.residual;
  const RowOperand out = last.type == Type::kFloat32 ? Floats(frame, last, area) : RowOperand{};
  const RowOperand added = residual ? OperandOf(stage_, *residual, frame, area) : RowOperand{};
  return {out.data, added.data, out.stride, added.stride};
}

void Finisher::RunKernel(const PixelJob& job) const {
  if (joined_ == 1) return FinishPixels(kernels_, job);
  PixelJob own = job;
  const int64_t step = job.columns * joined_, rest = job.rows % joined_ * job.columns;
  own.rows /= joined_;
  own.columns = own.sums_stride = own.out_stride = own.next.stride = step;
  if (own.rows) kernels_.finish_pixels(own);
  const int64_t done = own.rows * step;
  own.sums = static_cast<const float*>(own.sums) + done;
  own.out = From(own.out, done), own.next.codes = From(own.next.codes, done);
  own.rows = 1, own.columns = rest;
  if (rest) kernels_.finish_pixels(own);
}

// Runs the epilogue once for each target of codes. The floats go last, since they may overwrite the
// residual.
void Finisher::Emit(PixelJob& job, Area area, Extent* extents) const {
  float* const out = std::exchange(job.out, nullptr);
  const auto codes_from = [&](size_t i, int64_t column) {
    CodeOutput codes = targets_[i].output;
    codes.codes += area.row * codes.stride + column - targets_[i].first;
    codes.factors = From(codes.factors, column - targets_[i].first);
    codes.extent = extents + i;
    return codes;
  };
  int64_t last = -1;  // A target that takes all the columns shares its pass with the floats.
  for (size_t i = 0; i < targets_.size(); ++i) {
    const int64_t first = std::max(area.column, targets_[i].first);
    const int64_t count =
        std::min(area.column + area.columns, targets_[i].first + targets_[i].count) - first;
    if (count <= 0) continue;
    if (last < 0 && count == area.columns) {
      last = i;
      continue;
    }
    PixelJob part = Skipping(job, first - area.column);
    part.columns = count, part.next = codes_from(i, first);
    RunKernel(part);
  }
  job.out = out;
  if (last >= 0) job.next = codes_from(last, area.column);
  if (out || last >= 0) RunKernel(job);
}

void Finisher::RunEpilogue(const Frame& frame, Area area, const Sums& sums, RowOperand out,
                           Extent* extents) const {
  const Epilogue& e = stage_.epilogue;
  const Weights& weights = stage_.product.weights;
  const RowOperand residual =
      e.residual ? OperandOf(stage_, *e.residual, frame, area) : RowOperand{};
  const float* const scales = sums.are_integers ? weights.scales + area.column : nullptr;
  const int32_t* const column_sums = sums.are_integers ? weights.sums + area.column : nullptr;
  float* const floats = const_cast<float*>(out.data);
  if (stage_.head == Head::kProduct) {
    return kernels_.finish({sums.data, sums.stride, area.rows, area.columns, sums.scales, scales,
                            column_sums, From(bias_, area.column), e.activation, residual.data,
                            residual.stride, floats, out.stride});
  }
  const int64_t item = affine_stride_ ? area.row / stage_.pixels : 0;
  const float* const factors =
      affine_.empty() ? nullptr : &affine_[item * affine_stride_ + area.column];
  PixelJob job{sums.data,
               sums.stride,
               area.rows,
               area.columns,
               sums.scale,
               sums.scales,
               scales,
               column_sums,
               From(bias_, area.column),
               factors,
               From(factors, width_ * joined_),
               residual.data,
               residual.stride,
               e.residual_last,
               e.activation,
               e.slope,
               e.low,
               e.high,
               floats,
               out.stride,
               {},
               sums.thin};
  std::optional<Scratch<float>> values;
  if (factors && unfolded_[item]) {
    job = Unfolded(frame, area, job, values.emplace(area.rows * area.columns).data());
  }
  stage_.tail.empty() ? Emit(job, area, extents) : FinishPixels(kernels_, job);
}

void Finisher::Finish(const Frame& frame, Area whole, const Sums& all, Extent* extents) const {
  const int64_t most = stage_.tail.empty() ? whole.rows : TailRows(whole.columns);
  const auto finish = [&](int64_t row, int64_t rows) {
    const Area area{row, rows, whole.column, whole.columns};
    Sums sums = all;
    sums.data = static_cast<const float*>(all.data) + (row - whole.row) * all.stride;
    sums.scales = From(all.scales, row - whole.row);
    if (stage_.tail.empty()) {
      return RunEpilogue(frame, area, sums, Floats(frame, *stage_.out, area), extents);
    }
    RunEpilogue(frame, area, sums, OperandOf(stage_, *stage_.out, frame, area), nullptr);
    for (const Step& step : stage_.tail) RunStep(stage_, step, frame, area);
    if (targets_.empty() && !kept_) return;
    const RowOperand made = OperandOf(stage_, stage_.Final(), frame, area);
    PixelJob copy{};
    copy.sums = made.data, copy.sums_stride = made.stride, copy.input = {1, 0};
    copy.rows = rows, copy.columns = area.columns;
    copy.low = -__builtin_inff(), copy.high = __builtin_inff();
    copy.out = From(kept_, row * width_ + area.column), copy.out_stride = width_;
    Emit(copy, area, extents);
  };
  frame.ForEachRun(stage_, whole.row, whole.rows, most, finish);
}

}  // namespace jaxint8
