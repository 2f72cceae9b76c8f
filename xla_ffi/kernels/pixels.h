// The epilogue between convolutions: from a tile of sums to the next layer's codes, in one pass.

inline Ints Lesser(Ints a, Ints b) { return a < b ? a : b; }
inline Ints Greater(Ints a, Ints b) { return a > b ? a : b; }

// Some columns of a job, whose factors stay in registers. Four vectors go together: side by side
// if the strip is wide, and otherwise one from each of four rows.
//
// kMonotonic is the usual case, of codes that are a clamped or leaky multiple of integer sums. One
// multiply then takes a sum to its code, and the extent follows from each column's extreme sums.
template <Activation kActivation, bool kWide, bool kMonotonic>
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
  const Several factors = of_columns(job.factors, 1);
  const Several scales = of_columns(job.column_scales, 1) * job.input.scale * factors;
  const Several shifts = MulAdd(of_columns(job.bias, 0), factors, of_columns(job.shifts, 0));
  const Several column_sums = of_columns(reinterpret_cast<const float*>(job.column_sums), 0);
  const Several zeros = Several::Of(
      [&](int i) { return (Floats)((Bits)column_sums[i] * (Bits)Splat(job.input.zero_point)); });
  const Several smoothing = of_columns(job.next.factors, 1);
  const float inverse = 1.0f / job.next.scale.scale;
  // Fewer than eight codes of a row are put in order as they are stored.
  const bool reorders = job.next.in_depth_order && (kWide || kLanes >= 8);
  Floats lows{}, highs{};
  Ints faults{};

  const auto measure = [&](Several y) {
    if (count < kLanes) y = Several::Of([&](int i) { return FirstOf(y[i], count); });
    lows = Min(Min(Min(y[0], y[1]), Min(y[2], y[3])), lows);
    highs = Max(Max(Max(y[0], y[1]), Max(y[2], y[3])), highs);
    faults |= Faults(y);
  };
  const auto activate = [&](const Several& y) {
    if constexpr (kActivation == Activation::kLeakyRelu) return Max(y * job.slope, y);
    return Activate<kActivation>(y);
  };
  const auto centred = [&](const Several& sums) {
    return Several::Of([&](int i) {
      return __builtin_convertvector((Ints)((Bits)sums[i] - (Bits)zeros[i]), Floats);
    });
  };
  const Several to_steps = smoothing * inverse;
  const Several step_scales = scales * to_steps, step_shifts = shifts * to_steps;
  const Several least_steps = to_steps * job.low, most_steps = Min(to_steps * job.high, kMostSteps);
  Several least((Floats)Splat(INT32_MAX)), most((Floats)Splat(INT32_MIN));

  for (int64_t row = 0; row < job.rows; row += kWide ? 1 : Several::kCount) {
    const auto at = [&](int i, int64_t stride) {
      return kWide ? row * stride + column + i * kLanes
                   : Least(row + i, job.rows - 1) * stride + column;
    };
    const auto residual = [&] {
      return Several::Of([&](int i) { return load(job.residual + at(i, job.residual_stride)); });
    };
    const auto store_codes = [&](Floats codes) {
      if (kWide)
        return Store(reinterpret_cast<float*>(job.next.codes + at(0, job.next.stride)), codes);
#pragma GCC unroll 4
      for (int i = 0; i < Several::kCount; ++i) {
        uint8_t* const to = job.next.codes + at(i, job.next.stride);
        const char* const own = reinterpret_cast<const char*>(&codes) + i * kLanes;
        if (job.next.in_depth_order && !reorders) {
          __builtin_memcpy(to - column % 8 / 2, own, 2);
          __builtin_memcpy(to - column % 8 / 2 + 4, own + 2, 2);
          continue;
        }
        count == kLanes            ? __builtin_memcpy(to, own, kLanes)
        : kLanes > 8 && count == 8 ? __builtin_memcpy(to, own, 8)
                                   : __builtin_memcpy(to, own, count);
      }
    };
    Several y = Several::Of(
        [&](int i) { return load(static_cast<const float*>(job.sums) + at(i, job.sums_stride)); });
    if constexpr (kMonotonic) {
      least = Several::Of([&](int i) { return (Floats)Lesser((Ints)y[i], (Ints)least[i]); });
      most = Several::Of([&](int i) { return (Floats)Greater((Ints)y[i], (Ints)most[i]); });
      y = Min(Max(activate(MulAdd(centred(y), step_scales, step_shifts)), least_steps), most_steps);
      store_codes(BoundedCodesOf(y, job.next.scale.zero_point, reorders));
      continue;
    }
    if (job.row_scales) {
      y = Several::Of([&](int i) {
        const RowScale own = job.row_scales[kWide ? row : Least(row + i, job.rows - 1)];
        const Bits zero = (Bits)column_sums[i] * (Bits)Splat(own.zero_point);
        return __builtin_convertvector((Ints)((Bits)y[i] - zero), Floats) * own.scale;
      });
    } else if (job.column_sums) {
      y = centred(y);
    }
    y = MulAdd(y, scales, shifts);
    if (job.residual && !job.residual_last) y = y + residual();
    y = Clamp(activate(y), job.low, job.high);
    if (job.residual && job.residual_last) y = y + residual();
    if (job.out) {
#pragma GCC unroll 4
      for (int i = 0; i < Several::kCount; ++i) {
        float* const to = job.out + at(i, job.out_stride);
        count == kLanes ? Store(to, y[i]) : StoreFirst(to, y[i], count);
      }
    }
    if (!job.next.codes) continue;
    measure(y = y * smoothing);
    store_codes(CodesOf(y * inverse, job.next.scale.zero_point, reorders));
  }
  if constexpr (kMonotonic) {
    measure(Clamp(activate(MulAdd(centred(least), scales, shifts)), job.low, job.high) * smoothing);
    measure(Clamp(activate(MulAdd(centred(most), scales, shifts)), job.low, job.high) * smoothing);
  }
  if (Extent* const extent = job.next.extent) {
    extent->low = -Largest(Max(-lows, Splat(-extent->low)));
    extent->high = Largest(Max(highs, Splat(extent->high)));
    if (Any(faults)) extent->fault = __builtin_nanf("");
  }
}

template <Activation kActivation, bool kMonotonic>
void FinishStrips(const PixelJob& job) {
  int64_t column = 0;
  for (; column + kSeveralLanes <= job.columns; column += kSeveralLanes) {
    FinishStrip<kActivation, true, kMonotonic>(job, column);
  }
  for (; column < job.columns; column += kLanes) {
    FinishStrip<kActivation, false, kMonotonic>(job, column);
  }
}

void FinishPixels(const PixelJob& job) {
  // With a smaller scale, the joined factors could overflow.
  const bool only_codes = job.column_sums && !job.row_scales && job.next.codes && !job.residual &&
                          !job.out && job.next.scale.scale > 1e-15f;
  if (job.activation == Activation::kLeakyRelu) {
    return only_codes ? FinishStrips<Activation::kLeakyRelu, true>(job)
                      : FinishStrips<Activation::kLeakyRelu, false>(job);
  }
  if (job.activation == Activation::kNone && only_codes) {
    return FinishStrips<Activation::kNone, true>(job);
  }
  WithActivation(job.activation,
                 [&](auto kind) { FinishStrips<Activation{decltype(kind)::value}, false>(job); });
}
