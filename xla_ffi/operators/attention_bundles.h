// Runs one thread's parts of the keys (see attention_parts.h), reading them in memory order.
//
// A KV cache usually has all the heads of a slot side by side. Reading it head by head is half as
// fast.
#pragma once

#include "base/arithmetic.h"
#include "operators/attention_mask.h"

namespace jaxint8 {

struct PartedHead {
  Position at;
  KeyRange keys;                      // The keys that are read.
  const uint64_t* allowed = nullptr;  // The mask's words from `keys.begin` on, or null.
  uint64_t blank = 0;
  float* partials = nullptr;  // The partial results, from the part that holds `keys.begin` on.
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

// The number of floats in one query's partial result.
inline int64_t RowFloats(const Attention& a) {
  return RoundUp(a.sizes[kValueAxis], kPartTail) + kPartTail;
}

void AttendToParts(const Attention& attention, const Part* begin, const Part* end);

}  // namespace jaxint8
