// The arguments of the attention kernels.
#pragma once

#include <cstdint>

#include "kernels/jobs/products.h"

namespace jaxint8 {

// The most queries of a job, which each have a bit in a word, and how many keys are taken at once.
constexpr int64_t kQueryBlock = 64;
constexpr int64_t kKeyBlock = 96;
// The most queries and keys of `attend_part`.
constexpr int64_t kMostPartQueries = 8, kPartKeys = 64;

struct ScoreBias {
  Strided<const float> values;  // [query][key]
  float factor;
  bool after_mask;
};

// scores = scale * q . k, then cap * tanh(scores) if there is a cap, then the biases and the mask.
struct Scoring {
  float scale, cap, fill;
  bool fill_adds;      // Whether `fill` is added to a masked score, or takes its place.
  bool zeroes_masked;  // Whether a masked key gets no weight, though it counts towards the total.
};

// One query's own scale and cap, its attention sink (a score that has no value), and a factor of
// its result.
struct QueryNumbers {
  float scale, cap, sink, gain;
};

// Rows that will soon be needed, and are prefetched a few at a time. Sizes are in bytes.
struct Upcoming {
  const char* data;
  int64_t stride, rows, width;
};
constexpr int kUpcomingCount = 4;

// out = softmax(scores) x values, for at most kQueryBlock queries.
struct AttentionJob {
  Strided<const float> queries;
  FloatMatrix keys, values;  // Both have a column stride of 1. `attend` takes only float32.
  Strided<float> out;
  int64_t query_count, key_count, depth, value_depth;
  Scoring scoring;
  const QueryNumbers* numbers;
  const ScoreBias* biases;
  int64_t bias_count;
  const uint64_t* allowed;  // For each key, the queries that may see it. Null means all.
  uint64_t blank;           // A bit for each query whose result is zero.
  bool skips;               // Whether to skip keys that no query of a register tile may see.
  float* scratch;  // Aligned room for (depth + value_depth + kKeyBlock + 2) * kQueryBlock floats.
  // Whether keys and values are bfloat16 pairs. Keys then pair columns j and j + depth / 2, and
  // values pair neighbouring rows.
  bool in_pairs;
  Upcoming* upcoming;  // kUpcomingCount runs of rows to prefetch, which the kernel advances.
};

// A partial result has its weighted sums, padded to a multiple of this, and then as many floats
// more. The last two are the highest score and the total weight.
constexpr int64_t kPartTail = 16;

// Adds up one query's partial results, and leaves its result in the first.
struct CombineJob {
  float* first;
  int64_t depth, row_floats, parts, apart;
  float sink, gain;
  bool is_blank;
};

}  // namespace jaxint8
