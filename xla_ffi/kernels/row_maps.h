// The loops that take an operation of kernels/operations.h over some rows.

// Loads `count` floats, and fills the other lanes with zeros.
[[gnu::noinline]] void LoadSome(const float* from, int64_t count, Several& x) {
  for (int i = 0; i < Several::kCount; ++i, count -= kLanes) {
    x.parts[i] = count <= 0 ? Floats{} : LoadFirst(from + i * kLanes, Least(count, kLanes));
  }
}

[[gnu::noinline]] void StoreSome(float* to, int64_t count, const Several& x) {
  for (int i = 0; count > 0; ++i, count -= kLanes) {
    StoreFirst(to + i * kLanes, x[i], Least(count, kLanes));
  }
}

// Applies an element-wise function. An operand that repeats is read from a vector of copies, so
// that one loop serves every case.
template <int kOperands, typename Function>
[[gnu::flatten]] inline void MapElements(const RowJob& shared, const Function& function) {
  const RowJob job = shared;  // So that stores cannot alias its fields.
  for (int64_t row = 0; row < job.rows; ++row) {
    Several copies[kOperands], x[3];
    const float* from[kOperands];
    int64_t steps[kOperands];
#pragma GCC unroll 3
    for (int i = 0; i < kOperands; ++i) {
      const RowOperand& operand = job.operands[i];
      from[i] = operand.data + row * operand.stride;
      steps[i] = operand.repeats ? 0 : kSeveralLanes;
      if (!operand.repeats) continue;
      copies[i] = *from[i];
      from[i] = reinterpret_cast<const float*>(&copies[i]);
    }
    float* const out = job.out + row * job.out_stride;
    for (int64_t n = 0; n < job.columns; n += kSeveralLanes) {
      const int64_t left = job.columns - n;
#pragma GCC unroll 3
      for (int i = 0; i < kOperands; ++i) {
        if (Several some; __builtin_expect(left < kSeveralLanes, 0)) {
          LoadSome(from[i], left, some);
          x[i] = some;
        } else {
          x[i] = LoadSeveral(from[i]);
          from[i] += steps[i];
        }
      }
      const Several y = function(x[0], x[kOperands > 1], x[kOperands - 1]);
      if (__builtin_expect(left < kSeveralLanes, 0)) {
        StoreSome(out + n, left, Several::Of([&](int i) { return y[i]; }));
      } else {
        Store(out + n, y);
      }
    }
  }
}

void PairRows(const RowJob& job) {
  if constexpr (kHasPairs) {
    MapElements<2>(job, [](const Several& a, const Several& b, const Several&) {
      return Several::Of([&](int i) { return Pair(a[i], b[i]); });
    });
  }
}

inline float SumOfRun(const float* a, int64_t count) {
  Floats sums[4] = {};
  int64_t n = 0;
  for (; n + 4 * kLanes <= count; n += 4 * kLanes) {
    for (int v = 0; v < 4; ++v) sums[v] += Load(a + n + v * kLanes);
  }
  ForEachVector(count - n, [&](int64_t k, const auto& load) { sums[0] += load(a + n + k); });
  return Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Sums a row in runs, so that the error does not grow with its length.
inline float SumOf(const float* a, int64_t count) {
  constexpr int64_t kRun = 2048;
  double total = 0;
  for (int64_t n = 0; n < count; n += kRun) total += SumOfRun(a + n, Least(count - n, kRun));
  return static_cast<float>(total);
}

template <float (*kReduce)(const float*, int64_t)>
void ReduceChannels(const RowJob& job) {
  const RowOperand& from = job.operands[0];
  const int64_t count = job.operand_columns / job.columns;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t n = 0; n < job.columns; ++n) {
      job.out[row * job.out_stride + n] = kReduce(from.data + row * from.stride + n * count, count);
    }
  }
}

void RepeatChannels(const RowJob& job) {
  const RowOperand& from = job.operands[0];
  const int64_t count = job.columns / job.operand_columns;
  for (int64_t row = 0; row < job.rows; ++row) {
    float* to = job.out + row * job.out_stride;
    for (int64_t n = 0; n < job.operand_columns; ++n) {
      const float value = from.data[row * from.stride + n];
      for (int64_t i = 0; i < count; ++i) *to++ = value;
    }
  }
}

void TakeChannels(const RowJob& shared) {
  const RowJob job = shared;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (const ChannelRun* next = job.runs; next < job.runs_end; ++next) {
      const ChannelRun run = *next;
      const float* const from = job.operands[0].data + row * job.operands[0].stride + run.from;
      float* const to = job.out + row * job.out_stride + run.to;
      int64_t n = 0;
      if (run.to_step == 1 && run.from_step == 1) {
        for (; n + kLanes <= run.count; n += kLanes) Store(to + n, Load(from + n));
      }
#pragma GCC unroll 4
      for (; n < run.count; ++n) to[n * run.to_step] = from[n * run.from_step];
    }
  }
}

// Reduces rows to one in order, so the result does not depend on how they are split among calls.
template <typename Combine>
[[gnu::flatten]] inline void CombineRows(const RowJob& job, const Combine& combine) {
  const RowOperand from = job.operands[0];
  const float* const start = job.operands[1].data;
  const auto down = [&](int64_t n, const auto& load) {
    Several total = load(start + n);
    for (int64_t row = 0; row < job.rows; ++row) {
      total = combine(total, load(from.data + row * from.stride + n));
    }
    return total;
  };
  int64_t first = 0;
  for (; first + kSeveralLanes <= job.columns; first += kSeveralLanes) {
    Store(job.out + first, down(first, LoadSeveral));
  }
  if (first + 2 * kLanes <= job.columns) {
    const Several two = down(first, [](const float* from) {
      return Several::Of([&](int i) { return Load(from + i % 2 * kLanes); });
    });
    Store(job.out + first, two[0]), Store(job.out + first + kLanes, two[1]);
    first += 2 * kLanes;
  }
  ForEachVector(job.columns - first, [&](int64_t rest, const auto& load) {
    const int64_t n = first + rest;
    StoreFirst(job.out + n, down(n, load)[0], Least(job.columns - n, kLanes));
  });
}
