// Takes one thread through its parts of the keys, so that memory is read in its own order.
//
// A cache usually has all the heads of a slot side by side. Read head by head, it comes half as
// fast.
#pragma once

#include "base/arithmetic.h"
#include "operators/attention_mask.h"

namespace jaxint8 {

struct PartedHead {
  Position at;
  KeyRange keys;                      // Those that are read.
  const uint64_t* allowed = nullptr;  // From `keys.begin` on. Null without masks.
  uint64_t blank = 0;
  float* partials = nullptr;  // Of the part that holds `keys.begin`, and those after it.
  Strided<const float> queries{};
  FloatMatrix key_rows{}, value_rows{};
  QueryNumbers numbers[kMostPartQueries] = {};
};

struct Part {
  const PartedHead* head;
  KeyRange keys;
  const uint64_t* allowed;  // Null if every query sees every key.
  float* out;
  FloatMatrix key_rows, value_rows;
  int64_t work_before = 0;
};

// Of one query's partial result.
inline int64_t RowFloats(const Attention& a) {
  return RoundUp(a.sizes[kValueAxis], kPartTail) + kPartTail;
}

void AttendToParts(const Attention& attention, const Part* begin, const Part* end);

}  // namespace jaxint8
