#include "program/read.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <utility>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr const char* kExportAgain = ". If it was exported by another release, export it again.";
// Limits on the programs that a thread caches beside its latest. A number takes about 20 bytes once
// it is read.
constexpr size_t kMostPrograms = 64, kMostNumbers = 1 << 17;

UsualRange NextUsualRange(Arguments& call, const float* bundled) {
  Argument given = call.NextArray("the usual range");
  if (bundled && !given.size) given = {const_cast<float*>(bundled), Type::kFloat32, 1, 4, 4};
  Require(given.type == Type::kFloat32 && given.rank == 1 && given.size > 0 && given.size <= 4,
          "the usual range must be at most 4 float32 numbers");
  UsualRange range{};
  std::memcpy(&range, given.data, given.size * sizeof(float));
  return range;
}

// A program, and where the arguments of a call go in it.
class ReadProgram {
 public:
  explicit ReadProgram(Numbers numbers)
      : source_(numbers.begin(), numbers.end()), numbers_(numbers) {
    operands_.resize(numbers_.Count());
    program_.buffers.resize(numbers_.Count());
    constants_.resize(program_.buffers.size());
    for (Buffer& buffer : program_.buffers) ReadBuffer(buffer);
    products_.resize(numbers_.Count());
    for (Multiplier& product : products_) ReadProduct(product);
    program_.stages.resize(numbers_.Count());
    for (Stage& stage : program_.stages) ReadStage(stage);
    Require(numbers_.empty(), "the description of the call is too long", kExportAgain);
  }
  ReadProgram(const ReadProgram&) = delete;  // Its stages point at its own buffers.

  const std::vector<int32_t>& source() const { return source_; }

  // Binds the program to a call's arguments, in place of an earlier call's.
  Program& BoundTo(Arguments& call) {
    const int64_t items = call.Result(0).items;
    is_checked_ &= std::exchange(program_.items, items) == items;
    for (Argument& operand : operands_) operand = call.NextArray("an array");
    for (Buffer* const buffer : arguments_) Bind(*buffer, call);
    for (Multiplier& product : products_) Bind(product, call);
    if (!is_checked_) CheckProgram(program_);
    is_checked_ = true;
    return program_;
  }

 private:
  struct Multiplier {
    WeightShape shape;
    bool depthwise, has_usual_range;
    std::vector<Stage*> stages;
    bool is_int8 = false, has_range = false;  // All that CheckProgram sees of its operands.
  };

  void Bind(Buffer& b, Arguments& call) {
    const Argument array =
        b.home == Home::kOperand ? Element(operands_, b.place) : call.Result(b.place);
    Require(array.data && array.type == b.type && array.rank == (b.shared ? 1 : 2) &&
                (b.shared || array.items == program_.items) && array.size == b.pixels * b.stride,
            "an array of the program has the wrong dtype or shape");
    b.data = static_cast<char*>(array.data);
  }

  void Bind(Multiplier& own, Arguments& call) {
    const Product product = call.NextProduct(own.shape, own.depthwise);
    const bool is_int8 = product.weights.panels, has_range = product.range;
    is_checked_ &= std::exchange(own.is_int8, is_int8) == is_int8;
    is_checked_ &= std::exchange(own.has_range, has_range) == has_range;
    std::optional<UsualRange> usual_range;
    if (own.has_usual_range) usual_range = NextUsualRange(call, product.weights.usual_range);
    for (Stage* const stage : own.stages) {
      stage->product = product, stage->usual_range = usual_range;
    }
  }

  template <typename T>
  T& Element(std::vector<T>& all, int64_t index) {
    Require(index >= 0 && index < static_cast<int64_t>(all.size()), "the program has no entry ",
            index);
    return all[index];
  }

  const Buffer* NextBuffer() {
    const int32_t index = numbers_.Int();
    return index < 0 ? nullptr : &Element(program_.buffers, index);
  }

  const Operation& NextOperation() {
    const Kernels& kernels = *ThisMachine().kernels;
    const auto is_it = [code = numbers_.Int()](const Operation& own) { return own.code == code; };
    const Operation* const found = std::find_if(kernels.operations, kernels.operations_end, is_it);
    Require(found != kernels.operations_end, "the program has an unknown operation", kExportAgain);
    return *found;
  }

  void ReadBuffer(Buffer& b) {
    b = {Home{numbers_.Int()}, Type{numbers_.Int()}, numbers_.Int() != 0, numbers_.Int(),
         numbers_.Int(),       numbers_.Int(),       numbers_.Int(),      numbers_.Int()};
    if (b.home == Home::kConstant) {
      Require(b.shared && b.pixels == 1 && b.stride == 1, "a constant must be one number");
      const int32_t bits = std::exchange(b.place, 0);
      b.data = reinterpret_cast<char*>(&constants_[&b - program_.buffers.data()]);
      std::memcpy(b.data, &bits, sizeof bits);
    } else if (b.home == Home::kOperand || b.home == Home::kResult) {
      arguments_.push_back(&b);
    }
  }

  void ReadProduct(Multiplier& own) {
    own.shape = {numbers_.Int(), numbers_.Int(), 1, numbers_.Int()};
    own.depthwise = numbers_.Int(), own.has_usual_range = numbers_.Int();
  }

  void ReadHead(Stage& stage) {
    stage.input = NextBuffer(), stage.out = NextBuffer();
    stage.fill = numbers_.Float();
    const bool multiplies = stage.head >= Head::kProduct && stage.head <= Head::kDepthwise;
    if (const int32_t number = multiplies ? numbers_.Int() : 0; number == kStoredProduct) {
      stage.matrix = NextBuffer();
      Require(stage.input && stage.out && stage.matrix, "a product of the program lacks a buffer");
      stage.product.weights.depth = stage.input->width;
      stage.product.weights.columns = stage.out->width;
    } else if (multiplies) {
      Multiplier& own = Element(products_, number);
      Require(stage.input && own.shape.channels == stage.input->width &&
                  own.depthwise == (stage.head == Head::kDepthwise),
              "a stage of the program does not fit its weights");
      own.stages.push_back(&stage);
      own.shape.has_windows |= stage.head != Head::kProduct;
      stage.groups = numbers_.Int();
      stage.taps.resize(numbers_.Count());
      for (int64_t& tap : stage.taps) tap = numbers_.Int();
      stage.codes = NextBuffer(), stage.codes_of = numbers_.Int();
    }
    if (stage.head >= Head::kConvolution && stage.head <= Head::kSum) {
      stage.window.edge = Edge{numbers_.Int()};
      for (WindowAxis& a : stage.window.axes) {
        for (int64_t* field : {&a.size, &a.outputs, &a.taps, &a.stride, &a.dilation,
                               &a.input_dilation, &a.before, &a.margin_before, &a.margin_after}) {
          *field = numbers_.Int();
        }
      }
    }
    if (stage.head != Head::kResampling) return;
    for (ResampledAxis& axis : stage.resampling.axes) {
      axis.outputs = numbers_.Int(), axis.taps = numbers_.Int();
      axis.offsets.resize(numbers_.Count()), axis.weights.resize(axis.offsets.size());
      for (int32_t& offset : axis.offsets) offset = numbers_.Int();
      for (float& weight : axis.weights) weight = numbers_.Float();
    }
  }

  void ReadEpilogue(Epilogue& e) {
    e.affine.resize(numbers_.Count());
    for (AffineStep& step : e.affine) step = {AffineStep::Kind{numbers_.Int()}, NextBuffer()};
    e.residual = NextBuffer(), e.residual_last = numbers_.Int();
    e.activation = Activation{numbers_.Int()};
    for (float* number : {&e.slope, &e.low, &e.high}) *number = numbers_.Float();
  }

  void ReadStage(Stage& stage) {
    stage.head = Head{numbers_.Int()}, stage.joins = Joins{numbers_.Int()};
    stage.pixels = numbers_.Int();
    if (stage.head != Head::kNone) ReadHead(stage), ReadEpilogue(stage.epilogue);
    stage.tail.resize(numbers_.Count());
    for (Step& step : stage.tail) {
      step = {&NextOperation(), NextBuffer(), {}};
      for (int i = 0; i < step.operation->operands; ++i) step.operands[i] = NextBuffer();
      if (step.operation->reach == Reach::kTake) step.runs.resize(numbers_.Count());
      for (ChannelRun& run : step.runs) {
        run = {numbers_.Int(), numbers_.Int(), numbers_.Int(), numbers_.Int(), numbers_.Int()};
      }
    }
    stage.writes.resize(numbers_.Count());
    for (CodeWrite& write : stage.writes) {
      write = {numbers_.Int(), numbers_.Int(), numbers_.Int(), numbers_.Int()};
    }
  }

  const std::vector<int32_t> source_;
  Numbers numbers_;  // Only while it is being read.
  Program program_{};
  bool is_checked_ = false;
  std::vector<Argument> operands_;
  std::vector<Buffer*> arguments_;  // Those whose home is an operand or a result.
  std::vector<float> constants_;
  std::vector<Multiplier> products_;
};

// The programs that this thread ran last, the latest first. They are known by their content. Each
// thread has its own, since a program holds the arguments of the call that is running it.
using Programs = std::list<ReadProgram>;
thread_local Programs recent;

// Takes a program out of the cache, or reads it. So a call that throws leaves nothing half bound.
Programs Take(Numbers numbers) {
  const auto found = std::find_if(recent.begin(), recent.end(), [&](const ReadProgram& own) {
    return std::equal(own.source().begin(), own.source().end(), numbers.begin(), numbers.end());
  });
  Programs taken;
  if (found != recent.end()) {
    taken.splice(taken.begin(), recent, found);
    return taken;
  }
  size_t count = 0, size = 0;
  recent.remove_if([&](const ReadProgram& own) {
    return ++count >= kMostPrograms || (size += own.source().size()) > kMostNumbers;
  });
  taken.emplace_front(numbers);
  return taken;
}

}  // namespace

void ReadAndRunProgram(Numbers numbers, Arguments& arguments, Backend backend, Pool& pool) {
  const Argument first = arguments.Result(0);
  if (first.items == 0) return;
  Require(first.size > 0, "the first result of the program is empty");
  Programs taken = Take(numbers);
  RunProgram(taken.front().BoundTo(arguments), backend, pool);
  recent.splice(recent.begin(), taken);
}

}  // namespace jaxint8
