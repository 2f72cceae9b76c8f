// Gives a random program's storages their homes, and calls it as XLA would: encoded, on arrays.
#pragma once

#include "program/read.h"
#include "random_program.h"

namespace jaxint8 {

class ProgramCall final : public Arguments {
 public:
  // All ones is a NaN of every type, which no random program computes.
  static constexpr char kUnwritten = ~0;

  // Every value that can be is a result if it `stores_all`. Otherwise most get the nearest home.
  ProgramCall(const RandomProgram& program, bool stores_all)
      : arrays(program.storages.size()), program_(program) {
    for (const Storage& own : program.storages) Place(own, stores_all);
    Put(operands_.size(), program.buffers.size());
    for (const Buffer& b : program.buffers) {
      const Buffer& own = placed[b.place];
      Put(own.home, b.type, b.shared, own.place, b.pixels, b.width, b.stride, b.first);
    }
    for (size_t at = 0; at < program.stages.size(); ++at) {
      if (program.layers[at]) products_.push_back(at);
    }
    Put(products_.size());
    for (const size_t at : products_) {
      const Stage& s = program.stages[at];
      Put(s.product.weights.depth, s.product.weights.columns, s.input->width,
          s.head == Head::kDepthwise, s.usual_range.has_value());
    }
    Put(program.stages.size());
    for (const Stage& stage : program.stages) PutStage(stage);
  }

  void Run(const std::vector<int32_t>& own, Backend backend, Pool& pool) {
    next_operand_ = next_product_ = 0;
    ReadAndRunProgram({own.data(), own.data() + own.size()}, *this, backend, pool);
  }

  std::vector<int32_t> numbers;
  // For each storage. Only results have an array here.
  std::vector<Buffer> placed;
  std::vector<Array<char>> arrays;

 private:
  Argument ArrayOf(const Buffer& b) const {
    const int64_t size = b.pixels * b.stride;
    return {b.data, b.type, b.shared ? 1 : 2, b.shared ? size : program_.items, size};
  }

  Argument NextArray(const char*) override {
    if (next_operand_ < operands_.size()) return ArrayOf(placed[operands_[next_operand_++]]);
    Require(next_product_ > 0, "an operand is missing");
    const auto& usual = program_.stages[products_[next_product_ - 1]].usual_range;
    Require(usual.has_value(), "an operand is missing");
    return {const_cast<UsualRange*>(&*usual), Type::kFloat32, 1, 4, 4};
  }

  Product NextProduct(WeightShape shape, bool depthwise) override {
    Require(next_product_ < products_.size(), "a product is missing");
    const Stage& s = program_.stages[products_[next_product_++]];
    const Weights& weights = s.product.weights;
    Require(shape.depth == weights.depth && shape.units == weights.columns &&
                (!s.product.smoothing || shape.channels == s.input->width) &&
                (weights.floats || depthwise == (s.head == Head::kDepthwise)) &&
                (weights.format->is_plain || !shape.has_windows),
            "the product has another shape");
    return s.product;
  }

  // The first only says how many items there are, which one that they share could not.
  Argument Result(int64_t number) override {
    if (number == 0) return {nullptr, std::nullopt, 2, program_.items, 1};
    Require(static_cast<size_t>(number - 1) < results_.size(), "a result is missing");
    return ArrayOf(placed[results_[number - 1]]);
  }

  // Whether every stage that uses it joins the one before at least so closely.
  bool Spans(const Storage& own, Joins joins) const {
    for (int64_t at = own.first + 1; at <= own.last; ++at) {
      if (program_.stages[at].joins < joins) return false;
    }
    return true;
  }

  Home ChooseHome(const Storage& own, bool stores_all) const {
    const Stage& maker = program_.stages[own.first];
    const bool is_local = own.first == own.last && !own.is_total;
    if (stores_all || !(own.reads || own.is_coded) || OneIn(9)) return Home::kResult;
    if (own.whole.shared) return is_local ? Home::kTile : Home::kCall;
    if (!own.reads && own.whole.width == own.whole.stride) return Home::kTile;
    if (is_local && !OneIn(5)) return Home::kTile;
    if (maker.RunsByRows() && !maker.totals && Spans(own, Joins::kSegment) && !OneIn(5))
      return Home::kBlock;
    return Spans(own, Joins::kSection) && !OneIn(5) ? Home::kItem : Home::kCall;
  }

  // A residual that nothing else reads gives its place to the result that it is added to.
  const Buffer* Overwritten(const Storage& own, Home home) const {
    const Stage& maker = program_.stages[own.first];
    const Buffer* const added = maker.epilogue.residual;
    if (!added || maker.RunsByRows() || maker.joins == Joins::kSegment ||
        maker.out->place != own.whole.place)
      return nullptr;
    const Storage& old = program_.storages[added->place];
    const bool fits = added->place < own.whole.place && old.reads == 1 && !old.is_coded &&
                      !added->shared && added->pixels == maker.pixels &&
                      added->width == added->stride && added->width == own.whole.stride;
    return fits && placed[added->place].home == home ? &placed[added->place] : nullptr;
  }

  void Place(const Storage& own, bool stores_all) {
    Buffer b = own.whole;
    const int64_t number = b.place, bytes = b.pixels * b.stride * b.ElementBytes();
    if (b.home == Home::kCall) b.home = ChooseHome(own, stores_all);
    b.data = const_cast<char*>(own.given.data());
    if (b.home == Home::kOperand) {
      b.place = operands_.size(), operands_.push_back(number);
    } else if (b.home == Home::kResult) {
      arrays[number].assign((b.shared ? 1 : program_.items) * bytes, kUnwritten);
      b.data = arrays[number].data();
      b.place = results_.size() + 1, results_.push_back(number);
    } else if (b.home == Home::kConstant) {
      int32_t bits;
      std::memcpy(&bits, b.data, sizeof bits);
      b.place = bits;
    } else if (b.home == Home::kTile) {
      b.place = tiles_[own.first]++;
    } else if (const Buffer* old = b.type == Type::kCodes ? nullptr : Overwritten(own, b.home)) {
      b.place = old->place;
    } else {
      int64_t& lines = lines_[static_cast<int>(b.home)][b.shared];
      b.place = lines;
      lines += CeilDiv(b.home == Home::kBlock ? 4 * b.stride : bytes, kLineBytes) +
               (b.type == Type::kCodes);
    }
    placed.push_back(b);
  }

  void PutOne(float value) { std::memcpy(&numbers.emplace_back(), &value, sizeof value); }
  void PutOne(const Buffer* b) {
    const auto is_it = [b](const Buffer& own) { return &own == b; };
    const auto& all = program_.buffers;
    numbers.push_back(b ? std::find_if(all.begin(), all.end(), is_it) - all.begin() : -1);
  }
  template <typename T>
  void PutOne(T value) {
    numbers.push_back(static_cast<int32_t>(value));
  }
  template <typename... T>
  void Put(T... values) {
    (PutOne(values), ...);
  }

  void PutHead(const Stage& s) {
    Put(s.input, s.out, s.fill);
    if (s.matrix) {
      Put(kStoredProduct, s.matrix);
    } else if (s.head <= Head::kDepthwise) {
      Put(next_product_++, s.groups, s.taps.size());
      for (const int64_t tap : s.taps) Put(tap);
      Put(s.codes, s.codes_of);
    }
    if (s.head >= Head::kConvolution && s.head <= Head::kSum) {
      Put(s.window.edge);
      for (const WindowAxis& a : s.window.axes) {
        Put(a.size, a.outputs, a.taps, a.stride, a.dilation, a.input_dilation, a.before,
            a.margin_before, a.margin_after);
      }
    }
    for (int i = 0; s.head == Head::kResampling && i < 2; ++i) {
      const ResampledAxis& axis = s.resampling.axes[i];
      Put(axis.outputs, axis.taps, axis.offsets.size());
      for (const int32_t offset : axis.offsets) Put(offset);
      for (const float weight : axis.weights) Put(weight);
    }
    const Epilogue& e = s.epilogue;
    Put(e.affine.size());
    for (const AffineStep& step : e.affine) Put(step.kind, step.vector);
    Put(e.residual, e.residual_last, e.activation, e.slope, e.low, e.high);
  }

  void PutStage(const Stage& s) {
    Put(s.head, s.joins, s.pixels);
    if (s.head != Head::kNone) PutHead(s);
    Put(s.tail.size());
    for (const Step& step : s.tail) {
      Put(step.operation->code, step.out);
      for (int i = 0; i < step.operation->operands; ++i) Put(step.operands[i]);
      if (!step.runs.empty()) Put(step.runs.size());
      for (const ChannelRun& run : step.runs) {
        Put(run.count, run.to, run.to_step, run.from, run.from_step);
      }
    }
    Put(s.writes.size());
    for (const CodeWrite& write : s.writes) Put(write.reader, write.first, write.count, write.to);
  }

  const RandomProgram& program_;
  std::vector<size_t> operands_, results_, products_;  // Storages, storages and stages.
  size_t next_operand_ = 0, next_product_ = 0;
  std::vector<int64_t> tiles_ = std::vector<int64_t>(program_.stages.size());
  int64_t lines_[7][2] = {};
};

}  // namespace jaxint8
