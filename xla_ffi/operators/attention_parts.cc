#include "operators/attention_parts.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "gemm/machine.h"
#include "gemm/select.h"
#include "operators/attention_mask.h"

namespace jaxint8 {
namespace {

// Heads are taken so many at a time that their partial results have about this many floats.
constexpr int64_t kMostPartialFloats = 1 << 18;

struct Head {
  Position at;
  KeyRange keys;                      // Those that are read.
  const uint64_t* allowed = nullptr;  // From `keys.begin` on. Null without masks.
  uint64_t blank = 0;
  float* partials = nullptr;  // Of the part that holds `keys.begin`, and those after it.
  Strided<const float> queries{};
  QueryNumbers numbers[kMostPartQueries] = {};
};

struct Part {
  const Head* head;
  KeyRange keys;
  const uint64_t* allowed;  // Null if every query sees every key.
  float* out;
};

int64_t PartCount(KeyRange keys) {
  return keys.size() ? CeilDiv(keys.end, kPartKeys) - keys.begin / kPartKeys : 0;
}
int64_t RowFloats(const Attention& a) { return a.sizes[kValueAxis] + 2; }
int64_t PartFloats(const Attention& a) { return RoundUp(a.sizes[kQueryAxis] * RowFloats(a), 16); }
int64_t QueryFloats(const Attention& a) {
  return RoundUp(a.sizes[kQueryAxis] * a.sizes[kDepthAxis], 16);
}

// Its queries in float32, and its partial results. Even a head without keys has one of those.
int64_t HeadFloats(const Attention& a, const Head& head) {
  return QueryFloats(a) + std::max<int64_t>(PartCount(head.keys), 1) * PartFloats(a);
}

template <typename Measure>
int64_t Total(const std::vector<Head>& heads, const Measure& measure) {
  int64_t total = 0;
  for (const Head& head : heads) total += measure(head);
  return total;
}

// Some heads, from their masks to their results.
class Group {
 public:
  Group(const Attention& a, std::vector<Head> heads, bool skips)
      : a_(a),
        skips_(skips),
        heads_(std::move(heads)),
        words_(Total(heads_, [&](const Head& head) { return IsMasked(a) * head.keys.size(); })),
        floats_(Total(heads_, [&](const Head& head) { return HeadFloats(a, head); })) {
    uint64_t* words = words_.data();
    float* floats = floats_.data();
    for (Head& head : heads_) {
      head.queries = InRows(MatrixAt(a.queries, head.at, kQueryAxis, kDepthAxis), floats);
      head.partials = floats + QueryFloats(a);
      floats += HeadFloats(a, head);
      FindNumbers(a, head.at, a.sizes[kQueryAxis], head.numbers);
      if (IsMasked(a)) AddMask(head, words);
    }
    // Heads whose rows alternate in memory are read together.
    parts_.reserve(Total(heads_, [](const Head& head) { return PartCount(head.keys); }));
    const auto row = [&](size_t head) { return Offset(a.keys.strides, heads_[head].at); };
    for (size_t head = 0, end = 1; head < heads_.size(); head = end++) {
      while (end < heads_.size() && row(end) < row(head) + a.keys.strides[kKeyAxis]) ++end;
      AddParts(head, end);
    }
  }

  int64_t KeysRead() const { return parts_.size() * kPartKeys; }

  void Run(Team& team) {
    team.Run(parts_.size(), [&](size_t part, int) {
      Attend(parts_[part], parts_[std::min(part + 1, parts_.size() - 1)]);
    });
    team.Run(heads_.size(), [&](int64_t head, int) {
      if (Combine(heads_[head]) > UnreadCeiling(a_) + kNegligible || !skips_) return;
      Team alone;  // The masked keys have weight after all.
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

  void AddMask(Head& head, uint64_t*& words) {
    if (const Head* const last = &head == heads_.data() ? nullptr : &head - 1;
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

  void AddPart(const Head& head, int64_t index) {
    const int64_t first = (head.keys.begin / kPartKeys + index) * kPartKeys;
    const KeyRange keys{std::max(head.keys.begin, first),
                        std::min(head.keys.end, first + kPartKeys)};
    Part part{&head, keys, nullptr, head.partials + index * PartFloats(a_)};
    if (!head.allowed) return parts_.push_back(part);
    const uint64_t* const allowed = head.allowed + (keys.begin - head.keys.begin);
    const Sight sight = SightOf(allowed, keys.size());
    if (sight.everywhere != EveryQuery(a_.sizes[kQueryAxis])) part.allowed = allowed;
    if (sight.anywhere || !skips_) return parts_.push_back(part);
    // A ring's slots in use may lie at both of its ends.
    std::fill_n(part.out, PartFloats(a_), 0);
    for (int64_t query = 0; query < a_.sizes[kQueryAxis]; ++query) {
      part.out[query * RowFloats(a_) + a_.sizes[kValueAxis]] = -INFINITY;
    }
  }

  void Attend(const Part& part, const Part& next) const {
    Position at = part.head->at;
    at[kKeyAxis] = part.keys.begin;
    std::vector<ScoreBias> biases;
    AttentionJob job = JobAt(a_, at, biases);
    job.queries = part.head->queries;
    job.numbers = part.head->numbers;
    job.key_count = part.keys.size();
    job.out = {part.out, RowFloats(a_), 1};
    job.allowed = part.allowed;
    at = next.head->at;
    at[kKeyAxis] = next.keys.begin;
    const auto rows = [&](const FloatTensor& tensor, Axis columns) {
      return UpcomingRows(MatrixAt(tensor, at, kKeyAxis, columns), next.keys.size(),
                          a_.sizes[columns]);
    };
    Upcoming upcoming[] = {rows(a_.keys, kDepthAxis), rows(a_.values, kValueAxis)};
    job.upcoming = upcoming;
    ThisMachine().kernels->attend_part(job);
  }

  // Returns the lowest of the highest scores of the queries that are not blank.
  float Combine(const Head& head) const {
    const int64_t parts = PartCount(head.keys), depth = a_.sizes[kValueAxis],
                  apart = PartFloats(a_);
    float lowest = INFINITY;
    for (int64_t query = 0; query < a_.sizes[kQueryAxis]; ++query) {
      float* const sums = head.partials + query * RowFloats(a_);
      if (!parts) std::fill_n(sums, depth, 0);
      const float sink = head.numbers[query].sink;
      float most = sink;
      for (int64_t i = 0; i < parts; ++i) most = std::max(most, sums[i * apart + depth]);
      const float shift = most == -INFINITY ? 0 : most;
      float total = std::exp(sink - shift);
      for (int64_t i = 0; i < parts; ++i) {
        const float* const own = sums + i * apart;
        const float factor = std::exp(own[depth] - shift);
        total += factor * own[depth + 1];
        for (int64_t n = 0; n < depth; ++n) sums[n] = (i ? sums[n] : 0) + factor * own[n];
      }
      const bool is_blank = head.blank >> query & 1;
      const float factor = is_blank ? 0 : head.numbers[query].gain / total;
      for (int64_t n = 0; n < depth; ++n) sums[n] *= factor;
      if (!is_blank) lowest = std::min(lowest, most);
    }
    Convert(RowsOf(head.partials, RowFloats(a_)), MatrixAt(a_.out, head.at, kQueryAxis, kValueAxis),
            a_.sizes[kQueryAxis], depth);
    return lowest;
  }

  const Attention& a_;
  const bool skips_;
  std::vector<Head> heads_;
  const Scratch<uint64_t> words_;
  const Scratch<float> floats_;
  std::vector<Part> parts_;
};

}  // namespace

bool SuitsParts(const Attention& a) {
  return a.sizes[kQueryAxis] <= kMostPartQueries && a.rounded_from != 0 &&
         !IsScattered(a, a.keys, kDepthAxis) && !IsScattered(a, a.values, kValueAxis);
}

void AttendInParts(const Attention& a, Pool& pool) {
  const int64_t count = HeadCount(a), depths = a.sizes[kDepthAxis] + a.sizes[kValueAxis];
  const bool skips = SkipsUnread(a) || (a.reads_a_cache && !IsMasked(a) && !a.biases.empty());
  for (int64_t next = 0; next < count;) {
    std::vector<Head> heads;
    heads.reserve(std::min<int64_t>(count - next, 64));
    for (int64_t floats = 0; next < count && floats < kMostPartialFloats; ++next) {
      const Position at = HeadPosition(a, next);
      const bool is_known = !heads.empty() && HaveOneMask(a, at, heads.back().at);
      heads.push_back({at, is_known ? heads.back().keys : KeysInUse(a, at, a.sizes[kQueryAxis])});
      floats += HeadFloats(a, heads.back());
    }
    Group group(a, std::move(heads), skips);
    // Halves are read faster, but take as much arithmetic.
    Team team(pool, ChooseReadingThreads(group.KeysRead() * depths * 4, pool.Threads()));
    group.Run(team);
  }
}

}  // namespace jaxint8
