// A fused program: products, convolutions and the work between them, as one call. jaxint8/_program/
// writes it.
//
// An array holds `pixels` rows of `width` channels for each item. An item is an image or a
// sequence, and a dense layer's row is an image of one pixel. A stage is a head (such as a product
// or a pool), an epilogue and a tail of any other steps, and all three run on a tile while it is in
// cache.
//
// An epilogue may write the codes (uint8 activations) that a later convolution reads, so no floats
// pass between them. That needs a range beforehand, so it quantizes on that input's usual range
// (its checked static range), and measures the values as it goes. If an image fails the check, or
// there is no such range, the convolution reads floats and gives each window a dynamic range: see
// window_codes.h.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "operators/product.h"
#include "program/resampling.h"
#include "program/usual_range.h"
#include "program/window.h"

namespace jaxint8 {

// Where a buffer lives. jaxint8/_program/program.py numbers this enum and the next three too.
enum class Home : int32_t {
  kOperand,
  kResult,
  kConstant,
  kCall,   // Scratch that lasts through the call.
  kItem,   // Scratch for the items that a thread is working on.
  kBlock,  // Scratch for a block of rows, within a segment.
  kTile    // Scratch for a few rows, within a stage.
};

enum class Type : int32_t { kFloat32, kBfloat16, kFloat16, kCodes, kSums };

enum class Head : int32_t {
  kNone,  // The tail alone, on whole rows.
  kProduct,
  kConvolution,
  kDepthwise,
  kMaximum,
  kSum,
  kResampling,
  kCopy
};

// What a stage shares with the one before it.
enum class Joins : int32_t {
  kNothing,
  kSection,  // An item goes through a whole section at a time.
  kSegment,  // A block of rows, or a band of an image's lines, goes through a whole segment.
  kLoop      // Products of the same rows, a copy that takes each tile of a head as it is made, or a
             // pool that alone reads a convolution.
};

constexpr int64_t kLineBytes = 64;

// Channels [first, first + width) of an array whose pixels are `stride` apart.
struct Buffer {
  Home home;
  Type type;
  bool shared;  // Whether every item has the same values.
  // An operand's or a result's number. In scratch, it is an offset in cache lines for each item or
  // for each row of a block, or else a tile's number.
  int64_t place;
  int64_t pixels, width, stride, first;
  char* data = nullptr;  // Set for an operand, a result or a constant.

  int64_t ElementBytes() const {
    return type == Type::kCodes ? 1 : type == Type::kBfloat16 || type == Type::kFloat16 ? 2 : 4;
  }
};

struct Step {
  const Operation* operation;
  const Buffer* out;
  const Buffer* operands[3];
  std::vector<ChannelRun> runs = {};  // The channels to copy, for Reach::kTake.
};

// An operation with one value for each channel, or one for all.
struct AffineStep {
  enum class Kind : int32_t { kAdd, kSubtract, kMultiply, kDivide };
  Kind kind;
  const Buffer* vector;
};

// The steps that are fused into a head: see PixelJob. A product takes only one shared shift, an
// activation and a residual that is added last.
struct Epilogue {
  std::vector<AffineStep> affine;
  const Buffer* residual = nullptr;
  bool residual_last = false;
  Activation activation = Activation::kNone;
  float slope = 0, low = -__builtin_inff(), high = __builtin_inff();
};

// A stage's channels [first, first + count) become those from `to` on in a later stage's codes.
struct CodeWrite {
  int64_t reader, first, count, to;
};

struct Stage {
  Head head = Head::kNone;
  Joins joins = Joins::kNothing;
  int64_t pixels = 1;  // How many pixels it makes for each item, or reduces.
  // The head's input and output. An input or a final result whose home is a tile is not stored:
  // only its codes are.
  const Buffer *input = nullptr, *out = nullptr;

  Window window;
  float fill = 0;  // The padding of a pool or a resampling.
  Resampling resampling;
  int64_t groups = 1;
  Product product;            // A convolution's smoothing has no centres: padding must stay zero.
  std::vector<int64_t> taps;  // The taps of the weights that the window uses, if not all.
  // The weights of a layer that stays in float, in place of the product's: see gemm/stored.h. The
  // buffer's width is their inner size.
  const Buffer* matrix = nullptr;
  std::optional<UsualRange> usual_range;
  const Buffer* codes = nullptr;  // The quantized input, which is tried before the floats.
  int64_t codes_of = 0;           // The first stage that reads those codes.

  Epilogue epilogue;
  std::vector<Step> tail;
  std::vector<CodeWrite> writes;

  // CheckProgram sets these.
  bool once = false;     // Whether it makes only what the items share.
  bool totals = false;   // Whether it reduces over each item's pixels.
  bool by_item = false;  // Whether some operand's rows do not run on from one item to the next.
  int64_t widest = 1;

  bool IsInt8() const { return product.weights.panels; }
  bool HasFloatInput() const { return !IsInt8() || product.weights.stamp & kFloatSlice; }
  bool RunsByRows() const { return head == Head::kNone || head == Head::kProduct; }
  const Buffer& Final() const { return tail.empty() ? *out : *tail.back().out; }
  // Whether the stage stores no intermediate result. Only then may a schedule skip some of its
  // pixels, or make them on two threads.
  bool StoresOnlyFinal() const {
    const auto is_stored = [&](const Buffer* b) { return b != &Final() && b->home != Home::kTile; };
    return !is_stored(out) &&
           std::none_of(tail.begin(), tail.end(), [&](const Step& s) { return is_stored(s.out); });
  }
  const float* Smoothing() const {
    return product.smoothing ? product.smoothing + input->width : nullptr;
  }
};

// Whether `maker` is the last part of a concatenation, whose floats are stored in `joined` only if
// the codes fail their range check.
inline bool IsUnstoredPart(const Stage& maker, const CodeWrite& write, const Buffer& joined) {
  return maker.Final().home == Home::kTile && write.count < joined.width;
}

struct Program {
  int64_t items;
  std::vector<Buffer> buffers;
  std::vector<Stage> stages;

  // The sizes of the scratch memory, in the units of `Buffer::place`. CheckProgram sets them.
  int64_t shared_lines = 0, call_lines = 0, item_lines = 0, block_lines = 0, tiles = 0;
};

// Throws unless every stage stays within its buffers.
void CheckProgram(Program& program);

// Runs a checked program. It will be run again with other arguments, so this may leave changes only
// in its products.
void RunProgram(Program& program, Backend backend, Pool& pool);

}  // namespace jaxint8
