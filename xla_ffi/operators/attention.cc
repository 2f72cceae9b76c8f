#include "operators/attention.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/pages.h"
#include "base/require.h"
#include "base/scratch.h"
#include "gemm/machine.h"
#include "gemm/select.h"
#include "operators/attention_mask.h"

namespace jaxint8 {
namespace {

// A score this far below the highest has a weight of exactly zero.
constexpr float kNegligible = 104;
// With more queries than this, copying a head's keys together costs less than reading them apart.
constexpr int64_t kFewQueries = 32;

// One head's keys or values, which a member keeps for its next block of queries.
class Head {
 public:
  Head(int64_t rows, int64_t columns, float* room) : rows_(rows), columns_(columns), room_(room) {}

  Strided<const float> Load(Strided<const float> source) {
    if (source.data != source_) {
      source_ = source.data;
      magnitude_ = -1;
      matrix_ = room_ ? Copied(source) : Strided<const float>{source.data, source.row_stride, 1};
    }
    return matrix_;
  }

  float Magnitude() {
    if (magnitude_ < 0) magnitude_ = ThisMachine().kernels->magnitude(matrix_, rows_, columns_);
    return magnitude_;
  }

 private:
  Strided<const float> Copied(Strided<const float> from) const {
    if (from.column_stride == 1) {
      ThisMachine().kernels->row_operation({RowOperation::kCopy, Activation::kNone,
                                            RowOperand{from.data, from.row_stride, false},
                                            RowOperand{}, rows_, columns_, room_, columns_});
    } else {
      for (int64_t i = 0; i < rows_; ++i) {
        for (int64_t j = 0; j < columns_; ++j) {
          room_[i * columns_ + j] = from.data[i * from.row_stride + j * from.column_stride];
        }
      }
    }
    return {room_, columns_, 1};
  }

  const int64_t rows_, columns_;
  float* const room_;  // Null to read in place.
  const float* source_ = nullptr;
  Strided<const float> matrix_{};
  float magnitude_ = -1;
};

// The floats that a copy of one head takes, or 0 if it is read in place.
int64_t CopySize(const Attention& a, const Tensor<const float>& tensor, Axis columns) {
  const bool scattered = a.sizes[columns] > 1 && tensor.strides[columns] != 1;
  const bool apart = tensor.strides[kKeyAxis] > a.sizes[columns];
  const bool copied = scattered || (apart && a.sizes[kQueryAxis] > kFewQueries);
  return copied ? RoundUp(a.sizes[kKeyAxis] * a.sizes[columns], 16) : 0;
}

int64_t KernelFloats(const Attention& a) {
  return (a.sizes[kDepthAxis] + a.sizes[kValueAxis] + kKeyBlock + 2) * kQueryBlock;
}

class alignas(64) Member {
 public:
  static int64_t Floats(const Attention& a) {
    return KernelFloats(a) + CopySize(a, a.keys, kDepthAxis) + CopySize(a, a.values, kValueAxis);
  }

  Member(const Attention& a, float* scratch, uint64_t* allowed)
      : a_(a),
        scratch_(scratch),
        allowed_(allowed),
        keys_(a.sizes[kKeyAxis], a.sizes[kDepthAxis],
              CopySize(a, a.keys, kDepthAxis) ? scratch + KernelFloats(a) : nullptr),
        values_(a.sizes[kKeyAxis], a.sizes[kValueAxis],
                CopySize(a, a.values, kValueAxis)
                    ? scratch + KernelFloats(a) + CopySize(a, a.keys, kDepthAxis)
                    : nullptr) {}

  void Run(const Position& at) {
    biases_.clear();
    for (const BiasTerm& bias : a_.biases) {
      biases_.push_back(
          {MatrixAt(bias.values, at, kQueryAxis, kKeyAxis), bias.factor, bias.after_mask});
    }
    AttentionJob job{MatrixAt(a_.queries, at, kQueryAxis, kDepthAxis),
                     keys_.Load(MatrixAt(a_.keys, at, kKeyAxis, kDepthAxis)),
                     values_.Load(MatrixAt(a_.values, at, kKeyAxis, kValueAxis)),
                     MatrixAt(a_.out, at, kQueryAxis, kValueAxis),
                     std::min(kQueryBlock, a_.sizes[kQueryAxis] - at[kQueryAxis]),
                     a_.sizes[kKeyAxis],
                     a_.sizes[kDepthAxis],
                     a_.sizes[kValueAxis],
                     a_.scoring,
                     biases_.data(),
                     static_cast<int64_t>(biases_.size()),
                     nullptr,
                     false,
                     scratch_};
    const float ceiling = a_.masks.empty() && a_.comparisons.empty() ? 0 : AddMask(at, job);
    const Kernels& kernels = *ThisMachine().kernels;
    if (!(kernels.attend(job) > ceiling + kNegligible) && job.skips) {
      job.skips = false;
      kernels.attend(job);
    }
  }

 private:
  // Skipping masked keys must change nothing: not a fully masked row, nor a NaN behind the mask.
  // Returns the highest score that a masked key can have.
  float AddMask(const Position& at, AttentionJob& job) {
    FindAllowed(a_, at, job.query_count, allowed_);
    uint64_t anywhere = 0, everywhere = EveryQuery(job.query_count);
    for (int64_t key = 0; key < job.key_count; ++key) {
      anywhere |= allowed_[key];
      everywhere &= allowed_[key];
    }
    if (everywhere == EveryQuery(job.query_count)) return 0;
    job.allowed = allowed_;
    const auto moves_masked = [&](const ScoreBias& b) {
      return b.after_mask || a_.scoring.fill_adds;
    };
    if (anywhere != EveryQuery(job.query_count) ||
        std::any_of(biases_.begin(), biases_.end(), moves_masked)) {
      return 0;
    }
    float ceiling = a_.scoring.fill;
    if (a_.scoring.fill_adds) {
      if (job.queries.column_stride != 1) return 0;
      const float query = ThisMachine().kernels->magnitude(job.queries, job.query_count, job.depth);
      ceiling += std::abs(a_.scoring.scale) * job.depth * query * keys_.Magnitude() +
                 std::abs(a_.scoring.cap);
    }
    job.skips = ceiling < -kNegligible && !std::isnan(values_.Magnitude());
    return ceiling;
  }

  const Attention& a_;
  float* const scratch_;
  uint64_t* const allowed_;
  Head keys_, values_;
  std::vector<ScoreBias> biases_;
};

}  // namespace

void Attend(const Attention& a, Pool& pool) {
  int64_t heads = 1;
  for (int axis = kFirstBatchAxis; axis < kMostAxes; ++axis) heads *= a.sizes[axis];
  const int64_t queries = a.sizes[kQueryAxis], keys = a.sizes[kKeyAxis];
  const int64_t blocks = CeilDiv(queries, kQueryBlock);
  if (heads * queries * a.sizes[kValueAxis] == 0) return;
  Require(keys > 0 && a.sizes[kDepthAxis] > 0, "attention needs at least one key and one feature");

  const int wanted = ChooseAttentionThreads(
      heads, {queries, a.sizes[kDepthAxis] + a.sizes[kValueAxis], keys}, pool.Threads());
  Team team(pool, static_cast<int>(std::min<int64_t>(wanted, heads * blocks)));
  PreferHugePages(a.out.data, heads * queries * a.sizes[kValueAxis] * sizeof(float));
  const Scratch<float> floats(team.size() * Member::Floats(a));
  const Scratch<uint64_t> words(team.size() * RoundUp(keys, 8));
  std::vector<Member> members;
  members.reserve(team.size());
  for (int i = 0; i < team.size(); ++i) {
    members.emplace_back(a, &floats[i * Member::Floats(a)], &words[i * RoundUp(keys, 8)]);
  }
  team.Run(heads * blocks, [&](int64_t task, int member) {
    Position at{};
    at[kQueryAxis] = task % blocks * kQueryBlock;
    task /= blocks;
    for (int axis = kMostAxes - 1; axis >= kFirstBatchAxis; --axis) {
      if (a.sizes[axis] == 1) continue;
      at[axis] = task % a.sizes[axis];
      task /= a.sizes[axis];
    }
    members[member].Run(at);
  });
}

}  // namespace jaxint8
