#include "program/read.h"

#include <cstring>
#include <utility>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr const char* kExportAgain = ". If it was exported by another release, export it again.";

class ProgramReader {
 public:
  ProgramReader(Arguments& call, Numbers numbers) : call_(call), numbers_(numbers) {}

  // The result points into this reader.
  Program Read() {
    program_.items = call_.Result(0).items;
    const int64_t operands = numbers_.Count();
    operands_.reserve(operands);
    for (int64_t i = 0; i < operands; ++i) operands_.push_back(call_.NextArray("an array"));
    program_.buffers.resize(numbers_.Count());
    constants_.resize(program_.buffers.size());
    for (Buffer& buffer : program_.buffers) ReadBuffer(buffer);
    products_.resize(numbers_.Count());
    for (Multiplier& product : products_) ReadProduct(product);
    program_.stages.resize(numbers_.Count());
    for (Stage& stage : program_.stages) ReadStage(stage);
    Require(numbers_.empty(), "the description of the call is too long", kExportAgain);
    return std::move(program_);
  }

 private:
  struct Multiplier {
    Product product;
    std::optional<UsualRange> usual_range;
    int64_t channels;
    bool depthwise;
  };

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
      const Argument array =
          b.home == Home::kOperand ? Element(operands_, b.place) : call_.Result(b.place);
      Require(array.type == b.type && array.rank == (b.shared ? 1 : 2) &&
                  (b.shared || array.items == program_.items) && array.size == b.pixels * b.stride,
              "an array of the program has the wrong dtype or shape");
      b.data = static_cast<char*>(array.data);
    }
  }

  void ReadProduct(Multiplier& own) {
    const WeightShape shape{numbers_.Int(), numbers_.Int(), 1, numbers_.Int()};
    own.channels = shape.channels, own.depthwise = numbers_.Int();
    own.product = call_.NextProduct(shape, own.depthwise);
    if (!numbers_.Int()) return;
    Argument usual = call_.NextArray("the usual range");
    if (const float* const bundled = own.product.weights.usual_range; bundled && !usual.size) {
      usual = {const_cast<float*>(bundled), Type::kFloat32, 1, 4, 4};
    }
    Require(usual.type == Type::kFloat32 && usual.rank == 1 && usual.size > 0 && usual.size <= 4,
            "the usual range must be at most 4 float32 numbers");
    std::memcpy(&own.usual_range.emplace(), usual.data, usual.size * sizeof(float));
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
      const Multiplier& own = Element(products_, number);
      Require(stage.input && own.channels == stage.input->width &&
                  own.depthwise == (stage.head == Head::kDepthwise),
              "a stage of the program does not fit its weights");
      stage.product = own.product, stage.usual_range = own.usual_range;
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

  Arguments& call_;
  Numbers numbers_;
  Program program_{};
  std::vector<Argument> operands_;
  std::vector<float> constants_;
  std::vector<Multiplier> products_;
};

}  // namespace

void ReadAndRunProgram(Numbers numbers, Arguments& arguments, Backend backend, Pool& pool) {
  const Argument first = arguments.Result(0);
  if (first.items == 0) return;
  Require(first.size > 0, "the first result of the program is empty");
  ProgramReader reader(arguments, numbers);
  Program program = reader.Read();
  CheckProgram(program);
  RunProgram(std::move(program), backend, pool);
}

}  // namespace jaxint8
