// The epilogue between convolutions: from a tile of sums to the next layer's codes, in one pass.

// Some columns of a job, whose factors stay in registers. Four vectors go together: side by side
// if the strip is wide, and otherwise one from each of four rows.
template <Activation kActivation, bool kWide>
[[gnu::flatten, gnu::noinline]] void FinishStrip(const PixelJob& shared, int64_t column) {
  const PixelJob job = shared;  // So that stores cannot alias its fields.
  const int64_t count = kWide ? kLanes : Least(job.columns - column, kLanes);
  const auto load = [=](const float* at) {
    return count == kLanes ? Load(at) : LoadFirst(at, count);
  };
  const auto of_columns = [&](const float* values, float otherwise) {
    if (!values) return Several(otherwise);
    return kWide ? LoadSeveral(values + column) : Several(load(values + column));
  };
  const Several gates = of_columns(job.gates, 1), factors = of_columns(job.factors, 1) * gates;
  const Several scales = of_columns(job.column_scales, 1) * job.input.scale * factors;
  const Several shifts =
      MulAdd(of_columns(job.bias, 0), factors, of_columns(job.shifts, 0) * gates);
  const Several column_sums = of_columns(reinterpret_cast<const float*>(job.column_sums), 0);
  const Several zeros = Several::Of(
      [&](int i) { return (Floats)((Bits)column_sums[i] * (Bits)Splat(job.input.zero_point)); });
  const Several smoothing = of_columns(job.next.factors, 1);
  const float inverse = 1.0f / job.next.scale.scale;
  Floats lows{}, highs{};
  Ints faults{};

  for (int64_t row = 0; row < job.rows; row += kWide ? 1 : Several::kCount) {
    const auto at = [&](int i, int64_t stride) {
      return kWide ? row * stride + column + i * kLanes
                   : Least(row + i, job.rows - 1) * stride + column;
    };
    const auto residual = [&] {
      return Several::Of([&](int i) { return load(job.residual + at(i, job.stride)); });
    };
    Several y = Several::Of(
        [&](int i) { return load(static_cast<const float*>(job.sums) + at(i, job.sums_stride)); });
    if (job.column_sums) {
      y = Several::Of([&](int i) {
        return __builtin_convertvector((Ints)((Bits)y[i] - (Bits)zeros[i]), Floats);
      });
    }
    y = MulAdd(y, scales, shifts);
    if (job.residual && !job.residual_last) y = y + residual();
    y = Clamp(Activate<kActivation>(y), job.low, job.high);
    if (job.residual && job.residual_last) y = y + residual();
    if (job.out) {
#pragma GCC unroll 4
      for (int i = 0; i < Several::kCount; ++i) {
        float* const to = job.out + at(i, job.stride);
        count == kLanes ? Store(to, y[i]) : StoreFirst(to, y[i], count);
      }
    }
    if (!job.next.extent) continue;

    y = y * smoothing;
    if (count < kLanes) y = Several::Of([&](int i) { return FirstOf(y[i], count); });
    lows = Min(Min(Min(y[0], y[1]), Min(y[2], y[3])), lows);
    highs = Max(Max(Max(y[0], y[1]), Max(y[2], y[3])), highs);
    faults |= Faults(y);
    if (!job.next.codes) continue;
    const Floats codes = CodesOf(y * inverse, job.next.scale.zero_point, job.next.in_depth_order);
    if constexpr (kWide) {
      Store(reinterpret_cast<float*>(job.next.codes + at(0, job.stride)), codes);
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < Several::kCount; ++i) {
        uint8_t* const to = job.next.codes + at(i, job.stride);
        const char* const own = reinterpret_cast<const char*>(&codes) + i * kLanes;
        count == kLanes ? __builtin_memcpy(to, own, kLanes)
        : count == 8    ? __builtin_memcpy(to, own, 8)
                        : __builtin_memcpy(to, own, count);
      }
    }
  }
  if (Extent* const extent = job.next.extent) {
    extent->low = -Largest(Max(-lows, Splat(-extent->low)));
    extent->high = Largest(Max(highs, Splat(extent->high)));
    if (Any(faults)) extent->fault = __builtin_nanf("");
  }
}

void FinishPixels(const PixelJob& job) {
  WithActivation(job.activation, [&](auto kind) {
    constexpr Activation kActivation{decltype(kind)::value};
    int64_t column = 0;
    for (; column + kSeveralLanes <= job.columns; column += kSeveralLanes) {
      FinishStrip<kActivation, true>(job, column);
    }
    for (; column < job.columns; column += kLanes) FinishStrip<kActivation, false>(job, column);
  });
}
