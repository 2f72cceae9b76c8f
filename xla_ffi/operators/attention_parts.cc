#include "operators/attention_parts.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "gemm/machine.h"
#include "gemm/select.h"
#include "operators/attention_bundles.h"

namespace jaxint8 {
namespace {

// Heads are taken so many at a time that their partial results have about this many floats.
constexpr int64_t kMostPartialFloats = 1 << 18;
// Smaller tasks balance better, but each begins by waiting for memory.
constexpr int64_t kMostTaskBytes = 2 << 20;

int64_t PartCount(KeyRange keys) {
  return keys.size() ? CeilDiv(keys.end, kPartKeys) - keys.begin / kPartKeys : 0;
}
int64_t PartFloats(const Attention& a) { return a.sizes[kQueryAxis] * RowFloats(a); }
int64_t QueryFloats(const Attention& a) {
  return RoundUp(a.sizes[kQueryAxis] * a.sizes[kDepthAxis], 16);
}

// The scratch floats of a head: its queries in float32, and its partial results. Even a head
// without keys has one of those.
int64_t HeadFloats(const Attention& a, const PartedHead& head) {
  return QueryFloats(a) + std::max<int64_t>(PartCount(head.keys), 1) * PartFloats(a);
}

template <typename Measure>
int64_t Total(const std::vector<PartedHead>& heads, const Measure& measure) {
  int64_t total = 0;
  for (const PartedHead& head : heads) total += measure(head);
  return total;
}

// The cost of a part, counted in keys. Setting a part up takes about as long as eight.
int64_t WorkOf(const Part& part) { return part.keys.size() + 8; }

// Computes the attention of some heads, from their masks to their results.
class Group {
 public:
  Group(const Attention& a, std::vector<PartedHead> heads, bool skips)
      : a_(a),
        skips_(skips),
        heads_(std::move(heads)),
        words_(
            Total(heads_, [&](const PartedHead& head) { return IsMasked(a) * head.keys.size(); })),
        floats_(Total(heads_, [&](const PartedHead& head) { return HeadFloats(a, head); })) {
    uint64_t* words = words_.data();
    float* floats = floats_.data();
    for (PartedHead& head : heads_) {
      head.queries = InRows(MatrixAt(a.queries, head.at, kQueryAxis, kDepthAxis), floats);
      head.key_rows = MatrixAt(a.keys, head.at, kKeyAxis, kDepthAxis);
      head.value_rows = MatrixAt(a.values, head.at, kKeyAxis, kValueAxis);
      head.partials = floats + QueryFloats(a);
      floats += HeadFloats(a, head);
      FindNumbers(a, head.at, a.sizes[kQueryAxis], head.numbers);
      if (IsMasked(a)) AddMask(head, words);
    }
    // Heads whose rows alternate in memory are read together.
    parts_.reserve(Total(heads_, [](const PartedHead& head) { return PartCount(head.keys); }));
    const auto row = [&](size_t head) { return Offset(a.keys.strides, heads_[head].at); };
    for (size_t head = 0, end = 1; head < heads_.size(); head = end++) {
      while (end < heads_.size() && row(end) < row(head) + a.keys.strides[kKeyAxis]) ++end;
      AddParts(head, end);
    }
  }

  // Counts four bytes an element, since 16-bit floats are read faster but take as much arithmetic.
  int64_t BytesRead() const { return work_ * (a_.sizes[kDepthAxis] + a_.sizes[kValueAxis]) * 4; }

  void Run(Team& team) {
    // A task fetches ahead only within itself, so there are few, and of equal work.
    const int64_t tasks = team.size() * CeilDiv(BytesRead(), team.size() * kMostTaskBytes);
    const auto first = [&](int64_t task) {
      const auto is_earlier = [&](const Part& part) {
        return (2 * part.work_before + WorkOf(part)) * tasks < 2 * task * work_;
      };
      return std::partition_point(parts_.data(), parts_.data() + parts_.size(), is_earlier);
    };
    team.Run(tasks, [&](int64_t task, int) { AttendToParts(a_, first(task), first(task + 1)); });
    Team alone;
    (BytesRead() > kMostTaskBytes ? team : alone).Run(heads_.size(), [&](int64_t head, int) {
      if (Combine(heads_[head]) > UnreadCeiling(a_) + kNegligible || !skips_) return;
      // The masked keys have weight after all.
      Group(a_, {{heads_[head].at, {0, a_.sizes[kKeyAxis]}}}, false).Run(alone);
    });
  }

 private:
  Strided<const float> InRows(FloatMatrix queries, float* room) const {
    const int64_t count = a_.sizes[kQueryAxis], depth = a_.sizes[kDepthAxis];
    if (queries.column_stride == 1) return Widened(queries, count, depth, room);
    Convert(queries, RowsOf(room, depth), count, depth);
    return {room, depth, 1};
  }

  void AddMask(PartedHead& head, uint64_t*& words) {
    if (const PartedHead* const last = &head == heads_.data() ? nullptr : &head - 1;
        last && HaveOneMask(a_, head.at, last->at)) {
      head.keys = last->keys, head.allowed = last->allowed, head.blank = last->blank;
      return;
    }
    const int64_t count = head.keys.size();
    FindAllowed(a_, head.at, a_.sizes[kQueryAxis], head.keys, words);
    if (a_.scoring.zeroes_masked) head.blank = ~SightOf(words, count).anywhere;
    const KeyRange seen = skips_ ? SeenKeys(words, count) : KeyRange{0, count};
    head.keys = {head.keys.begin + seen.begin, head.keys.begin + seen.end};
    head.allowed = words + seen.begin;
    words += count;
  }

  void AddParts(size_t first_head, size_t end_head) {
    for (int64_t index = 0, more = 1; more; ++index) {
      more = 0;
      for (size_t head = first_head; head < end_head; ++head) {
        if (index < PartCount(heads_[head].keys)) AddPart(heads_[head], index), more = 1;
      }
    }
  }

  void AddPart(const PartedHead& head, int64_t index) {
    const int64_t first = (head.keys.begin / kPartKeys + index) * kPartKeys;
    const KeyRange keys{std::max(head.keys.begin, first),
                        std::min(head.keys.end, first + kPartKeys)};
    Part part{&head,
              keys,
              nullptr,
              head.partials + index * PartFloats(a_),
              Moved(head.key_rows, keys.begin, 0),
              Moved(head.value_rows, keys.begin, 0)};
    if (!head.allowed) return Add(part);
    const uint64_t* const allowed = head.allowed + (keys.begin - head.keys.begin);
    const Sight sight = SightOf(allowed, keys.size());
    if (sight.everywhere != EveryQuery(a_.sizes[kQueryAxis])) part.allowed = allowed;
    if (sight.anywhere || !skips_) return Add(part);
    // A ring's slots in use may lie at both of its ends.
    std::fill_n(part.out, PartFloats(a_), 0);
    for (int64_t query = 0; query < a_.sizes[kQueryAxis]; ++query) {
      part.out[(query + 1) * RowFloats(a_) - 2] = -INFINITY;
    }
  }

  void Add(Part part) {
    part.work_before = work_;
    work_ += WorkOf(part);
    parts_.push_back(part);
  }

  // Combines a head's parts into its result. Returns the lowest of the highest scores of the
  // queries that are not blank.
  float Combine(const PartedHead& head) const {
    const int64_t depth = a_.sizes[kValueAxis];
    float lowest = INFINITY;
    for (int64_t query = 0; query < a_.sizes[kQueryAxis]; ++query) {
      const bool is_blank = head.blank >> query & 1;
      const float most = kernels_.combine_parts(
          {head.partials + query * RowFloats(a_), depth, RowFloats(a_), PartCount(head.keys),
           PartFloats(a_), head.numbers[query].sink, head.numbers[query].gain, is_blank});
      if (!is_blank) lowest = std::min(lowest, most);
    }
    Convert(RowsOf(head.partials, RowFloats(a_)), MatrixAt(a_.out, head.at, kQueryAxis, kValueAxis),
            a_.sizes[kQueryAxis], depth);
    return lowest;
  }

  const Kernels& kernels_ = *ThisMachine().kernels;
  const Attention& a_;
  const bool skips_;
  std::vector<PartedHead> heads_;
  const Scratch<uint64_t> words_;
  const Scratch<float> floats_;
  std::vector<Part> parts_;
  int64_t work_ = 0;
};

}  // namespace

bool SuitsParts(const Attention& a) {
  return a.sizes[kQueryAxis] <= kMostPartQueries && a.rounded_from != 0 &&
         !IsScattered(a, a.keys, kDepthAxis) && !IsScattered(a, a.values, kValueAxis);
}

void AttendInParts(const Attention& a, Pool& pool) {
  const int64_t count = HeadCount(a);
  const bool skips = SkipsUnread(a) || (a.reads_a_cache && !IsMasked(a) && !a.biases.empty());
  for (int64_t next = 0; next < count;) {
    std::vector<PartedHead> heads;
    heads.reserve(std::min<int64_t>(count - next, 64));
    for (int64_t floats = 0; next < count && floats < kMostPartialFloats; ++next) {
      const Position at = HeadPosition(a, next);
      const bool is_known = !heads.empty() && HaveOneMask(a, at, heads.back().at);
      heads.push_back({at, is_known ? heads.back().keys : KeysInUse(a, at, a.sizes[kQueryAxis])});
      floats += HeadFloats(a, heads.back());
    }
    Group group(a, std::move(heads), skips);
    Team team(pool, ChooseReadingThreads(group.BytesRead(), pool.Threads()));
    group.Run(team);
  }
}

}  // namespace jaxint8
