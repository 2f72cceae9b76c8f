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
  const uint64_t* allowed;  // Null without masks.
  KeyRange keys;            // Those that are read.
};

struct Part {
  int64_t head, index;
};

int64_t PartsOfAHead(const Attention& a) { return CeilDiv(a.sizes[kKeyAxis], kPartKeys); }
int64_t RowFloats(const Attention& a) { return a.sizes[kValueAxis] + 2; }
int64_t PartFloats(const Attention& a) { return RoundUp(a.sizes[kQueryAxis] * RowFloats(a), 16); }

KeyRange KeysOfPart(const Head& head, int64_t index) {
  return {std::max(head.keys.begin, index * kPartKeys),
          std::min(head.keys.end, (index + 1) * kPartKeys)};
}

// Some heads, from their masks to their results.
class Group {
 public:
  Group(const Attention& a, int64_t first, int64_t count)
      : a_(a),
        words_(IsMasked(a) * count * a.sizes[kKeyAxis]),
        partials_(count * PartsOfAHead(a) * PartFloats(a)) {
    heads_.reserve(count);
    for (int64_t head = first; head < first + count; ++head) AddHead(HeadPosition(a, head));
    // Heads whose rows alternate in memory are read together.
    for (int64_t head = 0, end = 1; head < count; head = end++) {
      const float* const row = Keys(heads_[head]).data;
      while (end < count && Keys(heads_[end]).data < row + a.keys.strides[kKeyAxis]) ++end;
      AddParts(head, end);
    }
  }

  int64_t KeysRead() const { return parts_.size() * kPartKeys; }

  void Run(Team& team) {
    team.Run(parts_.size(), [&](size_t part, int) {
      Attend(parts_[part], parts_[std::min(part + 1, parts_.size() - 1)]);
    });
    team.Run(heads_.size(), [&](int64_t head, int) {
      KeyRange& keys = heads_[head].keys;
      if (Combine(head) > MaskedCeiling(a_) + kNegligible) return;
      if (keys.end - keys.begin == a_.sizes[kKeyAxis]) return;
      keys = {0, a_.sizes[kKeyAxis]};  // The masked keys have weight after all.
      for (int64_t index = 0; index < PartsOfAHead(a_); ++index) {
        Attend({head, index}, {head, index});
      }
      Combine(head);
    });
  }

 private:
  Strided<const float> Keys(const Head& head) const {
    return MatrixAt(a_.keys, head.at, kKeyAxis, kDepthAxis);
  }

  float* Partial(Part part) const {
    return &partials_[(part.head * PartsOfAHead(a_) + part.index) * PartFloats(a_)];
  }

  void AddHead(const Position& at) {
    const int64_t keys = a_.sizes[kKeyAxis];
    if (!IsMasked(a_)) return heads_.push_back({at, nullptr, {0, keys}});
    if (!heads_.empty() && HaveOneMask(a_, at, heads_.back().at)) {
      return heads_.push_back({at, heads_.back().allowed, heads_.back().keys});
    }
    uint64_t* const allowed = &words_[heads_.size() * keys];
    FindAllowed(a_, at, a_.sizes[kQueryAxis], allowed);
    heads_.push_back({at, allowed, SkipsUnread(a_) ? SeenKeys(allowed, keys) : KeyRange{0, keys}});
  }

  void AddParts(int64_t first_head, int64_t end_head) {
    for (int64_t index = 0; index < PartsOfAHead(a_); ++index) {
      for (int64_t head = first_head; head < end_head; ++head) {
        const KeyRange keys = KeysOfPart(heads_[head], index);
        if (keys.begin < keys.end) parts_.push_back({head, index});
      }
    }
  }

  void Attend(Part part, Part next) const {
    const Head& head = heads_[part.head];
    const KeyRange keys = KeysOfPart(head, part.index);
    Position at = head.at;
    at[kKeyAxis] = keys.begin;
    std::vector<ScoreBias> biases;
    AttentionJob job = JobAt(a_, at, biases);
    job.key_count = keys.end - keys.begin;
    job.out = {Partial(part), RowFloats(a_), 1};
    job.allowed = head.allowed ? head.allowed + keys.begin : nullptr;
    const KeyRange later = KeysOfPart(heads_[next.head], next.index);
    at = heads_[next.head].at;
    at[kKeyAxis] = later.begin;
    const auto rows = [&](const Tensor<const float>& tensor, Axis columns) {
      return Upcoming{MatrixAt(tensor, at, kKeyAxis, columns).data, tensor.strides[kKeyAxis],
                      later.end - later.begin, a_.sizes[columns]};
    };
    Upcoming upcoming[] = {rows(a_.keys, kDepthAxis), rows(a_.values, kValueAxis)};
    job.upcoming = upcoming;
    ThisMachine().kernels->attend_part(job);
  }

  // Returns the lowest of the queries' highest scores.
  float Combine(int64_t head) const {
    const KeyRange keys = heads_[head].keys;
    if (keys.begin == keys.end) return -INFINITY;
    const int64_t first = keys.begin / kPartKeys, parts = CeilDiv(keys.end, kPartKeys) - first;
    const int64_t depth = a_.sizes[kValueAxis], apart = PartFloats(a_);
    const Strided<float> out = MatrixAt(a_.out, heads_[head].at, kQueryAxis, kValueAxis);
    float lowest = INFINITY;
    for (int64_t query = 0; query < a_.sizes[kQueryAxis]; ++query) {
      float* const sums = Partial({head, first}) + query * RowFloats(a_);
      float most = -INFINITY, total = 0;
      for (int64_t i = 0; i < parts; ++i) most = std::max(most, sums[i * apart + depth]);
      for (int64_t i = 0; i < parts; ++i) {
        const float* const own = sums + i * apart;
        const float factor = std::exp(own[depth] - most);
        total += factor * own[depth + 1];
        for (int64_t n = 0; n < depth; ++n) sums[n] = (i ? sums[n] : 0) + factor * own[n];
      }
      float* const row = out.data + query * out.row_stride;
      for (int64_t n = 0; n < depth; ++n) row[n * out.column_stride] = sums[n] * (1 / total);
      lowest = std::min(lowest, most);
    }
    return lowest;
  }

  const Attention& a_;
  const Scratch<uint64_t> words_;
  const Scratch<float> partials_;
  std::vector<Head> heads_;
  std::vector<Part> parts_;
};

}  // namespace

bool SuitsParts(const Attention& a) {
  return a.sizes[kQueryAxis] <= kMostPartQueries && a.rounded_from != 0 &&
         !IsScattered(a, a.queries, kDepthAxis) && !IsScattered(a, a.keys, kDepthAxis) &&
         !IsScattered(a, a.values, kValueAxis);
}

void AttendInParts(const Attention& a, Pool& pool) {
  const int64_t heads = HeadCount(a), depths = a.sizes[kDepthAxis] + a.sizes[kValueAxis];
  const int64_t most = CeilDiv(kMostPartialFloats, PartsOfAHead(a) * PartFloats(a));
  for (int64_t first = 0; first < heads; first += most) {
    Group group(a, first, std::min(most, heads - first));
    Team team(pool, ChooseReadingThreads(group.KeysRead() * depths * 4, pool.Threads()));
    group.Run(team);
  }
}

}  // namespace jaxint8
