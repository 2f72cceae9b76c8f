// Attention of very few queries to one part of the keys, as in a step of decoding.
//
// There are too few queries to fill the lanes, so those hold features, and then keys. The time goes
// to reading the cache, so the next part is fetched into L2 meanwhile, and the next rows into L1.

constexpr int64_t kRowsAhead = 6;

// Spreads the fetching of some rows evenly over a loop, so that it overlaps the arithmetic.
class Fetcher {
 public:
  Fetcher(Upcoming rows, int64_t steps) : rows_(rows), each_((rows.rows + steps - 1) / steps) {}

  [[gnu::always_inline]] void Step() {
    for (int64_t i = 0; i < each_ && rows_.rows > 0;
         ++i, --rows_.rows, rows_.data += rows_.stride) {
      for (int64_t n = 0; n < rows_.width; n += 64) __builtin_prefetch(rows_.data + n, 0, 2);
    }
  }

 private:
  Upcoming rows_;
  const int64_t each_;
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

// Lane i gets the sum of vectors[i].
[[gnu::always_inline]] inline Floats SumEach(Floats (&vectors)[kLanes]) {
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

template <int kQueries, typename Keys>
[[gnu::flatten, gnu::noinline]] void ScorePart(const AttentionJob& job, Keys keys, int64_t query,
                                               PartScores& scores) {
  const float* const queries = job.queries.data + query * job.queries.row_stride;
  const int64_t apart = job.queries.row_stride, stride = keys.stride, depth = job.depth;
  Fetcher fetcher(job.upcoming[0], (job.key_count + 1) / 2);
  for (int64_t first = 0; first < job.key_count; first += kLanes) {
    Floats spread[kQueries][kLanes];
    for (int i = 0; i < kLanes; i += 2) {
      if (query == 0) fetcher.Step();
      const auto* const one = keys.data + Least(first + i, job.key_count - 1) * stride;
      const auto* const other = keys.data + Least(first + i + 1, job.key_count - 1) * stride;
      Floats sums[kQueries][2] = {};
      const auto add = [&](int64_t n, auto... count) {
        const Floats a = Held(Keys::Read(one + n, count...)),
                     b = Held(Keys::Read(other + n, count...));
        __builtin_prefetch(one + n + kRowsAhead * stride);
        __builtin_prefetch(other + n + kRowsAhead * stride);
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) {
          const Floats x = Stored<float, Load>::Read(queries + q * apart + n, count...);
          sums[q][0] = MulAdd(x, a, sums[q][0]);
          sums[q][1] = MulAdd(x, b, sums[q][1]);
        }
      };
      int64_t n = 0;
      for (; n + kLanes <= depth; n += kLanes) add(n);
      if (n < depth) add(n, depth - n);
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) spread[q][i] = sums[q][0], spread[q][i + 1] = sums[q][1];
    }
    for (int q = 0; q < kQueries; ++q) {
      const QueryNumbers& own = job.numbers[query + q];
      const Floats x = SumEach(spread[q]) * own.scale;
      Store(scores[query + q] + first, job.scoring.cap != 0 ? Tanh(x) * own.cap : x);
    }
  }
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
  for (int64_t key = 0; key < job.key_count; ++key, row += values.stride) {
    fetcher.Step();
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Floats x = Held(Values::Read(row + v * kLanes, count...));
      __builtin_prefetch(row + v * kLanes + kRowsAhead * values.stride);
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) {
        sums[q][v] = MulAdd(Splat(weights[query + q][key]), x, sums[q][v]);
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kQueries * kVectors; ++i) {
    const int64_t n = column + i % kVectors * kLanes;
    StoreFirst(job.out.data + (query + i / kVectors) * job.out.row_stride + n,
               sums[i / kVectors][i % kVectors], Least(job.value_depth - n, kLanes));
  }
}

template <int kQueries, typename Values>
[[gnu::flatten, gnu::noinline]] void SumValues(const AttentionJob& job, Values values,
                                               int64_t query, const PartScores& weights) {
  Fetcher fetcher(query == 0 ? job.upcoming[1] : Upcoming{}, job.key_count);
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
  ForEachRowGroup<3>(job.query_count, [&](auto count, int64_t first) {
    constexpr int kQueries = decltype(count)::value;
    WithStored(job.keys, [&](auto keys) { ScorePart<kQueries>(job, keys, first, scores); });
    for (int64_t query = first; query < first + count.value; ++query) {
      BiasAndMaskPart(job, query, scores[query]);
      WeighPart(job.key_count, scores[query],
                job.out.data + query * job.out.row_stride + job.value_depth);
      if (job.allowed && job.scoring.zeroes_masked) ZeroMaskedPart(job, query, scores[query]);
    }
    WithStored(job.values, [&](auto values) { SumValues<kQueries>(job, values, first, scores); });
  });
}
