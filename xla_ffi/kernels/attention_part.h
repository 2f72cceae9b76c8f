// Attention of very few queries to one part of the keys, as in a step of decoding.
//
// There are too few queries to fill the lanes, so those hold features, and then keys. The time goes
// to reading the KV cache, so later keys and values are prefetched into L2 meanwhile.

// How many keys are scored together.
constexpr int kKeysAtOnce = 4;

// Spreads the prefetching of the upcoming keys and values evenly over both products, so that it
// overlaps the arithmetic. Two streams at once are faster than one after the other.
class Fetcher {
 public:
  Fetcher(const Upcoming* rows, int64_t steps)
      : keys_(rows[0]), values_(rows[1]), steps_(steps), due_(steps - 1) {}

  [[gnu::always_inline]] void Step() {
    for (due_ += keys_.rows; due_ >= steps_ && done_ < keys_.rows; due_ -= steps_, ++done_) {
      Fetch(keys_), Fetch(values_);
    }
  }

 private:
  [[gnu::always_inline]] void Fetch(const Upcoming& own) const {
    const char* line = own.data + done_ * own.stride;
    for (const char* const end = line + own.width; line < end; line += 64)
      __builtin_prefetch(line, 0, 2);
  }

  const Upcoming keys_, values_;
  const int64_t steps_;
  int64_t due_, done_ = 0;
};

// Keys or values as they are stored, which are widened in registers.
template <typename T, Floats (*kLoad)(const T*)>
struct Stored {
  explicit Stored(const FloatMatrix& own)
      : data(static_cast<const T*>(own.data)), stride(own.row_stride) {}

  static Floats Read(const T* from) { return kLoad(from); }

  static Floats Read(const T* from, int64_t count) {
    if constexpr (sizeof(T) == sizeof(float)) return LoadFirst(from, count);
    T own[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < count) own[lane] = from[lane];
    }
    return kLoad(own);
  }

  const T* const data;
  const int64_t stride;
};

template <typename Body>
inline void WithStored(const FloatMatrix& matrix, const Body& body) {
  switch (matrix.type) {
    case FloatType::kFloat32: return body(Stored<float, Load>(matrix));
    case FloatType::kBfloat16: return body(Stored<uint16_t, LoadBfloat16>(matrix));
    case FloatType::kFloat16: return body(Stored<uint16_t, LoadFloat16>(matrix));
  }
}

// Lane i gets the sum of vectors[i]. An ISA may have an overload of its own.
template <typename V>
[[gnu::always_inline]] inline V SumEach(V* vectors) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      const Ints a = (Ints)vectors[i], b = (Ints)vectors[i + half];
      vectors[i] = (Floats)Zip<0>(a, b) + (Floats)Zip<1>(a, b);
    }
  }
  return vectors[0];
}

using PartScores = float[kMostPartQueries][kPartKeys];

// spread[query][key] = the products of their features, still spread over the lanes.
template <int kQueries, typename Keys>
[[gnu::always_inline]] inline void MultiplyKeys(Strided<const float> queries, Keys keys,
                                                int64_t first, int64_t last, int64_t depth,
                                                Floats* spread) {
  decltype(&*keys.data) rows[kKeysAtOnce];
  for (int i = 0; i < kKeysAtOnce; ++i) rows[i] = keys.data + Least(first + i, last) * keys.stride;
  Floats sums[kQueries][kKeysAtOnce];
#pragma GCC unroll 12
  for (int i = 0; i < kQueries * kKeysAtOnce; ++i)
    sums[i / kKeysAtOnce][i % kKeysAtOnce] = Floats{};
  const auto add = [&](int64_t n, auto... count) {
    Floats x[kQueries];
#pragma GCC unroll 4
    for (int q = 0; q < kQueries; ++q)
      x[q] = Held(Stored<float, Load>::Read(queries.data + q * queries.row_stride + n, count...));
#pragma GCC unroll 4
    for (int i = 0; i < kKeysAtOnce; ++i) {
      const Floats key = Held(Keys::Read(rows[i] + n, count...));
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) sums[q][i] = MulAdd(x[q], key, sums[q][i]);
    }
  };
  const int64_t whole = depth / kLanes * kLanes;
  if (whole < depth) add(whole, depth - whole);
  for (int64_t n = 0; n < whole; n += kLanes) add(n);
#pragma GCC unroll 12
  for (int i = 0; i < kQueries * kKeysAtOnce; ++i)
    spread[i / kKeysAtOnce * kLanes + i % kKeysAtOnce] = sums[i / kKeysAtOnce][i % kKeysAtOnce];
}

template <int kQueries, typename Keys>
[[gnu::flatten, gnu::noinline]] void ScorePart(const AttentionJob& job, Keys keys, int64_t query,
                                               PartScores& scores, Fetcher& fetcher) {
  const Strided<const float> queries{job.queries.data + query * job.queries.row_stride,
                                     job.queries.row_stride, 1};
  const int64_t count = job.key_count, depth = job.depth;
  for (int64_t first = 0; first < count; first += kLanes) {
    Floats spread[kQueries * kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; i += kKeysAtOnce) {
      fetcher.Step();
      MultiplyKeys<kQueries>(queries, keys, first + i, count - 1, depth, spread + i);
    }
    for (int q = 0; q < kQueries; ++q) {
      Store(scores[query + q] + first, SumEach(spread + q * kLanes) * job.numbers[query + q].scale);
    }
  }
}

inline void CapPart(int64_t keys, float cap, float* scores) {
  for (float* at = scores; at < scores + keys; at += kLanes) Store(at, Tanh(Load(at)) * cap);
}

inline void BiasAndMaskPart(const AttentionJob& job, int64_t query, float* scores) {
  for (int after_mask = 0; after_mask < 2; ++after_mask) {
    for (int64_t key = 0; after_mask && job.allowed && key < job.key_count; ++key) {
      if (job.allowed[key] >> query & 1) continue;
      scores[key] = job.scoring.fill_adds ? scores[key] + job.scoring.fill : job.scoring.fill;
    }
    for (const ScoreBias* bias = job.biases; bias < job.biases + job.bias_count; ++bias) {
      const float* const row = bias->values.data + query * bias->values.row_stride;
      for (int64_t key = 0; bias->after_mask == after_mask && key < job.key_count; ++key) {
        scores[key] += row[key * bias->values.column_stride] * bias->factor;
      }
    }
  }
}

// Turns scores into weights, and writes the highest score and the total weight.
inline void WeighPart(int64_t keys, float* scores, float* out) {
  for (int64_t key = keys; key % kLanes; ++key) scores[key] = -kInfinity;
  Floats most = Splat(-kInfinity), total{};
  for (int64_t key = 0; key < keys; key += kLanes) most = Max(Load(scores + key), most);
  const float highest = Largest(most), shift = highest == -kInfinity ? 0 : highest;
  for (int64_t key = 0; key < keys; key += kLanes) {
    const Floats weights = Exp(Load(scores + key) - shift);
    Store(scores + key, weights);
    total += weights;
  }
  out[0] = highest, out[1] = Sum(total);
}

inline void ZeroMaskedPart(const AttentionJob& job, int64_t query, float* weights) {
  for (int64_t key = 0; key < job.key_count; ++key) {
    if (!(job.allowed[key] >> query & 1)) weights[key] = 0;
  }
}

template <int kQueries, int kVectors, typename Values, typename... Count>
inline void SumColumns(const AttentionJob& job, Values values, int64_t query,
                       const PartScores& weights, Fetcher& fetcher, int64_t column,
                       Count... count) {
  Floats sums[kQueries][kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kQueries * kVectors; ++i) sums[i / kVectors][i % kVectors] = Floats{};
  const auto* row = values.data + column;
  const int64_t apart = job.out.row_stride;
  float* const out = job.out.data + query * apart + column;
  for (int64_t key = 0, keys = job.key_count; key < keys;) {
    fetcher.Step();
#pragma GCC unroll 1
    for (const int64_t end = Least(key + 2 * kKeysAtOnce, keys); key < end;
         ++key, row += values.stride) {
      Floats weight[kQueries];
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) weight[q] = Splat(weights[query + q][key]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats x = Held(Values::Read(row + v * kLanes, count...));
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) sums[q][v] = MulAdd(weight[q], x, sums[q][v]);
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kQueries * kVectors; ++i) {
    Store(out + i / kVectors * apart + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
}

template <int kQueries, typename Values>
[[gnu::flatten, gnu::noinline]] void SumValues(const AttentionJob& job, Values values,
                                               int64_t query, const PartScores& weights,
                                               Fetcher& fetcher) {
  int64_t column = 0;
  for (; column + 4 * kLanes <= job.value_depth; column += 4 * kLanes) {
    SumColumns<kQueries, 4>(job, values, query, weights, fetcher, column);
  }
  for (; column + kLanes <= job.value_depth; column += kLanes) {
    SumColumns<kQueries, 1>(job, values, query, weights, fetcher, column);
  }
  if (column < job.value_depth) {
    SumColumns<kQueries, 1>(job, values, query, weights, fetcher, column, job.value_depth - column);
  }
}

void AttendPart(const AttentionJob& job) {
  alignas(64) PartScores scores;
  const int64_t passes = (job.query_count + 2) / 3 * (2 + Least(job.value_depth / (4 * kLanes), 8));
  Fetcher fetcher(job.upcoming, passes * ((job.key_count - 1) / (2 * kKeysAtOnce) + 1));
  ForEachRowGroup<3>(job.query_count, [&](auto count, int64_t first) {
    constexpr int kQueries = decltype(count)::value;
    WithStored(job.keys,
               [&](auto keys) { ScorePart<kQueries>(job, keys, first, scores, fetcher); });
    for (int64_t query = first; query < first + count.value; ++query) {
      if (job.scoring.cap != 0) CapPart(job.key_count, job.numbers[query].cap, scores[query]);
      BiasAndMaskPart(job, query, scores[query]);
      WeighPart(job.key_count, scores[query], job.out.data + (query + 1) * job.out.row_stride - 2);
      if (job.allowed && job.scoring.zeroes_masked) ZeroMaskedPart(job, query, scores[query]);
    }
    WithStored(job.values,
               [&](auto values) { SumValues<kQueries>(job, values, first, scores, fetcher); });
  });
}

float CombineParts(const CombineJob& job) {
  const float* const tails = job.first + job.row_floats - 2;
  float most = job.sink;
  for (int64_t i = 0; i < job.parts; ++i)
    most = most < tails[i * job.apart] ? tails[i * job.apart] : most;
  const float shift = most == -kInfinity ? 0 : most;
  float total = Exp(Splat(job.sink - shift))[0];
  const int64_t width = job.depth;
  for (int64_t n = 0; !job.parts && n < width; n += kLanes) Store(job.first + n, Floats{});
  for (int64_t i = 0; i < job.parts; ++i) {
    const Floats factor = Exp(Splat(tails[i * job.apart] - shift));
    total += factor[0] * tails[i * job.apart + 1];
    for (int64_t n = 0; n < width; n += kLanes) {
      const Floats earlier = i ? Load(job.first + n) : Floats{};
      Store(job.first + n, MulAdd(factor, Load(job.first + i * job.apart + n), earlier));
    }
  }
  const float factor = job.is_blank ? 0 : job.gain / total;
  for (int64_t n = 0; n < width; n += kLanes) Store(job.first + n, Load(job.first + n) * factor);
  return most;
}
