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
#include "operators/attention_rows.h"

namespace jaxint8 {
namespace {

int64_t KernelFloats(const Attention& a) {
  return (a.sizes[kDepthAxis] + a.sizes[kValueAxis] + kKeyBlock + 2) * kQueryBlock;
}

// The kernel's scratch in floats, plus room for a block of queries and its results in float32.
int64_t BlockFloats(const Attention& a) {
  return KernelFloats(a) + (a.sizes[kDepthAxis] + a.sizes[kValueAxis]) * kQueryBlock;
}

class alignas(64) Member {
 public:
  static int64_t Floats(const Attention& a) {
    return BlockFloats(a) + HeadRows::Room(a, kDepthAxis) + HeadRows::Room(a, kValueAxis);
  }

  Member(const Attention& a, float* scratch, uint64_t* allowed)
      : a_(a),
        scratch_(scratch),
        allowed_(allowed),
        keys_(a, kDepthAxis, scratch + BlockFloats(a)),
        values_(a, kValueAxis, scratch + BlockFloats(a) + HeadRows::Room(a, kDepthAxis)) {}

  // Runs the block of queries at `at`. `next` is this thread's likely next task, to prefetch.
  void Run(const Position& at, const Position& next) {
    AttentionJob job = JobAt(a_, at, biases_);
    job.scratch = scratch_;
    job.in_pairs = InPairs(a_);
    FindNumbers(a_, at, job.query_count, numbers_);
    job.numbers = numbers_;
    float* const room = scratch_ + KernelFloats(a_);
    job.queries =
        Widened(MatrixAt(a_.queries, at, kQueryAxis, kDepthAxis), job.query_count, job.depth, room);
    const FloatMatrix out = MatrixAt(a_.out, at, kQueryAxis, kValueAxis);
    const FloatMatrix wide = out.type == FloatType::kFloat32
                                 ? out
                                 : RowsOf(room + job.depth * kQueryBlock, job.value_depth);
    job.out = Float32(wide);

    const KeyRange in_use = KeysInUse(a_, at, job.query_count);
    const int64_t next_queries = std::min(kQueryBlock, a_.sizes[kQueryAxis] - next[kQueryAxis]);
    Upcoming upcoming[kUpcomingCount] = {
        UpcomingRows(out, job.query_count, job.value_depth),
        UpcomingRows(MatrixAt(a_.queries, next, kQueryAxis, kDepthAxis), next_queries, job.depth),
        keys_.ToFetch(MatrixAt(a_.keys, next, kKeyAxis, kDepthAxis), in_use),
        values_.ToFetch(MatrixAt(a_.values, next, kKeyAxis, kValueAxis), in_use)};
    job.upcoming = upcoming;
    if (!AttendSkipping(at, in_use, job)) {  // The masked keys may have weight after all.
      if (IsMasked(a_)) AddMask(at, {0, job.key_count}, job);
      AttendLoaded(job);
    }
    if (wide.data != out.data) Convert(wide, out, job.query_count, job.value_depth);
  }

 private:
  // Loads the keys and values from `first` on, and runs the kernel. The job must skip earlier keys.
  float AttendLoaded(AttentionJob job, int64_t first = 0) {
    job.keys = keys_.Load(job.keys, {first, job.key_count});
    job.values = values_.Load(job.values, {first, job.key_count});
    return ThisMachine().kernels->attend(job);
  }

  // Gives the job its mask. Returns the queries that see any of these keys, or need none.
  uint64_t AddMask(const Position& at, KeyRange keys, AttentionJob& job) {
    const uint64_t everyone = EveryQuery(job.query_count);
    std::fill_n(allowed_, keys.begin, 0);
    FindAllowed(a_, at, job.query_count, keys, allowed_ + keys.begin);
    const Sight sight = SightOf(allowed_, keys.end);
    job.allowed = sight.everywhere == everyone ? nullptr : allowed_;
    job.blank = a_.scoring.zeroes_masked ? everyone & ~sight.anywhere : 0;
    return sight.anywhere | job.blank;
  }

  // Attends without the masked keys where it can. Skipping masked keys must change nothing: not a
  // fully masked row, nor a NaN behind the mask, unless that is in a cache. Returns whether the
  // result stands.
  bool AttendSkipping(const Position& at, KeyRange in_use, AttentionJob job) {
    if (AddMask(at, in_use, job) != EveryQuery(job.query_count)) return false;
    const bool is_cut = in_use.size() < job.key_count;
    if (!is_cut && !job.allowed) return AttendLoaded(job), true;
    const float ceiling = is_cut || SkipsUnread(a_) ? UnreadCeiling(a_) : MaskedCeiling(job);
    if (!(ceiling < -kNegligible)) return AttendLoaded(job), true;
    job.skips = job.allowed != nullptr;
    const KeyRange seen = SeenKeys(allowed_, in_use.end);
    job.key_count = seen.end;
    return AttendLoaded(job, seen.begin) > ceiling + kNegligible;
  }

  // The highest score that a masked key can have, or zero if it must be read anyway.
  float MaskedCeiling(const AttentionJob& job) {
    if (!biases_.empty() && MaskedScoresVary(a_)) return 0;
    float ceiling = a_.scoring.fill;
    if (a_.scoring.fill_adds) {
      if (job.queries.column_stride != 1) return 0;
      const float query = ThisMachine().kernels->magnitude(job.queries, job.query_count, job.depth);
      float scale = 0, cap = 0;
      for (const QueryNumbers* own = numbers_; own < numbers_ + job.query_count; ++own) {
        scale = std::max(scale, std::abs(own->scale)), cap = std::max(cap, std::abs(own->cap));
      }
      // With room for rounding to bfloat16.
      ceiling += 1.01f * scale * job.depth * query * keys_.Magnitude(job.keys) + cap;
    }
    return ceiling < -kNegligible && !std::isnan(values_.Magnitude(job.values)) ? ceiling : 0;
  }

  const Attention& a_;
  float* const scratch_;
  uint64_t* const allowed_;
  HeadRows keys_, values_;
  std::vector<ScoreBias> biases_;
  QueryNumbers numbers_[kQueryBlock];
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
  PreferHugePages(a.out.data, heads * queries * a.sizes[kValueAxis] * BytesOf(a.out.type));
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
