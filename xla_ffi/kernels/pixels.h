// The epilogue between convolutions: one pass from sums to the next layer's uint8 codes.

// The place in a tile of four vectors that are processed together. With kWide they are side by side
// in one row. Otherwise each is from its own row, and those after row `last` repeat that one. Each
// has `count` lanes.
template <bool kWide>
struct Four {
  int64_t row, last, column, count;

  [[gnu::always_inline]] int64_t Row(int i) const { return kWide ? row : row + Least(i, last); }
  [[gnu::always_inline]] int64_t At(int i, int64_t stride) const {
    return Row(i) * stride + column + (kWide ? i * kLanes : 0);
  }
  [[gnu::always_inline]] Several Read(const float* values, int64_t stride) const {
    return Several::Of([&](int i) {
      const float* const at = values + At(i, stride);
      return kWide || count == kLanes ? Load(at) : LoadFirst(at, count);
    });
  }
  [[gnu::always_inline]] void Write(float* values, int64_t stride, const Several& y) const {
#pragma GCC unroll 4
    for (int i = 0; i < Several::kCount; ++i) {
      float* const to = values + At(i, stride);
      count == kLanes ? Store(to, y[i]) : StoreFirst(to, y[i], count);
    }
  }
  [[gnu::always_inline]] void WriteCodes(const CodeOutput& next, Floats codes) const {
    if (kWide) return Store(reinterpret_cast<float*>(next.codes + At(0, next.stride)), codes);
#pragma GCC unroll 4
    for (int i = 0; i < Several::kCount; ++i) {
      uint8_t* const to = next.codes + At(i, next.stride);
      const char* const own = reinterpret_cast<const char*>(&codes) + i * kLanes;
      // Fewer than eight codes of a row are put in order as they are stored.
      if (kLanes < 8 && next.in_depth_order) {
        __builtin_memcpy(to - column % 8 / 2, own, 2);
        __builtin_memcpy(to - column % 8 / 2 + 4, own + 2, 2);
        continue;
      }
      count == kLanes            ? __builtin_memcpy(to, own, kLanes)
      : kLanes > 8 && count == 8 ? __builtin_memcpy(to, own, 8)
                                 : __builtin_memcpy(to, own, count);
    }
  }
};

// The columns of a job that one Four spans, and their factors.
template <bool kWide>
struct ColumnStrip {
  [[gnu::always_inline]] ColumnStrip(const PixelJob& job, int64_t first)
      : column(first),
        count(kWide ? kLanes : Least(job.columns - first, kLanes)),
        reorders(job.next.in_depth_order && (kWide || kLanes >= 8)) {
    const Several factors = OfColumns(job.factors, 1);
    scales = OfColumns(job.column_scales, 1) * job.input.scale * factors;
    shifts = MulAdd(OfColumns(job.bias, 0), factors, OfColumns(job.shifts, 0));
    column_sums = OfColumns(reinterpret_cast<const float*>(job.column_sums), 0);
    zeros = Several::Of(
        [&](int i) { return (Floats)((Bits)column_sums[i] * (Bits)Splat(job.input.zero_point)); });
    smoothing = OfColumns(job.next.factors, 1);
  }

  [[gnu::always_inline]] Several OfColumns(const float* values, float otherwise) const {
    if (!values) return Several(otherwise);
    return Four<kWide>{0, 0, column, count}.Read(values, 0);
  }

  // Calls body(four) down the strip. Whole Fours have a loop of their own, with constant sizes.
  template <typename Body>
  [[gnu::always_inline]] void ForEachFour(int64_t rows, const Body& body) const {
    constexpr int64_t kRows = kWide ? 1 : Several::kCount;
    int64_t row = 0;
    for (; (kWide || count == kLanes) && row + kRows <= rows; row += kRows) {
      body(Four<kWide>{row, kRows - 1, column, kLanes});
    }
    for (; !kWide && row < rows; row += kRows) {
      body(Four<kWide>{row, Least(rows - row, kRows) - 1, column, count});
    }
  }

  const int64_t column, count;
  const bool reorders;
  Several scales, shifts, column_sums, zeros, smoothing;
};

// Reads the sums of a tile that is already multiplied. thin_tile.h has another source of sums.
template <bool kWide>
struct StoredSums {
  StoredSums(const PixelJob&, const ColumnStrip<kWide>&) {}

  // Returns the sums as floats, less the zero point's part. kPlain promises integers that share one
  // scale.
  template <bool kPlain = false>
  [[gnu::always_inline]] Several At(const PixelJob& job, const ColumnStrip<kWide>& strip,
                                    Four<kWide> four) const {
    const Several sums = four.Read(static_cast<const float*>(job.sums), job.sums_stride);
    const auto centred = [&](int i, Bits zero) {
      return __builtin_convertvector((Ints)((Bits)sums[i] - zero), Floats);
    };
    if (!kPlain && job.row_scales) {
      return Several::Of([&](int i) {
        const RowScale own = job.row_scales[four.Row(i)];
        return centred(i, (Bits)strip.column_sums[i] * (Bits)Splat(own.zero_point)) * own.scale;
      });
    }
    if (!kPlain && !job.column_sums) return sums;
    return Several::Of([&](int i) { return centred(i, (Bits)strip.zeros[i]); });
  }
};

// An Extent for each lane, kept as bits. As signed integers those order the positive floats, and as
// unsigned ones the negative, with infinities and NaNs last. Comparing floats would take the units
// that multiply.
struct Measure {
  Ints highs{};
  Bits lows = (Bits)Splat(-0.0f);

  [[gnu::always_inline]] void Add(Several y, int64_t count) {
    if (count < kLanes) y = Several::Of([&](int i) { return FirstOf(y[i], count); });
    const auto most = [](auto a, auto b) { return a > b ? a : b; };
    highs = most(most(most((Ints)y[0], (Ints)y[1]), most((Ints)y[2], (Ints)y[3])), highs);
    lows = most(most(most((Bits)y[0], (Bits)y[1]), most((Bits)y[2], (Bits)y[3])), lows);
  }
  [[gnu::always_inline]] void Widen(Extent* extent) const {
    if (!extent) return;
    const Floats low = (Floats)lows, high = (Floats)highs;
    // Few tiles hold a new extreme.
    if (!Any(~((low >= extent->low) & (high <= extent->high)))) return;
    if (Any(~((low > -kInfinity) & (high < kInfinity)))) {
      extent->fault = __builtin_nanf("");
      return;
    }
    extent->low = -Largest(Max(-low, Splat(-extent->low)));
    extent->high = Largest(Max(high, Splat(extent->high)));
  }
};

template <Activation kActivation>
[[gnu::always_inline]] inline Several Activate(const Several& y, float slope) {
  if constexpr (kActivation == Activation::kLeakyRelu) return Max(y * slope, y);
  return Activate<kActivation>(y);
}

// Runs the general epilogue on one strip of columns. kRectifies promises integer sums that share
// one scale, then an optional residual, then a ReLU, and a zero point of 0 for any output codes.
template <template <bool> class Source, Activation kActivation, bool kWide, bool kRectifies = false>
[[gnu::flatten, gnu::noinline]] void FinishStrip(const PixelJob& shared, int64_t column) {
  const PixelJob job = shared;  // So that stores cannot alias its fields.
  const ColumnStrip<kWide> strip(job, column);
  const float inverse = 1.0f / job.next.scale.scale;
  const int32_t zero_point = kRectifies ? 0 : job.next.scale.zero_point;
  const Source<kWide> sums(job, strip);
  Measure measure;
  const bool clamps = job.low > -kInfinity || job.high < kInfinity;
  const bool adds_last = !kRectifies && job.residual_last;
  strip.ForEachFour(job.rows, [&](Four<kWide> four) {
    Several y = MulAdd(sums.template At<kRectifies>(job, strip, four), strip.scales, strip.shifts);
    if (job.residual && !adds_last) y = y + four.Read(job.residual, job.residual_stride);
    y = kRectifies ? Max(0.0f, y) : Activate<kActivation>(y, job.slope);
    if (!kRectifies && clamps) y = Clamp(y, job.low, job.high);
    if (job.residual && adds_last) y = y + four.Read(job.residual, job.residual_stride);
    if (job.out) four.Write(job.out, job.out_stride, y);
    if (!job.next.codes) return;
    measure.Add(y = y * strip.smoothing, four.count);
    four.WriteCodes(job.next, CodesOf(y * inverse, zero_point, strip.reorders));
  });
  measure.Widen(job.next.extent);
}

// The epilogue for the usual case, of integer sums that become only codes. Factors under which no
// sum can overflow leave nothing to check for each value. Rounding keeps order, so the clamp can
// wait until the codes are bytes, and the extent follows from each column's extremes. Without
// kSigned, the clamp begins at zero, and so do the codes.
template <template <bool> class Source, Activation kActivation, bool kWide, bool kSigned>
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
    return FinishStrip<Source, kActivation, kWide>(shared, column);
  }
  const Several scales = kJoins ? strip.scales * to_steps : strip.scales;
  const Several shifts = kJoins ? strip.shifts * to_steps : strip.shifts;
  const auto codes_of = [&](const Several& steps) {
    return (Bytes)BoundedCodesOf(steps, kSigned ? job.next.scale.zero_point : 0, strip.reorders);
  };
  const Bytes least_codes = codes_of(Min(Max(to_steps * job.low, -kMostSteps), kMostSteps));
  const Bytes most_codes = codes_of(Max(Min(to_steps * job.high, kMostSteps), -kMostSteps));
  const Source<kWide> sums(job, strip);
  Several lows(0.0f), highs(0.0f);
  strip.ForEachFour(job.rows, [&](Four<kWide> four) {
    Several y = MulAdd(sums.template At<true>(job, strip, four), scales, shifts);
    y = Activate<kActivation>(y, job.slope);
    if constexpr (!kJoins) y = y * to_steps;
    if constexpr (kSigned) lows = Min(lows, y);
    highs = Max(highs, y);
    Bytes codes = codes_of(y);
    if constexpr (kSigned) codes = codes > least_codes ? codes : least_codes;
    four.WriteCodes(job.next, (Floats)(codes < most_codes ? codes : most_codes));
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

template <template <bool> class Source, Activation kActivation>
void FinishStrips(const PixelJob& job) {
  const bool is_plain = job.column_sums && !job.row_scales;
  // With a smaller scale, the joined factors could overflow.
  const bool only_codes =
      is_plain && job.next.codes && !job.residual && !job.out && job.next.scale.scale > 1e-15f;
  if constexpr (kActivation == Activation::kNone) {
    const bool begins_at_zero = is_plain && job.low == 0 && job.next.scale.zero_point == 0;
    if (begins_at_zero && only_codes && job.high >= 0) {
      return ForEachStrip(job, FinishCodes<Source, kActivation, true, false>,
                          FinishCodes<Source, kActivation, false, false>);
    }
    if (begins_at_zero && job.high == kInfinity && !job.residual_last) {
      return ForEachStrip(job, FinishStrip<Source, kActivation, true, true>,
                          FinishStrip<Source, kActivation, false>);
    }
  }
  // Those that convolutional nets have. None of them makes a value larger.
  if constexpr (kActivation == Activation::kNone || kActivation == Activation::kLeakyRelu ||
                kActivation == Activation::kSilu || kActivation == Activation::kHardSwish) {
    if (only_codes) {
      return ForEachStrip(job, FinishCodes<Source, kActivation, true, true>,
                          FinishCodes<Source, kActivation, false, true>);
    }
  }
  ForEachStrip(job, FinishStrip<Source, kActivation, true>,
               FinishStrip<Source, kActivation, false>);
}

template <template <bool> class Source>
void FinishPixels(const PixelJob& job) {
  if (job.activation == Activation::kLeakyRelu)
    return FinishStrips<Source, Activation::kLeakyRelu>(job);
  WithActivation(job.activation,
                 [&](auto kind) { FinishStrips<Source, Activation{decltype(kind)::value}>(job); });
}
