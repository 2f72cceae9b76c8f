// Turns the masks of a block of queries into one word for each key, with a bit for each query.
#pragma once

#include "operators/attention_head.h"

namespace jaxint8 {

// A score this far below the highest has a weight of exactly zero.
constexpr float kNegligible = 104;

struct KeyRange {
  int64_t size() const { return end - begin; }

  int64_t begin, end;
};

inline uint64_t EveryQuery(int64_t queries) { return ~uint64_t{0} >> (64 - queries); }
inline bool IsMasked(const Attention& a) { return !a.masks.empty() || !a.comparisons.empty(); }

// Whether a bias or the key's own score changes a masked score.
bool MaskedScoresVary(const Attention& attention);
// Whether masked keys may be skipped without reading them.
bool SkipsUnread(const Attention& attention);
// The scores of the keys that were left unread are taken to stay below this.
float UnreadCeiling(const Attention& attention);

// Returns the range of keys to read. Outside it, a mask or a bias hides a cache's slots from all
// the queries. Where positions are computed rather than stored, this takes the same time at any
// cache size.
KeyRange KeysInUse(const Attention& attention, const Position& at, int64_t queries);

// Writes a word for each key from `keys.begin` on, with a bit for each query that may see it.
void FindAllowed(const Attention& attention, Position at, int64_t queries, KeyRange keys,
                 uint64_t* allowed);
bool HaveOneMask(const Attention& attention, const Position& one, const Position& other);

// The queries that see any of some keys, and those that see all.
struct Sight {
  uint64_t anywhere, everywhere;
};
Sight SightOf(const uint64_t* allowed, int64_t keys);

// Returns the range from the first key that any query may see to the last.
KeyRange SeenKeys(const uint64_t* allowed, int64_t keys);

}  // namespace jaxint8
