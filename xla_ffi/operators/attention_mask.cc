#include "operators/attention_mask.h"

#include <algorithm>

namespace jaxint8 {
namespace {

void ApplyMask(Strided<const uint8_t> mask, int64_t queries, int64_t keys, uint64_t* allowed) {
  if (!mask.row_stride) {
    for (int64_t key = 0; key < keys; ++key) {
      if (!mask.data[key * mask.column_stride]) allowed[key] = 0;
    }
    return;
  }
  if (!mask.column_stride) {
    uint64_t word = 0;
    for (int64_t i = 0; i < queries; ++i)
      word |= uint64_t{mask.data[i * mask.row_stride] != 0} << i;
    for (int64_t key = 0; key < keys; ++key) allowed[key] &= word;
    return;
  }
  // Eight queries at a time are gathered into bytes, in a loop that the compiler vectorizes.
  constexpr int64_t kRun = 256;
  for (int64_t first = 0; first < keys; first += kRun) {
    const int64_t count = std::min(kRun, keys - first), step = mask.column_stride;
    for (int64_t group = 0; group < queries; group += 8) {
      uint8_t hidden[kRun] = {};
      for (int64_t i = group; i < std::min(group + 8, queries); ++i) {
        const uint8_t* const row = mask.data + i * mask.row_stride + first * step;
        const uint8_t bit = 1 << (i - group);
        if (step == 1) {
          for (int64_t key = 0; key < count; ++key) hidden[key] |= row[key] ? 0 : bit;
        } else {
          for (int64_t key = 0; key < count; ++key) hidden[key] |= row[key * step] ? 0 : bit;
        }
      }
      for (int64_t key = 0; key < count; ++key) {
        allowed[first + key] &= ~(uint64_t{hidden[key]} << group);
      }
    }
  }
}

void ApplyComparison(const Comparison& comparison, const Position& at, int64_t queries,
                     int64_t keys, uint64_t* allowed) {
  const auto of_query = MatrixAt(comparison.of_query, at, kQueryAxis, kKeyAxis);
  const auto of_key = MatrixAt(comparison.of_key, at, kQueryAxis, kKeyAxis);
  int32_t numbers[kQueryBlock];
  for (int64_t i = 0; i < queries; ++i) numbers[i] = of_query.data[i * of_query.row_stride];
  const auto [least, most] = std::minmax_element(numbers, numbers + queries);
  const auto relation = [](int32_t a, int32_t b) {
    return a < b ? kLess : a > b ? kGreater : kEqual;
  };
  if (*least == *most && of_key.column_stride == 1) {  // As in decoding. This loop is vectorized.
    const int32_t own = *least, relations = comparison.relations;
    const int32_t less = -!!(relations & kLess), greater = -!!(relations & kGreater);
    const int32_t equal = -!!(relations & kEqual);
    for (int64_t key = 0; key < keys; ++key) {
      const int32_t number = of_key.data[key];
      allowed[key] &= int64_t{own < number ? less : own > number ? greater : equal};
    }
    return;
  }
  const bool ascending = std::is_sorted(numbers, numbers + queries);
  for (int64_t key = 0; key < keys; ++key) {
    const int32_t number = of_key.data[key * of_key.column_stride];
    // Away from a causal mask's diagonal, all the queries are on one side.
    if (relation(*least, number) == relation(*most, number)) {
      if (!(relation(*least, number) & comparison.relations)) allowed[key] = 0;
      continue;
    }
    uint64_t word = 0;
    if (ascending) {
      const auto [first, last] = std::equal_range(numbers, numbers + queries, number);
      const uint64_t less = first == numbers ? 0 : EveryQuery(first - numbers);
      const uint64_t no_greater = last == numbers ? 0 : EveryQuery(last - numbers);
      word = (comparison.relations & kLess ? less : 0) |
             (comparison.relations & kEqual ? no_greater & ~less : 0) |
             (comparison.relations & kGreater ? ~no_greater : 0);
    }
    for (int64_t i = 0; !ascending && i < queries; ++i) {
      word |= uint64_t{(relation(numbers[i], number) & comparison.relations) != 0} << i;
    }
    allowed[key] &= word;
  }
}

}  // namespace

void FindAllowed(const Attention& attention, const Position& at, int64_t queries,
                 uint64_t* allowed) {
  const int64_t keys = attention.sizes[kKeyAxis];
  std::fill_n(allowed, keys, EveryQuery(queries));
  for (const auto& mask : attention.masks) {
    ApplyMask(MatrixAt(mask, at, kQueryAxis, kKeyAxis), queries, keys, allowed);
  }
  for (const Comparison& comparison : attention.comparisons) {
    ApplyComparison(comparison, at, queries, keys, allowed);
  }
}

bool HaveOneMask(const Attention& a, const Position& one, const Position& other) {
  const auto same = [&](const auto& tensor) {
    return MatrixAt(tensor, one, kQueryAxis, kKeyAxis).data ==
           MatrixAt(tensor, other, kQueryAxis, kKeyAxis).data;
  };
  return std::all_of(a.masks.begin(), a.masks.end(), same) &&
         std::all_of(a.comparisons.begin(), a.comparisons.end(),
                     [&](const Comparison& c) { return same(c.of_query) && same(c.of_key); });
}

KeyRange SeenKeys(const uint64_t* allowed, int64_t keys) {
  KeyRange seen{0, keys};
  while (seen.begin < seen.end && !allowed[seen.end - 1]) --seen.end;
  while (seen.begin < seen.end && !allowed[seen.begin]) ++seen.begin;
  return seen;
}

bool MaskedScoresVary(const Attention& a) {
  const auto after_mask = [](const BiasTerm& bias) { return bias.after_mask; };
  return a.scoring.fill_adds || std::any_of(a.biases.begin(), a.biases.end(), after_mask);
}

bool SkipsUnread(const Attention& a) {
  constexpr float kBeyondAnyScore = 1e8;
  return a.reads_a_cache && a.scoring.fill < -(MaskedScoresVary(a) ? kBeyondAnyScore : kNegligible);
}

float MaskedCeiling(const Attention& a) { return a.scoring.fill / (MaskedScoresVary(a) ? 2 : 1); }

}  // namespace jaxint8
