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
#include "operators/attention_parts.h"

namespace jaxint8 {
namespace {

// With more queries than this, copying a head's keys together costs less than reading them apart.
constexpr int64_t kFewQueries = 32;

enum class Form { kInPlace, kCopied, kPairedColumns, kPairedRows };

bool InPairs(const Attention& a) {
  const bool repays = a.sizes[kQueryAxis] > kFewQueries || a.rounded_from == 0;
  return ThisMachine().fast_bfloat16 && a.sizes[kKeyAxis] >= a.rounded_from && repays &&
         a.sizes[kDepthAxis] % 2 == 0 && !IsScattered(a, a.keys, kDepthAxis) &&
         !IsScattered(a, a.values, kValueAxis);
}

// One head's keys or values, which a member keeps for its next block of queries.
class Head {
 public:
  // The floats that it needs.
  static int64_t Room(const Attention& a, Axis columns) {
    return FormOf(a, columns) == Form::kInPlace ? 0
                                                : RoundUp(a.sizes[kKeyAxis] * a.sizes[columns], 16);
  }

  Head(const Attention& a, Axis columns, float* room)
      : rows_(a.sizes[kKeyAxis]),
        columns_(a.sizes[columns]),
        form_(FormOf(a, columns)),
        room_(room) {}

  // Only the first `rows` are made ready.
  Strided<const float> Load(Strided<const float> source, int64_t rows) {
    if (source.data != source_.data) source_ = source, magnitude_ = -1, ready_ = 0;
    if (form_ == Form::kInPlace) return {source.data, source.row_stride, 1};
    if (ready_ < rows) {
      const int64_t first = ready_ / 2 * 2;
      source.data += first * source.row_stride;
      if (form_ == Form::kCopied) Copy(source, rows - first, room_ + first * columns_);
      if (form_ != Form::kCopied) Pair(source, rows - first, room_ + first / 2 * columns_);
      ready_ = rows;
    }
    return {room_, form_ == Form::kPairedColumns ? columns_ / 2 : columns_, 1};
  }

  Upcoming ToFetch(Strided<const float> source) const {
    // Many rows that are read in place would be gone from the cache again before their use.
    const bool wanted = source.data != source_.data && source.column_stride == 1 &&
                        (form_ != Form::kInPlace || rows_ <= kKeyBlock);
    return {source.data, source.row_stride, wanted ? rows_ : 0, columns_};
  }

  float Magnitude(Strided<const float> source) {
    const Strided<const float> loaded = Load(source, rows_);
    if (magnitude_ < 0) {
      magnitude_ = kernels_.magnitude(form_ == Form::kCopied ? loaded : source, rows_, columns_);
    }
    return magnitude_;
  }

 private:
  static Form FormOf(const Attention& a, Axis columns) {
    const Tensor<const float>& tensor = columns == kDepthAxis ? a.keys : a.values;
    if (InPairs(a)) return columns == kDepthAxis ? Form::kPairedColumns : Form::kPairedRows;
    const bool apart =
        tensor.strides[kKeyAxis] > a.sizes[columns] && a.sizes[kQueryAxis] > kFewQueries;
    return apart || IsScattered(a, tensor, columns) ? Form::kCopied : Form::kInPlace;
  }

  void Copy(Strided<const float> from, int64_t rows, float* to) const {
    if (from.column_stride == 1) {
      return kernels_.copy_rows(
          {{{from.data, from.row_stride, false}}, rows, columns_, to, columns_});
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns_; ++j) {
        to[i * columns_ + j] = from.data[i * from.row_stride + j * from.column_stride];
      }
    }
  }

  void Pair(Strided<const float> from, int64_t rows, float* room) const {
    const auto pair = [&](const float* first, int64_t apart, int64_t stride, int64_t count,
                          int64_t columns, float* to) {
      const RowOperand a{first, stride, false}, b{first + apart, stride, false};
      kernels_.pair({{a, b}, count, columns, to, columns});
    };
    if (form_ == Form::kPairedColumns) {
      return pair(from.data, columns_ / 2, from.row_stride, rows, columns_ / 2, room);
    }
    pair(from.data, from.row_stride, 2 * from.row_stride, rows / 2, columns_, room);
    // An odd row's twin gets no weight.
    pair(from.data + (rows - 1) * from.row_stride, 0, 0, rows % 2, columns_,
         room + rows / 2 * columns_);
  }

  const Kernels& kernels_ = *ThisMachine().kernels;
  const int64_t rows_, columns_;
  const Form form_;
  float* const room_;
  Strided<const float> source_{};
  int64_t ready_ = 0;
  float magnitude_ = -1;
};

int64_t KernelFloats(const Attention& a) {
  return (a.sizes[kDepthAxis] + a.sizes[kValueAxis] + kKeyBlock + 2) * kQueryBlock;
}

class alignas(64) Member {
 public:
  static int64_t Floats(const Attention& a) {
    return KernelFloats(a) + Head::Room(a, kDepthAxis) + Head::Room(a, kValueAxis);
  }

  Member(const Attention& a, float* scratch, uint64_t* allowed)
      : a_(a),
        scratch_(scratch),
        allowed_(allowed),
        keys_(a, kDepthAxis, scratch + KernelFloats(a)),
        values_(a, kValueAxis, scratch + KernelFloats(a) + Head::Room(a, kDepthAxis)) {}

  // `next` is the task that this member is likely to get after this one.
  void Run(const Position& at, const Position& next) {
    AttentionJob job = JobAt(a_, at, biases_);
    job.scratch = scratch_;
    job.in_pairs = InPairs(a_);
    const Strided<const float> queries = MatrixAt(a_.queries, next, kQueryAxis, kDepthAxis);
    const int64_t query_count = std::min(kQueryBlock, a_.sizes[kQueryAxis] - next[kQueryAxis]);
    Upcoming upcoming[kUpcomingCount] = {
        {job.out.data, job.out.row_stride, job.out.column_stride == 1 ? job.query_count : 0,
         job.value_depth},
        {queries.data, queries.row_stride, queries.column_stride == 1 ? query_count : 0, job.depth},
        keys_.ToFetch(MatrixAt(a_.keys, next, kKeyAxis, kDepthAxis)),
        values_.ToFetch(MatrixAt(a_.values, next, kKeyAxis, kValueAxis))};
    job.upcoming = upcoming;
    const float ceiling = IsMasked(a_) ? AddMask(at, job) : 0;
    if (!(AttendLoaded(job) > ceiling + kNegligible) && job.skips) {
      job.skips = false;
      AttendLoaded(job);
    }
  }

 private:
  float AttendLoaded(AttentionJob job) {
    if (job.skips) job.key_count = SeenKeys(job.allowed, job.key_count).end;
    job.keys = keys_.Load(job.keys, job.key_count);
    job.values = values_.Load(job.values, job.key_count);
    return ThisMachine().kernels->attend(job);
  }

  // Skipping masked keys must change nothing: not a fully masked row, nor a NaN behind the mask,
  // unless that is in a cache.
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
    if (anywhere != EveryQuery(job.query_count)) return 0;
    job.skips = SkipsUnread(a_);
    if (job.skips) return MaskedCeiling(a_);
    if (!biases_.empty() && MaskedScoresVary(a_)) return 0;
    float ceiling = a_.scoring.fill;
    if (a_.scoring.fill_adds) {
      if (job.queries.column_stride != 1) return 0;
      const float query = ThisMachine().kernels->magnitude(job.queries, job.query_count, job.depth);
      // With room for rounding to bfloat16.
      ceiling +=
          1.01f * std::abs(a_.scoring.scale) * job.depth * query * keys_.Magnitude(job.keys) +
          std::abs(a_.scoring.cap);
    }
    job.skips = ceiling < -kNegligible && !std::isnan(values_.Magnitude(job.values));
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
  const int64_t heads = HeadCount(a);
  const int64_t queries = a.sizes[kQueryAxis], keys = a.sizes[kKeyAxis];
  const int64_t blocks = CeilDiv(queries, kQueryBlock);
  if (heads * queries * a.sizes[kValueAxis] == 0) return;
  Require(keys > 0 && a.sizes[kDepthAxis] > 0, "attention needs at least one key and one feature");
  if (SuitsParts(a)) return AttendInParts(a, pool);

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
  const auto position = [&](int64_t task) {
    Position at = HeadPosition(a, task / blocks);
    at[kQueryAxis] = task % blocks * kQueryBlock;
    return at;
  };
  team.Run(heads * blocks, [&](int64_t task, int member) {
    members[member].Run(position(task), position(std::min(task + 1, heads * blocks - 1)));
  });
}

}  // namespace jaxint8
