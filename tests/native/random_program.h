// Random programs, with every head and every way to get codes.
#pragma once

#include "program_builder.h"

namespace jaxint8 {

class RandomProgram : public ProgramBuilder {
 public:
  // `scale` is the most pixels along an axis. Large ones also get many rows.
  explicit RandomProgram(int64_t scale) : scale_(scale) {
    const bool is_flat = OneIn(4);
    items = is_flat ? Between(1, Any<int64_t>({9, 13 * scale})) : Between(1, 7);
    const Sizes sizes{OneIn(6) ? 3 : 1, OneIn(4) ? 1 : Between(2, scale / 2), Between(1, scale)};
    images_.push_back({nullptr, is_flat ? Sizes{1, 1, 1} : sizes});
    images_[0].buffer = Given(images_[0].Pixels(), RandomWidth(), false);
    if (OneIn(3)) AddSharedSteps();
    if (!is_flat && OneIn(3)) AddChain();
    for (int64_t left = Between(1, 6); left > 0; --left) {
      Image x = OneIn(4) ? images_[Between(0, images_.size() - 1)] : images_.back();
      if (OneIn(5)) x.buffer = SomeChannels(*x.buffer);
      const int64_t kind = Between(0, is_flat ? 5 : 9);
      kind < 2 ? AddSteps(x) : kind < 4 ? AddProducts(x) : AddImageStages(x);
    }
    if (!is_flat && OneIn(8)) AddStem();
  }

 private:
  int64_t RandomWidth() const { return OneIn(2) ? Between(1, 20) : 8 * Between(1, scale_ / 2); }

  void AddSharedSteps() {
    Stage stage;
    stage.once = true, stage.pixels = OneIn(2) ? images_[0].Pixels() : 1;
    const Buffer* x = Given(stage.pixels, images_[0].buffer->width, true);
    for (int64_t left = Between(1, 3); left > 0; --left) x = AddElementWise(stage, x);
    Add(stage), once_ = x;
  }

  void AddSteps(Image image) {
    Stage stage;
    const int64_t pixels = stage.pixels = image.Pixels();
    const Buffer* x = image.buffer;
    std::vector<Image> totals;
    if (OneIn(4)) {
      const Buffer* const half =
          Given(OneIn(2) ? pixels : 1, x->width, OneIn(3), Any({Type::kBfloat16, Type::kFloat16}));
      x = AddStep(stage, "copy", half, New(pixels, x->width));
    }
    for (int64_t left = Between(1, 5); left > 0; --left) {
      const int64_t kind = Between(0, 9), groups = x->width % 4 || OneIn(2) ? 1 : 4;
      if (kind == 0) {
        x = AddStep(stage, Any({"sum_channels", "max_channels"}), x, New(pixels, groups));
        if (OneIn(2))
          x = AddStep(stage, "repeat_channels", x, New(pixels, groups * Between(1, 19)));
      } else if (kind == 1) {
        const Buffer* total =
            AddStep(stage, Any({"sum_pixels", "max_pixels"}), x, New(1, x->width));
        totals.push_back({total, {1, 1, 1}}), stage.totals = true;
      } else if (kind == 2) {
        AddHalfResult(stage, x);
      } else if (kind == 3) {
        x = AddTaking(stage, x);
      } else {
        x = AddElementWise(stage, x);
      }
    }
    Add(stage);
    images_.insert(images_.end(), totals.begin(), totals.end());
    images_.push_back({x, image.sizes});
  }

  // Runs one after another, or two that alternate.
  const Buffer* AddTaking(Stage& stage, const Buffer* x) {
    const bool alternates = OneIn(3);
    const int32_t last = x->width - 1;
    std::vector<ChannelRun> runs;
    int32_t width = 0, count = 0;
    for (int32_t at = 0, total = alternates ? 2 : Between(1, 4); at < total; ++at, width += count) {
      if (!alternates || at == 0) count = Between(1, x->width);
      const int32_t step = Any<int32_t>({1, 1, 0, -1, last / count}), span = step * (count - 1);
      const int32_t from = Between(std::max(-span, 0), last - std::max(span, 0));
      runs.push_back({count, alternates ? at : width, alternates ? 2 : 1, from, step});
    }
    x = AddStep(stage, "take_channels", x, New(x->pixels, width));
    stage.tail.back().runs = runs;
    return x;
  }

  void AddProducts(Image x) {
    std::vector<Image> made;
    do {
      Stage stage;
      stage.head = Head::kProduct, stage.input = x.buffer, stage.pixels = x.Pixels();
      if (!made.empty()) stage.joins = Joins::kLoop;
      int64_t width = OneIn(3) ? x.buffer->width : Between(1, 8 * scale_);
      const Layer* layer = nullptr;
      if (OneIn(5)) {
        if (OneIn(4)) width = kFloatPanel * Between(1, 3);
        const int64_t inner = Any<int64_t>({1, width, width % kFloatPanel ? width : kFloatPanel});
        stage.matrix =
            Given(x.buffer->width * width / inner, inner, true, Type(Between(0, 2)), true);
      } else {
        layer = AddWeights(stage, {x.buffer->width, width, 1},
                           OneIn(6)   ? Kind::kFloat
                           : OneIn(4) ? Kind::kInt4
                                      : Kind(OneIn(4)));
        if (stage.IsInt8() && OneIn(6)) stage.product.weights.stamp = kFloatSlice;
      }
      made.push_back({New(stage.pixels, width), x.sizes});
      AddEnding(stage, made.back().buffer);
      Add(stage, layer);
    } while (OneIn(3));
    images_.insert(images_.end(), made.begin(), made.end());
  }

  static Sizes ChooseWindow(Stage& stage, Sizes sizes, bool keeps_shape) {
    Window& window = stage.window;
    window.edge = Edge(OneIn(4) ? Between(1, 2) : 0);
    const bool is_global = stage.head == Head::kSum && !keeps_shape && OneIn(3);
    const bool is_plain = stage.head == Head::kDepthwise && OneIn(2);  // It may run by lines.
    for (int i = 0; i < 3; ++i) {
      WindowAxis& axis = window.axes[i];
      axis.size = axis.outputs = sizes[i];
      if (is_global) axis.taps = sizes[i] + (i ? 9 : 0), axis.outputs = 1;
      if (!is_global && !OneIn(5) && (sizes[i] > 1 || OneIn(9))) {
        axis.taps = Between(1, 4), axis.dilation = Between(1, 2), axis.before = Between(-1, 3);
        if (!keeps_shape) axis.stride = Between(1, 3), axis.outputs = Between(1, sizes[i] + 1);
        if (window.edge == Edge::kZeros && OneIn(6)) axis.input_dilation = 2;
        if (is_plain) axis.taps = Between(1, 6), axis.dilation = axis.input_dilation = 1;
        if (OneIn(5)) axis.margin_before = Between(0, 2), axis.margin_after = Between(0, 2);
      }
      sizes[i] = axis.outputs;
    }
    return sizes;
  }

  static Sizes ChooseSamples(Stage& stage, Sizes sizes, bool keeps_shape) {
    const int64_t inputs[] = {sizes[0] * sizes[1], sizes[2]};
    for (int i = 0; i < 2; ++i) {
      ResampledAxis& axis = stage.resampling.axes[i];
      axis.outputs = keeps_shape ? inputs[i] : Between(1, inputs[i] + 2), axis.taps = Between(1, 3);
      for (int64_t left = axis.outputs * axis.taps; left > 0; --left) {
        axis.offsets.push_back(OneIn(9) ? -1 : Between(0, inputs[i] - 1) * (i ? 1 : sizes[2]));
        axis.weights.push_back(Between(-2, 8) / 8.0f);
      }
    }
    return {1, stage.resampling.axes[0].outputs, stage.resampling.axes[1].outputs};
  }

  const Layer* ChooseFilters(Stage& stage, int64_t features) {
    const int64_t channels = stage.head == Head::kDepthwise ? 1 : stage.input->width / stage.groups;
    int64_t taps = stage.window.Taps();
    if (channels % 8 == 0 && OneIn(3)) {
      for (int64_t tap = 0; tap < taps; ++tap) stage.taps.push_back(2 * tap + Between(0, 1));
      taps *= 2;
    }
    const Layer* layer =
        AddWeights(stage, {taps * channels, features, 1}, Kind(OneIn(2) ? 0 : Between(0, 3)));
    if (stage.IsInt8() && !stage.product.range && !OneIn(5)) {
      stage.usual_range = Any<UsualRange>({{-0.1f, 0.1f, 0, 0},
                                           {-2, 2, 0, 0},
                                           {-1.5f, 1.5f, 0, 0},
                                           {-4, 4, 0, 0},
                                           {-99, 99, 1e9f, 0}});
    }
    if (stage.usual_range || stage.product.range) AddCodes(stage);
    return layer;
  }

  // The stages that make the input write its codes if they can, and otherwise a copy does.
  void AddCodes(Stage& reader) {
    const Buffer& x = *reader.input;
    std::vector<std::pair<size_t, CodeWrite>> parts;
    int64_t covered = 0;
    for (size_t at = section_; at < stages.size(); ++at) {
      const Buffer& made = stages[at].Final();
      const int64_t first = std::max(x.first, made.first);
      const CodeWrite part{0, first - made.first,
                           std::min(x.first + x.width, made.first + made.width) - first,
                           first - x.first};
      const bool is_aligned = &made == &x || (part.first | part.count | part.to) % 8 == 0;
      if (stages[at].RunsByRows() || made.place != x.place || part.count <= 0 || !is_aligned)
        continue;
      parts.push_back({at, part}), covered += part.count;
      storages[x.place].reads += &made != &x;
    }
    if (covered < x.width) {
      Stage copy;
      copy.head = Head::kCopy, copy.pixels = x.pixels;
      copy.input = &x, copy.out = New(x.pixels, x.width, Home::kTile);
      Add(copy), parts = {{stages.size() - 1, {0, 0, x.width, 0}}};
    }
    storages[x.place].is_coded = true;
    reader.codes = New(x.pixels, x.width, Home::kItem, false, Type::kCodes);
    reader.codes_of = stages.size(), reader.joins = Joins::kSection;
    for (auto [at, part] : parts) part.reader = reader.codes_of, stages[at].writes.push_back(part);
  }

  // With `into`, it keeps the image's shape.
  Image AddImageStage(Image x, const Buffer* into) {
    Stage stage;
    stage.head = OneIn(3) ? Head::kConvolution : Head(std::min<int64_t>(Between(2, 9), 7)),
    stage.input = x.buffer;
    if (stage.head >= Head::kMaximum) stage.fill = Any({0.0f, -0.5f});
    if (stage.head <= Head::kSum) x.sizes = ChooseWindow(stage, x.sizes, into || OneIn(2));
    if (stage.head == Head::kResampling) x.sizes = ChooseSamples(stage, x.sizes, into);
    int64_t width = x.buffer->width;
    if (stage.head == Head::kConvolution) {
      stage.groups = width % 2 == 0 && OneIn(3) ? 2 : 1;
      if (!into && OneIn(2)) width = stage.groups * RandomWidth();
    }
    stage.pixels = x.Pixels();
    const Layer* layer = stage.head <= Head::kDepthwise ? ChooseFilters(stage, width) : nullptr;
    const Stage bare = stage;
    AddEnding(stage, x.buffer = into ? into : New(stage.pixels, width));
    Add(stage, layer);
    if (bare.codes && OneIn(4)) {  // A second reader of the same codes.
      stage = bare;
      const Type type = stage.product.range && OneIn(2) ? Type::kSums : Type::kFloat32;
      stage.out = New(stage.pixels, width, Home::kResult, false, type);
      Add(stage, layer);
    }
    return x;
  }

  // Each stage alone reads what the one before makes, from an image with lines for three threads.
  void AddChain() {
    Image x{nullptr, {1, Between(9, 36), Between(1, 2 * scale_)}};
    x.buffer = Given(x.Pixels(), OneIn(6) ? Between(60, 100) : RandomWidth(), false);
    for (int64_t at = 0, count = Between(2, 4); at < count; ++at) {
      Stage stage;
      stage.head = Any({Head::kConvolution, Head::kDepthwise, Head::kDepthwise, Head::kCopy});
      stage.input = x.buffer;
      const int64_t taps = stage.head == Head::kDepthwise ? Any({3, 3, 5, 7, 2}) : Any({1, 1, 3});
      const int64_t stride = taps > 1 && OneIn(4) ? 2 : 1;
      for (int i = 1; i < 3 && stage.head != Head::kCopy; ++i) {
        WindowAxis& axis = stage.window.axes[i];
        axis = {x.sizes[i], CeilDiv(x.sizes[i], stride), taps, stride, 1, 1, Between(0, taps - 1)};
        if (taps > 1 && OneIn(4)) axis.outputs = std::max<int64_t>(axis.outputs - 1, 1);
        if (taps > 1 && OneIn(4)) axis.margin_before = Between(0, 2), axis.margin_after = 1;
        x.sizes[i] = axis.outputs;
      }
      const int64_t width = stage.head == Head::kConvolution ? RandomWidth() : x.buffer->width;
      stage.pixels = x.Pixels();
      const Layer* layer = stage.head == Head::kCopy ? nullptr : ChooseFilters(stage, width);
      if (stage.usual_range && OneIn(2)) stage.usual_range = {-6, 6, 0, 0};
      if (at > 0) stage.joins = Joins::kSegment;
      AddEnding(stage,
                x.buffer = New(stage.pixels, width, Home::kCall, false, Type::kFloat32, true));
      Add(stage, layer);
    }
    images_.push_back(x);
  }

  // A convolution of few channels and the pool that alone reads it, with lines for three threads.
  void AddStem() {
    Image x{nullptr, {1, Between(14, 22), Between(16, 24)}};
    x.buffer = Given(x.Pixels(), Between(1, 6), false);
    for (const Head head : {Head::kConvolution, Any({Head::kMaximum, Head::kSum})}) {
      const bool pools = head != Head::kConvolution;
      Stage stage;
      stage.head = head, stage.input = x.buffer;
      for (int i = 1; i < 3; ++i) {
        const int64_t taps = Between(1, 5), stride = pools ? Between(2, 3) : 1;
        const int64_t outputs = CeilDiv(x.sizes[i], stride) + OneIn(4);
        stage.window.axes[i] = {x.sizes[i], outputs, taps, stride, 1, 1, Between(0, taps)};
        x.sizes[i] = outputs;
      }
      const int64_t width = pools ? x.buffer->width : RandomWidth();
      stage.pixels = x.Pixels();
      const Layer* layer = pools ? nullptr : ChooseFilters(stage, width);
      if (pools) stage.joins = Joins::kLoop;
      AddEnding(stage,
                x.buffer = New(stage.pixels, width, Home::kCall, false, Type::kFloat32, true));
      Add(stage, layer);
    }
    images_.push_back(x);
  }

  // One stage, or two whose results lie side by side.
  void AddImageStages(Image x) {
    const int64_t width = x.buffer->width;
    if (width > 40 || !OneIn(4)) return images_.push_back(AddImageStage(x, nullptr));
    const Buffer* const both = New(x.Pixels(), 2 * width);
    for (const int64_t first : {int64_t{0}, width}) AddImageStage(x, Channels(*both, first, width));
    images_.push_back({both, x.sizes});
  }

  const int64_t scale_;
};

}  // namespace jaxint8
