// Products, convolutions and the work between them, as one call. jaxint8/_program/ writes it.
//
// An array holds `pixels` rows of `width` channels for each item. An item is an image or a
// sequence, and a dense layer's row is an image of one pixel. A stage is a head, an epilogue and a
// tail of any other steps, and all three run on a tile while it is in cache.
//
// An epilogue may write the codes that a later convolution reads, so activations stay in uint8.
// That needs a range beforehand, so it quantizes on the one that is usual for that input, and
// measures as it goes. Where an image does not suit it, or there is none, the convolution reads
// floats and gives each window its own range: see window_codes.h.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "operators/product.h"
#include "program/resampling.h"
#include "program/usual_range.h"
#include "program/window.h"

namespace jaxint8 {

// jaxint8/_program/program.py numbers the next four too.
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
  bool shared;  // The same for every item.
  // In scratch: cache lines for each item, or for each row of a block, or a tile's number.
  int64_t place;
  int64_t pixels, width, stride, first;
  char* data = nullptr;  // Of an operand, a result or a constant.

  int64_t ElementBytes() const {
    return type == Type::kCodes ? 1 : type == Type::kBfloat16 || type == Type::kFloat16 ? 2 : 4;
  }
};

struct Step {
  const Operation* operation;
  const Buffer* out;
  const Buffer* operands[3];
  std::vector<ChannelRun> runs = {};  // Of a step that takes channels.
};

// An operation with one value for each channel, or one for all.
struct AffineStep {
  enum class Kind : int32_t { kAdd, kSubtract, kMultiply, kDivide };
  Kind kind;
  const Buffer* vector;
};

// See PixelJob. A product takes only one shared shift, an activation and a last residual.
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
  int64_t pixels = 1;  // That it makes for each item, or that it reduces.
  // A head's. An input or a final result whose home is a tile is not stored: only its codes are.
  const Buffer *input = nullptr, *out = nullptr;

  Window window;
  float fill = 0;  // The padding of a pool or a resampling.
  Resampling resampling;
  int64_t groups = 1;
  Product product;            // A convolution's smoothing has no centres: padding must stay zero.
  std::vector<int64_t> taps;  // Those of the product's kernel that the window has, if not all.
  // In place of the product's weights, those of a layer in float: see gemm/stored.h. Its width is
  // their inner size.
  const Buffer* matrix = nullptr;
  std::optional<UsualRange> usual_range;
  const Buffer* codes = nullptr;  // Of the input, which it tries first.
  int64_t codes_of = 0;           // The first stage that reads those.

  Epilogue epilogue;
  std::vector<Step> tail;
  std::vector<CodeWrite> writes;

  // CheckProgram sets these.
  bool once = false;     // It makes only what the items share.
  bool totals = false;   // It reduces over each item's pixels.
  bool by_item = false;  // An operand's rows do not simply go on from one item to the next.
  int64_t widest = 1;

  bool IsInt8() const { return product.weights.panels; }
  bool HasFloatInput() const { return !IsInt8() || product.weights.stamp & kFloatSlice; }
  bool RunsByRows() const { return head == Head::kNone || head == Head::kProduct; }
  const Buffer& Final() const { return tail.empty() ? *out : *tail.back().out; }
  // Only then may a schedule skip some of its pixels, or make them on two threads.
  bool StoresOnlyFinal() const {
    const auto is_stored = [&](const Buffer* b) { return b != &Final() && b->home != Home::kTile; };
    return !is_stored(out) &&
           std::none_of(tail.begin(), tail.end(), [&](const Step& s) { return is_stored(s.out); });
  }
  const float* Smoothing() const {
    return product.smoothing ? product.smoothing + input->width : nullptr;
  }
};

// The last part of a concatenation may be stored in `joined` only if its reader declines the codes.
inline bool IsUnstoredPart(const Stage& maker, const CodeWrite& write, const Buffer& joined) {
  return maker.Final().home == Home::kTile && write.count < joined.width;
}

struct Program {
  int64_t items;
  std::vector<Buffer> buffers;
  std::vector<Stage> stages;

  // CheckProgram sets these. They are in the units of `Buffer::place`.
  int64_t shared_lines = 0, call_lines = 0, item_lines = 0, block_lines = 0, tiles = 0;
};

// Throws unless every stage stays within its buffers.
void CheckProgram(Program& program);

// A program is run again with other arguments, so this may leave changes only in its products.
void RunProgram(Program& program, Backend backend, Pool& pool);

}  // namespace jaxint8
