#include "operators/attention_mask.h"

#include <algorithm>
#include <cmath>

namespace jaxint8 {
namespace {

// A fill or bias below minus this counts as masking. Models add -1e4 or less, which bfloat16 rounds
// to -9984. Float16 holds nothing below -65504.
constexpr float kBeyondAnyScore = 9e3;

// Drops keys from both ends, some at a time, while `any_in(begin, end)` says that none is seen.
template <typename AnyIn>
void Trim(KeyRange& keys, const AnyIn& any_in) {
  for (const int64_t step : {256, 16, 1}) {
    while (keys.size() >= step && !any_in(keys.end - step, keys.end)) keys.end -= step;
    while (keys.size() >= step && !any_in(keys.begin, keys.begin + step)) keys.begin += step;
  }
}

// Keeps the keys whose column has an element that passes the test.
template <typename T, typename Test>
void TrimColumns(KeyRange& keys, Strided<const T> matrix, int64_t rows, const Test& test) {
  if (!matrix.column_stride) return;
  Trim(keys, [&](int64_t begin, int64_t end) {
    std::conditional_t<sizeof(T) == 1, uint8_t, int32_t> any = 0;  // So that it is vectorized.
    for (int64_t i = 0; !any && i < (matrix.row_stride ? rows : 1); ++i) {
      const T* const row = matrix.data + i * matrix.row_stride;
      if (matrix.column_stride == 1) {
        for (int64_t key = begin; key < end; ++key) any |= test(row[key]);
      } else {
        for (int64_t key = begin; key < end; ++key) any |= test(row[key * matrix.column_stride]);
      }
    }
    return any != 0;
  });
}

void TrimByComparison(KeyRange& keys, const Comparison& comparison, const Position& at,
                      int64_t queries) {
  const Line of_query = LineAt(comparison.of_query, at, kQueryAxis);
  const Line of_key = LineAt(comparison.of_key, at, kKeyAxis);
  int64_t low = INT32_MAX, high = INT32_MIN;  // The numbers of the keys that some query may see.
  for (int64_t i = 0; i < queries; ++i) {
    low = std::min<int64_t>(low, of_query[i]), high = std::max<int64_t>(high, of_query[i]);
  }
  const int strict = !(comparison.relations & kEqual);
  low = comparison.relations & kGreater ? INT32_MIN : low + strict;
  high = comparison.relations & kLess ? INT32_MAX : high - strict;
  if (low > high) {
    keys.end = keys.begin;
  } else if (!of_key.stride && of_key.step == 1 && of_key[0] + keys.end <= INT32_MAX) {
    keys.begin = std::clamp(low - of_key[0], keys.begin, keys.end);
    keys.end = std::clamp(high + 1 - of_key[0], keys.begin, keys.end);
  } else if (!of_key.step && of_key.factor == 1) {
    const uint32_t shift = of_key.constant - low, span = high - low;
    TrimColumns<int32_t>(keys, {of_key.data, 0, of_key.stride}, 1,
                         [=](uint32_t stored) { return stored + shift <= span; });
  }
}

void ApplyMask(Strided<const uint8_t> mask, bool wanted, int64_t queries, int64_t keys,
               uint64_t* allowed) {
  if (!mask.row_stride) {
    for (int64_t key = 0; key < keys; ++key) {
      if (!mask.data[key * mask.column_stride] == wanted) allowed[key] = 0;
    }
    return;
  }
  if (!mask.column_stride) {
    uint64_t word = 0;
    for (int64_t i = 0; i < queries; ++i)
      word |= uint64_t{!mask.data[i * mask.row_stride] != wanted} << i;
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
        allowed[first + key] &= ~(uint64_t{wanted ? hidden[key] : uint8_t(~hidden[key])} << group);
      }
    }
  }
}

void ApplyComparison(const Comparison& comparison, const Position& at, int64_t queries,
                     int64_t keys, uint64_t* allowed) {
  const Line of_query = LineAt(comparison.of_query, at, kQueryAxis);
  const Line of_key = LineAt(comparison.of_key, at, kKeyAxis);
  int32_t numbers[kQueryBlock];
  for (int64_t i = 0; i < queries; ++i) numbers[i] = of_query[i];
  const auto [least, most] = std::minmax_element(numbers, numbers + queries);
  const auto relation = [](int32_t a, int32_t b) {
    return a < b ? kLess : a > b ? kGreater : kEqual;
  };
  if (*least == *most) {  // As in decoding.
    const int32_t own = *least, relations = comparison.relations;
    const int32_t less = -!!(relations & kLess), greater = -!!(relations & kGreater);
    const int32_t equal = -!!(relations & kEqual);
    for (int64_t key = 0; key < keys; ++key) {
      const int32_t number = of_key[key];
      allowed[key] &= int64_t{own < number ? less : own > number ? greater : equal};
    }
    return;
  }
  const bool ascending = std::is_sorted(numbers, numbers + queries);
  for (int64_t key = 0; key < keys; ++key) {
    const int32_t number = of_key[key];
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

bool MaskedScoresVary(const Attention& a) {
  const auto after_mask = [](const BiasTerm& bias) { return bias.after_mask; };
  return a.scoring.fill_adds || std::any_of(a.biases.begin(), a.biases.end(), after_mask);
}

bool SkipsUnread(const Attention& a) {
  return a.reads_a_cache && IsMasked(a) &&
         a.scoring.fill < -(MaskedScoresVary(a) ? kBeyondAnyScore : kNegligible);
}

float UnreadCeiling(const Attention& a) {
  const float masked = !SkipsUnread(a) ? -INFINITY : a.scoring.fill / (MaskedScoresVary(a) ? 2 : 1);
  return a.biases.empty() ? masked : std::max(masked, -kBeyondAnyScore / 2);
}

KeyRange KeysInUse(const Attention& a, const Position& at, int64_t queries) {
  KeyRange keys{0, a.sizes[kKeyAxis]};
  if (!a.reads_a_cache || (IsMasked(a) && !SkipsUnread(a))) return keys;
  for (const Comparison& comparison : a.comparisons)
    TrimByComparison(keys, comparison, at, queries);
  for (const Mask& mask : a.masks) {
    TrimColumns(keys, MatrixAt(mask.values, at, kQueryAxis, kKeyAxis), queries,
                [wanted = mask.wanted](uint8_t value) { return !value != wanted; });
  }
  // A query whose keys only a bias hides is not blank.
  if (a.scoring.zeroes_masked) return keys;
  for (const BiasTerm& bias : a.biases) {
    TrimColumns(
        keys, MatrixAt(bias.values, at, kQueryAxis, kKeyAxis), queries,
        [factor = bias.factor](float value) { return !(value * factor < -kBeyondAnyScore); });
  }
  return keys;
}

void FindAllowed(const Attention& a, Position at, int64_t queries, KeyRange keys,
                 uint64_t* allowed) {
  if (!keys.size()) return;
  at[kKeyAxis] = keys.begin;
  std::fill_n(allowed, keys.size(), EveryQuery(queries));
  for (const auto& [values, wanted] : a.masks) {
    ApplyMask(MatrixAt(values, at, kQueryAxis, kKeyAxis), wanted, queries, keys.size(), allowed);
  }
  for (const Comparison& comparison : a.comparisons) {
    ApplyComparison(comparison, at, queries, keys.size(), allowed);
  }
}

bool HaveOneMask(const Attention& a, const Position& one, const Position& other) {
  const auto same = [&](const PerAxis& strides) {
    return Offset(strides, one) == Offset(strides, other);
  };
  const auto same_values = [&](const auto& term) { return same(term.values.strides); };
  const auto same_numbers = [&](const Integers& own) {
    return same(own.stored.strides) && same(own.steps);
  };
  return std::all_of(a.masks.begin(), a.masks.end(), same_values) &&
         std::all_of(a.biases.begin(), a.biases.end(), same_values) &&
         std::all_of(a.comparisons.begin(), a.comparisons.end(), [&](const Comparison& c) {
           return same_numbers(c.of_query) && same_numbers(c.of_key);
         });
}

Sight SightOf(const uint64_t* allowed, int64_t keys) {
  Sight sight{0, ~uint64_t{0}};
  for (int64_t key = 0; key < keys; ++key)
    sight.anywhere |= allowed[key], sight.everywhere &= allowed[key];
  return sight;
}

KeyRange SeenKeys(const uint64_t* allowed, int64_t keys) {
  KeyRange seen{0, keys};
  while (seen.begin < seen.end && !allowed[seen.end - 1]) --seen.end;
  while (seen.begin < seen.end && !allowed[seen.begin]) ++seen.begin;
  return seen;
}

}  // namespace jaxint8
