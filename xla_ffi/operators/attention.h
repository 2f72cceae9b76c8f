// softmax(queries x keys) x values, over any batch axes, in memory linear in the length.
//
// Operands are read where they lie. Each axis of the problem has a stride in each operand, and a
// stride of 0 repeats it, which is all that grouped heads and broadcast masks need.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/team.h"
#include "kernels/kernels.h"

namespace jaxint8 {

enum Axis : int { kQueryAxis, kKeyAxis, kDepthAxis, kValueAxis, kFirstBatchAxis, kMostAxes = 12 };
using PerAxis = std::array<int64_t, kMostAxes>;

template <typename T>
struct Tensor {
  T* data;
  PerAxis strides;
};

struct FloatTensor {
  void* data;
  PerAxis strides;
  FloatType type = FloatType::kFloat32;
};

// An int32 tensor whose values are factor * stored + constant + the sum of each axis's position
// times its step. The arithmetic wraps around.
struct Integers {
  Tensor<const int32_t> stored{nullptr, {}};  // May be absent.
  int32_t factor = 1, constant = 0;
  PerAxis steps{};
};

struct BiasTerm {
  Tensor<const float> values;
  float factor;
  bool after_mask;
};

// A boolean mask, which allows a key where its value is `wanted`.
struct Mask {
  Tensor<const uint8_t> values;
  bool wanted = true;
};

// A number for each query. It multiplies that member of `QueryNumbers`, or is the sink.
struct QueryTerm {
  FloatTensor values;
  float QueryNumbers::* member;
};

// A query may see a key if the query's number stands in one of these relations to the key's.
enum Relations : int32_t { kLess = 1, kEqual = 2, kGreater = 4 };

struct Comparison {
  Integers of_query, of_key;
  int32_t relations;
};

// One attention problem. A key is masked unless every mask and every comparison allows it.
struct Attention {
  PerAxis sizes;
  FloatTensor queries, keys, values, out;
  Scoring scoring;
  // From this many keys on, the operands of both products may be rounded to bfloat16.
  int64_t rounded_from = INT64_MAX;
  // Whether the keys and values are a KV cache. Then the slots before and after those that a query
  // sees may hold anything, and are not read.
  bool reads_a_cache = false;
  std::vector<BiasTerm> biases;
  std::vector<QueryTerm> query_terms;
  std::vector<Mask> masks;
  std::vector<Comparison> comparisons;
};

void Attend(const Attention& attention, Pool& pool);

}  // namespace jaxint8
