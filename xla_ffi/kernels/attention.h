// Attention with an online softmax, so that the whole matrix of scores is never stored.
//
// Each lane is a query. Keys and values are then read where they lie, whatever the head size, the
// softmax needs no sums across lanes, and one register tile serves both products.

constexpr int64_t kStrip = kFloatTileVectors * kLanes;  // The queries in one register tile.

// to[column][row] = from[row][column]
inline void Transpose(Strided<const float> from, Strided<float> to, int64_t rows, int64_t columns) {
  const bool dense = from.column_stride == 1 && to.column_stride == 1;
  const int64_t whole_rows = dense ? rows / 8 * 8 : 0, whole_columns = columns / 8 * 8;
  for (int64_t row = 0; row < whole_rows; row += 8) {
    for (int64_t column = 0; column < whole_columns; column += 8) {
      TransposeEight(from.data + row * from.row_stride + column, from.row_stride,
                     to.data + column * to.row_stride + row, to.row_stride);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to.data[column * to.row_stride + row * to.column_stride] =
          from.data[row * from.row_stride + column * from.column_stride];
    }
  }
}

// c[r] = factors * c[r] + the sum over i of a[r][i] * b[i]. Rows of b and c are strips.
template <int kRows, int kVectors, bool kPairs>
[[gnu::noinline]] void StripBlock(const float* a, int64_t row_stride, int64_t step_stride,
                                  const float* b, int64_t steps, const float* factors, float* c) {
  Floats sums[kRows][kVectors] = {};
  for (int64_t i = 0; i < steps; ++i, a += step_stride, b += kStrip) {
    Floats strip[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) strip[v] = Load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats x = Splat(a[r * row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] =
            kPairs ? MulAddPairs(x, strip[v], sums[r][v]) : MulAdd(x, strip[v], sums[r][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* const at = c + r * kStrip + v * kLanes;
      Store(at, factors ? MulAdd(Load(factors + v * kLanes), Load(at), sums[r][v]) : sums[r][v]);
    }
  }
}

// Some queries of a job, and their running state. Each array has rows of kStrip.
struct Strip {
  Strip(const AttentionJob& job, int64_t first)
      : job(job),
        first(first),
        count(Least(job.query_count - first, kStrip)),
        queries(job.scratch + kKeyBlock * kStrip + first * (job.depth + job.value_depth + 2)),
        out(queries + job.depth * kStrip),
        maxima(out + job.value_depth * kStrip),
        totals(maxima + kStrip) {}

  uint64_t Everyone() const { return ~uint64_t{0} >> (64 - count); }
  uint64_t Seeing(int64_t key) const { return job.allowed[key] >> first & Everyone(); }

  Floats Numbers(float QueryNumbers::* which, int64_t lane) const {
    Floats own;
    for (int i = 0; i < kLanes; ++i)
      own[i] = job.numbers[first + Least(lane + i, count - 1)].*which;
    return own;
  }

  static Ints InLanes(uint64_t word, int64_t lane) {
    Ints lane_bits;
    for (int i = 0; i < kLanes; ++i) lane_bits[i] = 1 << i;
    return (Splat(static_cast<int32_t>(word >> lane & 0xffff)) & lane_bits) != 0;
  }

  void Begin() const {
    for (float* at = count < kStrip ? queries : out; at < totals + kStrip; at += kLanes) {
      Store(at, Floats{});
    }
    Strided<const float> own = job.queries;
    own.data += first * own.row_stride;
    Transpose(own, {queries, kStrip, 1}, count, job.depth);
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      const Floats scale = Numbers(&QueryNumbers::scale, lane);
      for (float* at = queries + lane; at < out; at += kStrip) Store(at, Load(at) * scale);
      const Floats sink = Numbers(&QueryNumbers::sink, lane);
      Store(maxima + lane, sink);
      Store(totals + lane, sink == -kInfinity ? Floats{} : Splat(1.0f));
    }
    if (job.in_pairs) {
      const int64_t half = job.depth / 2 * kStrip;
      PairRows({{{queries, 0, false}, {queries + half, 0, false}}, 1, half, queries, 0});
    }
  }

  // Prefetches a few more of the upcoming rows, and multiplies one block meanwhile.
  template <int kRows, int kVectors>
  [[gnu::always_inline]] void Multiply(Strided<const float> a, const float* b, int64_t steps,
                                       const float* factors, float* c) const {
    Upcoming* next = job.upcoming;
    while (next < job.upcoming + kUpcomingCount - 1 && !next->rows) ++next;
    for (int64_t left = Least(next->rows, 16); left > 0;
         --left, --next->rows, next->data += next->stride) {
      for (int64_t n = 0; n < next->width; n += 64) __builtin_prefetch(next->data + n, 0, 2);
    }
    const auto block =
        job.in_pairs ? StripBlock<kRows, kVectors, kHasPairs> : StripBlock<kRows, kVectors, false>;
    block(a.data, a.row_stride, a.column_stride, b, steps, factors, c);
  }

  template <int kVectors>
  void AddBias(const ScoreBias& bias, int64_t first_key, int64_t keys, float* scores) const {
    Strided<const float> own = bias.values;
    own.data += first * own.row_stride + first_key * own.column_stride;
    alignas(64) float tile[8 * kStrip] = {};
    for (int64_t key = 0; key < keys; ++key) {
      const float* const column = own.data + key * own.column_stride;
      if (own.row_stride && key % 8 == 0) {
        Transpose({column, own.row_stride, own.column_stride}, {tile, kStrip, 1}, count,
                  Least(keys - key, 8));
      }
      for (int lane = 0; lane < kVectors * kLanes; lane += kLanes) {
        const Floats x = own.row_stride ? Load(tile + key % 8 * kStrip + lane) : Splat(*column);
        Store(scores + key * kStrip + lane, Load(scores + key * kStrip + lane) + x * bias.factor);
      }
    }
  }

  template <int kVectors>
  void Mask(int64_t first_key, int64_t keys, Floats fill, bool adds, float* scores) const {
    for (int64_t key = 0; key < keys; ++key, scores += kStrip) {
      const uint64_t seeing = Seeing(first_key + key);
      if (seeing == Everyone()) continue;
      for (int lane = 0; lane < kVectors * kLanes; lane += kLanes) {
        const Floats x = Load(scores + lane);
        Store(scores + lane, InLanes(seeing, lane) ? x : adds ? x + fill : fill);
      }
    }
  }

  template <int kVectors>
  void Score(int64_t first_key, int64_t keys, float* scores) const {
    ForEachRowGroup<6>(keys, [&](auto height, int64_t key) {
      const float* const row =
          static_cast<const float*>(job.keys.data) + (first_key + key) * job.keys.row_stride;
      Multiply<decltype(height)::value, kVectors>({row, job.keys.row_stride, 1}, queries,
                                                  job.depth >> job.in_pairs, nullptr,
                                                  scores + key * kStrip);
    });
    for (int lane = 0; job.scoring.cap != 0 && lane < kVectors * kLanes; lane += kLanes) {
      const Floats cap = Numbers(&QueryNumbers::cap, lane);
      for (float* at = scores + lane; at < scores + keys * kStrip; at += kStrip) {
        Store(at, Tanh(Load(at)) * cap);
      }
    }
    for (int after_mask = 0; after_mask < 2; ++after_mask) {
      if (after_mask && job.allowed) {
        Mask<kVectors>(first_key, keys, Splat(job.scoring.fill), job.scoring.fill_adds, scores);
      }
      for (const ScoreBias* bias = job.biases; bias < job.biases + job.bias_count; ++bias) {
        if (bias->after_mask == after_mask) AddBias<kVectors>(*bias, first_key, keys, scores);
      }
    }
  }

  // Turns scores into weights, and gives the factors that bring the earlier sums to their scale.
  template <int kVectors>
  [[gnu::flatten]] void Weigh(int64_t keys, float* scores, float* factors) const {
    // Several vectors are one key's, or those of a few keys in turn.
    constexpr int kKeys = kVectors == 3 ? 1 : Several::kCount / kVectors;
    const auto vector = [](int i) { return Least(i % (Several::kCount / kKeys), kVectors - 1); };
    const auto at = [&](int64_t key, int i) {
      return scores + (key + i * kKeys / Several::kCount) * kStrip + vector(i) * kLanes;
    };
    for (int64_t key = keys; key % kKeys; ++key) {
      for (int v = 0; v < kVectors; ++v)
        Store(scores + key * kStrip + v * kLanes, Splat(-kInfinity));
    }
    Several running = Several::Of([&](int i) { return Load(maxima + vector(i) * kLanes); });
    for (int64_t key = 0; key < keys; key += kKeys) {
      running = Max(Several::Of([&](int i) { return Load(at(key, i)); }), running);
    }
    Floats most[kVectors], shift[kVectors], sums[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) most[v] = running[v];
    for (int i = kVectors; i < kKeys * kVectors; ++i)
      most[vector(i)] = Max(running[i], most[vector(i)]);
    // A query that has seen nothing yet must not get the NaN of infinity less infinity.
    for (int v = 0; v < kVectors; ++v) shift[v] = most[v] == -kInfinity ? Floats{} : most[v];
    for (int64_t key = 0; key < keys; key += kKeys) {
      const Several weights =
          Exp(Several::Of([&](int i) { return Load(at(key, i)) - shift[vector(i)]; }));
#pragma GCC unroll 4
      for (int i = 0; i < kKeys * kVectors; ++i) {
        Store(at(key, i), weights[i]);
        sums[vector(i)] += weights[i];
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const Floats factor = Exp(Load(maxima + v * kLanes) - shift[v]);
      Store(factors + v * kLanes, factor);
      Store(totals + v * kLanes, MulAdd(factor, Load(totals + v * kLanes), sums[v]));
      Store(maxima + v * kLanes, most[v]);
    }
  }

  template <int kVectors>
  void Take(int64_t begin, int64_t end) const {
    while (job.skips && begin < end && !Seeing(begin)) ++begin;
    while (job.skips && begin < end && !Seeing(end - 1)) --end;
    if (begin == end) return;
    if (job.in_pairs) begin -= begin % 2;
    float* const scores = job.scratch;
    alignas(64) float factors[kStrip];
    int64_t steps = end - begin;
    Score<kVectors>(begin, steps, scores);
    Weigh<kVectors>(steps, scores, factors);
    if (job.allowed && job.scoring.zeroes_masked)
      Mask<kVectors>(begin, steps, Floats{}, false, scores);
    if (kHasPairs && job.in_pairs) {
      for (int64_t key = 0; key < steps; key += 2) {
        for (int lane = 0; lane < kVectors * kLanes; lane += kLanes) {
          const float* const at = scores + key * kStrip + lane;
          const Floats second = key + 1 < steps ? Load(at + kStrip) : Floats{};
          Store(scores + key / 2 * kStrip + lane, Pair(Load(at), second));
        }
      }
      begin /= 2, steps = (steps + 1) / 2;
    }
    const float* const values =
        static_cast<const float*>(job.values.data) + begin * job.values.row_stride;
    ForEachRowGroup<6>(job.value_depth, [&](auto height, int64_t row) {
      Multiply<decltype(height)::value, kVectors>({values + row, 1, job.values.row_stride}, scores,
                                                  steps, factors, out + row * kStrip);
    });
  }

  float End() const {
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      const Ints blank = InLanes(job.blank >> first, lane);
      const Floats factor =
          blank ? Floats{} : Numbers(&QueryNumbers::gain, lane) / Load(totals + lane);
      for (float* at = out + lane; at < maxima; at += kStrip) Store(at, Load(at) * factor);
      Store(maxima + lane, blank ? Splat(kInfinity) : Load(maxima + lane));
    }
    Strided<float> own = job.out;
    own.data += first * own.row_stride;
    Transpose({out, kStrip, 1}, own, job.value_depth, count);
    float lowest = kInfinity;
    for (int64_t i = 0; i < count; ++i) lowest = maxima[i] < lowest ? maxima[i] : lowest;
    return lowest;
  }

  const AttentionJob& job;
  const int64_t first, count;
  float *const queries, *const out, *const maxima, *const totals;
};

float Attend(const AttentionJob& job) {
  for (int64_t first = 0; first < job.query_count; first += kStrip) Strip(job, first).Begin();
  for (int64_t key = 0; key < job.key_count; key += kKeyBlock) {
    for (int64_t first = 0; first < job.query_count; first += kStrip) {
      const Strip strip(job, first);
      WithConstant<kFloatTileVectors>((strip.count + kLanes - 1) / kLanes, [&](auto vectors) {
        strip.Take<decltype(vectors)::value>(key, Least(key + kKeyBlock, job.key_count));
      });
    }
  }
  float lowest = kInfinity;
  for (int64_t first = 0; first < job.query_count; first += kStrip) {
    const float own = Strip(job, first).End();
    lowest = own < lowest ? own : lowest;
  }
  return lowest;
}

// Returns the largest magnitude in a matrix, or NaN if a value is not finite. Compared as integers,
// a NaN is larger than any number.
float Magnitude(Strided<const float> matrix, int64_t rows, int64_t columns) {
  Ints most{};
  for (int64_t row = 0; row < rows; ++row) {
    ForEachVector(columns, [&](int64_t n, const auto& load) {
      const Ints size = (Ints)Absolute(load(matrix.data + row * matrix.row_stride + n));
      most = size > most ? size : most;
    });
  }
  return Any(most >= (Ints)Splat(kInfinity)) ? __builtin_nanf("") : Largest((Floats)most);
}
