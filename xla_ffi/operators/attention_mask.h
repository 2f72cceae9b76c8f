// Turns the masks of a block of queries into one word for each key, with a bit for each query.
#pragma once

#include "operators/attention_head.h"

namespace jaxint8 {

// A score this far below the highest has a weight of exactly zero.
constexpr float kNegligible = 104;

struct KeyRange {
  int64_t begin, end;
};

inline uint64_t EveryQuery(int64_t queries) { return ~uint64_t{0} >> (64 - queries); }
inline bool IsMasked(const Attention& a) { return !a.masks.empty() || !a.comparisons.empty(); }

void FindAllowed(const Attention& attention, const Position& at, int64_t queries,
                 uint64_t* allowed);
bool HaveOneMask(const Attention& attention, const Position& one, const Position& other);

// From the first key that any query may see to the last.
KeyRange SeenKeys(const uint64_t* allowed, int64_t keys);

// Whether a bias or the key's own score changes a masked score.
bool MaskedScoresVary(const Attention& attention);
// Whether masked keys may be left out without a look at them, and what their scores then stay
// below.
bool SkipsUnread(const Attention& attention);
float MaskedCeiling(const Attention& attention);

}  // namespace jaxint8
