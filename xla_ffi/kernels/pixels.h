// The epilogue between convolutions: from a tile of sums to the next layer's codes, in one pass.

// Some columns of a job, and their factors. Four vectors go together: side by side if the strip is
// wide, and otherwise one from each of four rows.
template <bool kWide>
struct ColumnStrip {
  [[gnu::always_inline]] ColumnStrip(const PixelJob& job, int64_t first)
      : column(first),
        count(kWide ? kLanes : Least(job.columns - first, kLanes)),
        in_depth_order(job.next.in_depth_order),
        reorders(in_depth_order && (kWide || kLanes >= 8)) {
    const Several factors = OfColumns(job.factors, 1);
    scales = OfColumns(job.column_scales, 1) * job.input.scale * factors;
    shifts = MulAdd(OfColumns(job.bias, 0), factors, OfColumns(job.shifts, 0));
    column_sums = OfColumns(reinterpret_cast<const float*>(job.column_sums), 0);
    zeros = Several::Of(
        [&](int i) { return (Floats)((Bits)column_sums[i] * (Bits)Splat(job.input.zero_point)); });
    smoothing = OfColumns(job.next.factors, 1);
  }

  [[gnu::always_inline]] Floats Read(const float* at) const {
    return kWide || count == kLanes ? Load(at) : LoadFirst(at, count);
  }
  [[gnu::always_inline]] Several OfColumns(const float* values, float otherwise) const {
    if (!values) return Several(otherwise);
    return kWide ? LoadSeveral(values + column) : Several(Read(values + column));
  }
  [[gnu::always_inline]] Several Centred(const Several& sums) const {
    return Several::Of([&](int i) {
      return __builtin_convertvector((Ints)((Bits)sums[i] - (Bits)zeros[i]), Floats);
    });
  }

  // Calls body(row, last) for each four vectors. Those after `last` repeat its row.
  template <typename Body>
  [[gnu::always_inline]] static void ForEachFour(int64_t rows, const Body& body) {
    for (int64_t row = 0; row < rows; row += kWide ? 1 : Several::kCount) {
      body(row, kWide ? 0 : Least(rows - 1 - row, Several::kCount - 1));
    }
  }
  [[gnu::always_inline]] int64_t At(int64_t row, int64_t last, int i, int64_t stride) const {
    return row * stride + column + (kWide ? i * kLanes : Least(i, last) * stride);
  }

  [[gnu::always_inline]] void StoreCodes(const CodeOutput& next, int64_t row, int64_t last,
                                         Floats codes) const {
    if (kWide)
      return Store(reinterpret_cast<float*>(next.codes + At(row, 0, 0, next.stride)), codes);
#pragma GCC unroll 4
    for (int i = 0; i < Several::kCount; ++i) {
      uint8_t* const to = next.codes + At(row, last, i, next.stride);
      const char* const own = reinterpret_cast<const char*>(&codes) + i * kLanes;
      // Fewer than eight codes of a row are put in order as they are stored.
      if (kLanes < 8 && in_depth_order) {
        __builtin_memcpy(to - column % 8 / 2, own, 2);
        __builtin_memcpy(to - column % 8 / 2 + 4, own + 2, 2);
        continue;
      }
      count == kLanes            ? __builtin_memcpy(to, own, kLanes)
      : kLanes > 8 && count == 8 ? __builtin_memcpy(to, own, 8)
                                 : __builtin_memcpy(to, own, count);
    }
  }

  const int64_t column, count;
  const bool in_depth_order, reorders;
  Several scales, shifts, column_sums, zeros, smoothing;
};

// An Extent for each lane.
struct Measure {
  Floats lows{}, highs{};
  Ints faults{};

  [[gnu::always_inline]] void Add(Several y, int64_t count) {
    if (count < kLanes) y = Several::Of([&](int i) { return FirstOf(y[i], count); });
    lows = Min(Min(Min(y[0], y[1]), Min(y[2], y[3])), lows);
    highs = Max(Max(Max(y[0], y[1]), Max(y[2], y[3])), highs);
    faults |= Faults(y);
  }
  [[gnu::always_inline]] void Widen(Extent* extent) const {
    if (!extent) return;
    // Few tiles hold a new extreme.
    if (!Any((lows < extent->low) | (highs > extent->high) | faults)) return;
    extent->low = -Largest(Max(-lows, Splat(-extent->low)));
    extent->high = Largest(Max(highs, Splat(extent->high)));
    if (Any(faults)) extent->fault = __builtin_nanf("");
  }
};

template <Activation kActivation>
[[gnu::always_inline]] inline Several Activate(const Several& y, float slope) {
  if constexpr (kActivation == Activation::kLeakyRelu) return Max(y * slope, y);
  return Activate<kActivation>(y);
}

template <Activation kActivation, bool kWide>
[[gnu::flatten, gnu::noinline]] void FinishStrip(const PixelJob& shared, int64_t column) {
  const PixelJob job = shared;  // So that stores cannot alias its fields.
  const ColumnStrip<kWide> strip(job, column);
  const float inverse = 1.0f / job.next.scale.scale;
  Measure measure;
  strip.ForEachFour(job.rows, [&](int64_t row, int64_t last) {
    const auto read = [&](const float* values, int64_t stride) {
      return Several::Of(
          [&](int i) { return strip.Read(values + strip.At(row, last, i, stride)); });
    };
    Several y = read(static_cast<const float*>(job.sums), job.sums_stride);
    if (job.row_scales) {
      y = Several::Of([&](int i) {
        const RowScale own = job.row_scales[row + Least(i, last)];
        const Bits zero = (Bits)strip.column_sums[i] * (Bits)Splat(own.zero_point);
        return __builtin_convertvector((Ints)((Bits)y[i] - zero), Floats) * own.scale;
      });
    } else if (job.column_sums) {
      y = strip.Centred(y);
    }
    y = MulAdd(y, strip.scales, strip.shifts);
    if (job.residual && !job.residual_last) y = y + read(job.residual, job.residual_stride);
    y = Clamp(Activate<kActivation>(y, job.slope), job.low, job.high);
    if (job.residual && job.residual_last) y = y + read(job.residual, job.residual_stride);
    if (job.out) {
#pragma GCC unroll 4
      for (int i = 0; i < Several::kCount; ++i) {
        float* const to = job.out + strip.At(row, last, i, job.out_stride);
        kWide || strip.count == kLanes ? Store(to, y[i]) : StoreFirst(to, y[i], strip.count);
      }
    }
    if (!job.next.codes) return;
    measure.Add(y = y * strip.smoothing, kWide ? kLanes : strip.count);
    strip.StoreCodes(job.next, row, last,
                     CodesOf(y * inverse, job.next.scale.zero_point, strip.reorders));
  });
  measure.Widen(job.next.extent);
}

// The usual case, of integer sums that become only codes. Factors under which no sum can overflow
// leave nothing to check for each value. Rounding keeps order, so the clamp can wait until the
// codes are bytes, and the extent follows from each column's extremes. Without kSigned, the clamp
// leaves nothing below zero.
template <Activation kActivation, bool kWide, bool kSigned>
[[gnu::flatten, gnu::noinline]] void FinishCodes(const PixelJob& shared, int64_t column) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Floats))));
  // These commute with a positive factor, so that one multiply takes a sum to its code.
  constexpr bool kJoins = kActivation == Activation::kNone || kActivation == Activation::kLeakyRelu;
  const PixelJob job = shared;
  const ColumnStrip<kWide> strip(job, column);
  const Several to_steps = strip.smoothing * (1.0f / job.next.scale.scale);
  const Several most = MulAdd(Absolute(strip.scales), 0x1p31f, Absolute(strip.shifts)) * to_steps;
  const auto fits = [&](int i) { return most[i] < 0x1p30f; };
  if (Any(~(fits(0) & fits(1) & fits(2) & fits(3)))) {
    return FinishStrip<kActivation, kWide>(shared, column);
  }
  const Several scales = kJoins ? strip.scales * to_steps : strip.scales;
  const Several shifts = kJoins ? strip.shifts * to_steps : strip.shifts;
  const auto codes_of = [&](const Several& steps) {
    return (Bytes)BoundedCodesOf(steps, job.next.scale.zero_point, strip.reorders);
  };
  const Bytes least_codes = codes_of(Min(Max(to_steps * job.low, -kMostSteps), kMostSteps));
  const Bytes most_codes = codes_of(Max(Min(to_steps * job.high, kMostSteps), -kMostSteps));
  Several lows(0.0f), highs(0.0f);
  strip.ForEachFour(job.rows, [&](int64_t row, int64_t last) {
    Several y = strip.Centred(Several::Of([&](int i) {
      return strip.Read(static_cast<const float*>(job.sums) +
                        strip.At(row, last, i, job.sums_stride));
    }));
    y = Activate<kActivation>(MulAdd(y, scales, shifts), job.slope);
    if constexpr (!kJoins) y = y * to_steps;
    if constexpr (kSigned) lows = Min(lows, y);
    highs = Max(highs, y);
    Bytes codes = codes_of(y);
    codes = codes > least_codes ? codes : least_codes;
    strip.StoreCodes(job.next, row, last, (Floats)(codes < most_codes ? codes : most_codes));
  });
  Measure measure;
  const auto add = [&](const Several& steps) {
    const Several raised = Max(strip.smoothing * job.low, steps * job.next.scale.scale);
    measure.Add(Min(strip.smoothing * job.high, raised), kWide ? kLanes : strip.count);
  };
  if constexpr (kSigned) add(lows);
  add(highs);
  measure.Widen(job.next.extent);
}

// Calls wide(job, column) or narrow(job, column) for each strip.
inline void ForEachStrip(const PixelJob& job, void (*wide)(const PixelJob&, int64_t),
                         void (*narrow)(const PixelJob&, int64_t)) {
  int64_t column = 0;
  for (; column + kSeveralLanes <= job.columns; column += kSeveralLanes) wide(job, column);
  for (; column < job.columns; column += kLanes) narrow(job, column);
}

template <Activation kActivation>
void FinishStrips(const PixelJob& job) {
  // With a smaller scale, the joined factors could overflow.
  const bool only_codes = job.column_sums && !job.row_scales && job.next.codes && !job.residual &&
                          !job.out && job.next.scale.scale > 1e-15f;
  if constexpr (kActivation == Activation::kNone) {
    if (only_codes && job.low >= 0 && job.high >= 0) {
      return ForEachStrip(job, FinishCodes<kActivation, true, false>,
                          FinishCodes<kActivation, false, false>);
    }
  }
  // Those that convolutional nets have. None of them makes a value larger.
  if constexpr (kActivation == Activation::kNone || kActivation == Activation::kLeakyRelu ||
                kActivation == Activation::kSilu || kActivation == Activation::kHardSwish) {
    if (only_codes) {
      return ForEachStrip(job, FinishCodes<kActivation, true, true>,
                          FinishCodes<kActivation, false, true>);
    }
  }
  ForEachStrip(job, FinishStrip<kActivation, true>, FinishStrip<kActivation, false>);
}

void FinishPixels(const PixelJob& job) {
  if (job.activation == Activation::kLeakyRelu) return FinishStrips<Activation::kLeakyRelu>(job);
  WithActivation(job.activation,
                 [&](auto kind) { FinishStrips<Activation{decltype(kind)::value}>(job); });
}
