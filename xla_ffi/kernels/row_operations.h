// The element-wise work and the sums between products, from which any norm or gate is put together.

template <bool kRepeats, typename Load>
inline Floats Read(const float* row, int64_t column, const Load& load) {
  return kRepeats ? Splat(*row) : load(row + column);
}

template <bool kRepeatsA, bool kRepeatsB, typename Function>
inline void MapRows(const RowJob job, const Function& function) {
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* const a = job.a.data + row * job.a.stride;
    const float* const b = job.b.data + row * job.b.stride;
    float* const out = job.out + row * job.out_stride;
    ForEachVector(job.columns, [&](int64_t n, const auto& load) {
      const Floats y = function(Read<kRepeatsA>(a, n, load), Read<kRepeatsB>(b, n, load));
      n + kLanes <= job.columns ? Store(out + n, y) : StoreFirst(out + n, y, job.columns - n);
    });
  }
}

// Two operands that both repeat have a result of one column, and so need not.
template <typename Function>
void MapTwo(const RowJob& job, const Function& function) {
  if (job.a.repeats) return MapRows<true, false>(job, function);
  job.b.repeats ? MapRows<false, true>(job, function) : MapRows<false, false>(job, function);
}

template <typename Function>
void MapOne(RowJob job, const Function& function) {
  job.b = job.a;
  MapRows<false, false>(job, [&](Floats a, Floats) { return function(a); });
}

void PairRows(const RowJob& job) {
  if constexpr (kHasPairs)
    MapRows<false, false>(job, [](Floats a, Floats b) { return Pair(a, b); });
}

inline float SumOf(const float* a, int64_t count) {
  Floats sums[4] = {};
  int64_t n = 0;
  for (; n + 4 * kLanes <= count; n += 4 * kLanes) {
    for (int v = 0; v < 4; ++v) sums[v] += Load(a + n + v * kLanes);
  }
  ForEachVector(count - n, [&](int64_t k, const auto& load) { sums[0] += load(a + n + k); });
  return Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A long row is summed in runs, so that the error does not grow with its length.
void SumRows(const RowJob job) {
  constexpr int64_t kRun = 2048;
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* const a = job.a.data + row * job.a.stride;
    double total = 0;
    for (int64_t n = 0; n < job.columns; n += kRun) {
      total += SumOf(a + n, Least(job.columns - n, kRun));
    }
    job.out[row * job.out_stride] = static_cast<float>(total);
  }
}

void OperateOnRows(const RowJob& job) {
  using Op = RowOperation;
  switch (job.operation) {
    case Op::kAdd: return MapTwo(job, [](Floats a, Floats b) { return a + b; });
    case Op::kSubtract: return MapTwo(job, [](Floats a, Floats b) { return a - b; });
    case Op::kMultiply: return MapTwo(job, [](Floats a, Floats b) { return a * b; });
    case Op::kDivide: return MapTwo(job, [](Floats a, Floats b) { return a / b; });
    case Op::kMaximum:
      return MapTwo(job, [](Floats a, Floats b) { return a != a ? a : Max(a, b); });
    case Op::kMinimum:
      return MapTwo(job, [](Floats a, Floats b) { return a != a ? a : Min(a, b); });
    case Op::kCopy: return MapOne(job, [](Floats a) { return a; });
    case Op::kAbsolute: return MapOne(job, [](Floats a) { return Absolute(a); });
    case Op::kRoot: return MapOne(job, [](Floats a) { return Root(a); });
    case Op::kInverseRoot: return MapOne(job, [](Floats a) { return 1.0f / Root(a); });
    case Op::kSum: return SumRows(job);
    case Op::kActivate:
      return WithActivation(job.activation, [&](auto kind) {
        MapOne(job, [](Floats a) { return Activate<Activation{decltype(kind)::value}>(a); });
      });
  }
}
