// The random parts that any stage has: its buffers, its steps, its epilogue and its weights.
// Until program_call.h gives it a home, a buffer's `place` is the number of its storage.
#pragma once

#include <deque>
#include <string_view>

#include "fixtures.h"
#include "program/program.h"

namespace jaxint8 {

inline bool OneIn(int64_t count) { return Between(1, count) == 1; }

template <typename T>
T Any(std::initializer_list<T> choices) {
  return choices.begin()[Between(0, choices.size() - 1)];
}

struct Storage {
  Buffer whole;                   // Its home is kCall if there is a choice.
  int64_t first = -1, last = -1;  // Of the stages that use it.
  int reads = 0;                  // As floats.
  bool is_total = false, is_coded = false;
  Array<char> given;  // An operand's or a constant's values.
};

class ProgramBuilder {
 public:
  int64_t items;
  std::deque<Storage> storages;
  std::deque<Buffer> buffers;
  std::vector<Stage> stages;
  std::vector<const Layer*> layers;  // Of each stage, or null.

 protected:
  using Sizes = std::array<int64_t, 3>;
  struct Image {
    const Buffer* buffer;
    Sizes sizes;
    int64_t Pixels() const { return sizes[0] * sizes[1] * sizes[2]; }
  };

  const Buffer* Channels(Buffer b, int64_t first, int64_t width) {
    b.first += first, b.width = width;
    return &buffers.emplace_back(b);
  }

  const Buffer* SomeChannels(const Buffer& b) {
    const int64_t unit = b.width % 8 ? 1 : 8, first = unit * Between(0, b.width / unit - 1);
    return Channels(b, first, unit * Between(1, (b.width - first) / unit));
  }

  const Buffer* New(int64_t pixels, int64_t width, Home home = Home::kCall, bool shared = false,
                    Type type = Type::kFloat32, bool is_dense = false) {
    const int64_t spare =
        !is_dense && home <= Home::kCall && home != Home::kConstant && OneIn(5) ? 3 : 0;
    const int64_t number = storages.size();
    storages.emplace_back().whole = {home,   type,  shared,        number,
                                     pixels, width, width + spare, Between(0, spare)};
    return &buffers.emplace_back(storages.back().whole);
  }

  // None of its values is zero, so it can divide.
  const Buffer* Given(int64_t pixels, int64_t width, bool shared, Type type = Type::kFloat32,
                      bool is_matrix = false) {
    const bool is_constant =
        !is_matrix && shared && pixels * width == 1 && type == Type::kFloat32 && OneIn(2);
    const Buffer* b =
        New(pixels, width, is_constant ? Home::kConstant : Home::kOperand, shared, type, is_matrix);
    Array<char>& given = storages.back().given;
    given.resize((shared ? 1 : items) * pixels * b->stride * b->ElementBytes());
    for (size_t at = 0; at < given.size(); at += b->ElementBytes()) {
      const float value = Between(-99, 99) / 50.0f + 0.01f;
      const uint16_t half = Between(0x3c00, 0x4000) | Between(0, 1) << 15;
      type == Type::kFloat32 ? std::memcpy(&given[at], &value, 4)
                             : std::memcpy(&given[at], &half, 2);
    }
    return b;
  }

  // It may have one row for all the pixels or all the items, and one channel unless `is_wide`.
  const Buffer* Operand(int64_t pixels, int64_t width, bool is_wide = false, bool shared = false) {
    for (const Image& own : images_) {
      const Buffer& b = *own.buffer;
      if ((b.pixels == pixels || b.pixels == 1) && b.width == width && !shared && OneIn(2))
        return &b;
    }
    if (once_ && once_->pixels == pixels && once_->width == width && OneIn(2)) return once_;
    return Given(OneIn(2) ? pixels : 1, is_wide || !OneIn(3) ? width : 1, shared || OneIn(2));
  }

  static const Operation* Named(std::string_view name) {
    const Operation* own = ThisMachine().kernels->operations;
    while (own->name != name) ++own;
    return own;
  }

  const Buffer* AddStep(Stage& stage, const char* name, const Buffer* x, const Buffer* out) {
    Step step{Named(name), out, {x}};
    const int count = step.operation->operands;
    for (int i = 1; i < count; ++i) {
      step.operands[i] =
          count == 2 && OneIn(6) ? x : Operand(x->pixels, x->width, false, x->shared);
    }
    // `x` is never a condition, which the least rounding error could turn.
    if (count == 3 || OneIn(2)) std::swap(step.operands[0], step.operands[count - 1]);
    storages[out->place].is_total = step.operation->reach == Reach::kItem;
    stage.tail.push_back(step);
    return out;
  }

  const Buffer* AddElementWise(Stage& stage, const Buffer* x, const Buffer* out = nullptr) {
    return AddStep(stage, Any({"add", "sub", "mul", "max", "min", "select", "tanh", "abs", "copy"}),
                   x, out ? out : New(x->pixels, x->width, Home::kCall, x->shared));
  }

  void AddHalfResult(Stage& stage, const Buffer* x) {
    const Type half = Any({Type::kBfloat16, Type::kFloat16});
    AddStep(stage, "copy", x, New(x->pixels, x->width, Home::kResult, false, half));
  }

  void Use(const Buffer* b, bool reads) {
    if (!b) return;
    Storage& own = storages[b->place];
    if (own.first < 0) own.first = stages.size();
    own.last = stages.size(), own.reads += reads;
  }

  // It joins the stage before as closely as it can, unless it was told how, or by chance.
  void Add(Stage stage, const Layer* layer = nullptr) {
    const auto is_in_blocks = [](const Stage& s) { return s.RunsByRows() && !s.totals; };
    if (stage.joins == Joins::kNothing && !stages.empty() && !stages.back().once && !OneIn(7)) {
      const Stage& before = stages.back();
      const bool goes_on =
          is_in_blocks(stage) && is_in_blocks(before) && before.pixels == stage.pixels;
      stage.joins = goes_on && !OneIn(7) ? Joins::kSegment : Joins::kSection;
    }
    if (stage.joins == Joins::kNothing) section_ = stages.size();
    const int reads = stage.input ? storages[stage.input->place].reads : 0;
    Use(stage.input, !stage.codes), Use(stage.out, false), Use(stage.epilogue.residual, true);
    Use(stage.matrix, true);
    for (const AffineStep& step : stage.epilogue.affine) Use(step.vector, true);
    for (const Step& step : stage.tail) {
      Use(step.out, false);
      for (const Buffer* operand : step.operands) Use(operand, true);
    }
    if (stage.head == Head::kCopy && stage.joins == Joins::kSection) {
      const Stage& head = stages.back();
      const bool follows =
          !head.RunsByRows() && head.joins != Joins::kLoop && stage.input == &head.Final();
      if (follows && storages[stage.input->place].reads == reads + 1) stage.joins = Joins::kLoop;
    }
    stages.push_back(std::move(stage)), layers.push_back(layer);
  }

  // Gives a head its result, its epilogue and its tail.
  void AddEnding(Stage& stage, const Buffer* out) {
    const bool is_product = stage.head == Head::kProduct;
    const int64_t width = out->width;
    Epilogue& e = stage.epilogue;
    for (int64_t left = OneIn(2) ? 0 : Between(1, is_product ? 1 : 3); left > 0; --left) {
      const AffineStep::Kind kind = AffineStep::Kind(is_product ? 0 : Between(0, 3));
      const bool divides = kind == AffineStep::Kind::kDivide;
      e.affine.push_back(
          {kind, divides ? Given(1, width, OneIn(2)) : Operand(1, width, is_product, is_product)});
    }
    if (OneIn(3)) e.residual = Operand(stage.pixels, width, true);
    e.residual_last = is_product || OneIn(2);
    if (OneIn(2)) e.activation = Activation(Between(1, is_product ? 7 : 8)), e.slope = 0.25f;
    if (!is_product && OneIn(3)) e.low = Any({-1.0f, 0.0f}), e.high = 1.25f;
    const Buffer* x = stage.out = OneIn(3) ? New(stage.pixels, width, Home::kTile) : out;
    while (x != out) {
      if (OneIn(6)) AddHalfResult(stage, x);
      x = AddElementWise(stage, x, OneIn(2) ? out : nullptr);
    }
  }

  const Layer* AddWeights(Stage& stage, WeightShape shape, Kind kind) {
    static const float kRange[] = {-1.5f, 2.5f};
    const Layer& layer = layers_.emplace_back(shape, kind, stage.head == Head::kDepthwise);
    stage.product = layer.product;
    if (kind != Kind::kFloat && OneIn(4)) stage.product.range = kRange;
    if (kind != Kind::kFloat && OneIn(3)) {
      smoothings_.push_back(Random<float>(2 * stage.input->width, 5, 15, 0.1f));
      stage.product.smoothing = smoothings_.back().data();
    }
    return &layer;
  }

  std::vector<Image> images_;
  const Buffer* once_ = nullptr;
  size_t section_ = 0;
  std::deque<Layer> layers_;
  std::deque<Array<float>> smoothings_;
};

}  // namespace jaxint8
