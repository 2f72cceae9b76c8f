// Float rows to uint8. jaxint8/_numerics/activations.py does the same arithmetic, step for step.

inline RowScale ScaleOfRange(float low, float high) {
  low = low < 0 ? low : 0;
  high = high > 0 ? high : 0;
  // Halving first cannot overflow. The floor keeps the reciprocal finite.
  float scale = (0.5f * high - 0.5f * low) * (2.0f / 255.0f);
  scale = scale > 1e-36f ? scale : 1e-36f;
  const float zero_point = __builtin_rintf(-low * (1.0f / scale));
  return {scale, zero_point < 255.0f ? static_cast<int32_t>(zero_point) : 255};
}

// Not zero in a lane where a value is not finite.
[[gnu::always_inline]] inline Ints Faults(const Several& x) {
  const Floats zero{};
  return (Ints)MulAdd(x[0], zero, MulAdd(x[1], zero, MulAdd(x[2], zero, MulAdd(x[3], zero, zero))));
}

constexpr float kMostSteps = 512;  // A number too large for int32 would become the smallest one.

// The bytes of one vector, from values in steps of their scale, of at most kMostSteps.
[[gnu::always_inline]] inline Floats BoundedCodesOf(const Several& steps, int32_t zero_point,
                                                    bool in_depth_order) {
  return (Floats)PackCodes({Round(steps[0]), Round(steps[1]), Round(steps[2]), Round(steps[3])},
                           zero_point, in_depth_order);
}

[[gnu::always_inline]] inline Floats CodesOf(const Several& steps, int32_t zero_point,
                                             bool in_depth_order) {
  return BoundedCodesOf(Min(steps, kMostSteps), zero_point, in_depth_order);
}

template <bool kSmooth>
[[gnu::flatten]] void QuantizeRows(const QuantizeJob& job) {
  const int64_t depth = job.depth;
  const float* const smoothing = job.smoothing;
  const auto read = [=](const float* row, int64_t k, const auto& load) {
    if constexpr (kSmooth) {
      return (load(row + k) - load(smoothing + k)) * load(smoothing + depth + k);
    } else {
      return load(row + k);
    }
  };
  const RowScale fixed = job.range ? ScaleOfRange(job.range[0], job.range[1]) : RowScale{};
  // A traced range cannot be checked beforehand, so a bad one shows as NaN.
  const bool bad_range = job.range && !(job.range[1] * 0 >= job.range[0] * 0 &&  //
                                        job.range[1] >= job.range[0]);

  for (int64_t i = 0; i < job.count; ++i) {
    const float* const row = job.rows[i];
    RowScale scale = fixed;
    if (!job.range) {
      Several lows(0.0f), highs(0.0f);
      int64_t first = 0;
      for (; first + kSeveralLanes <= depth; first += kSeveralLanes) {
        const Several x = read(row, first, [](const float* at) { return LoadSeveral(at); });
        lows = Min(lows, x);
        highs = Max(highs, x);
      }
      Floats low = Min(Min(lows[0], lows[1]), Min(lows[2], lows[3]));
      Floats high = Max(Max(highs[0], highs[1]), Max(highs[2], highs[3]));
      ForEachVector(depth - first, [&](int64_t k, const auto& load) {
        const Floats x = read(row, first + k, load);
        low = Min(low, x);
        high = Max(high, x);
      });
      scale = ScaleOfRange(-Largest(-low), Largest(high));
    }
    const Floats inverse = Splat(1.0f / scale.scale);
    const Floats lowest = Splat(static_cast<float>(-scale.zero_point)), highest = lowest + 255.0f;
    const Ints zero_point = Splat(scale.zero_point);
    uint8_t* const codes = job.codes + i * job.stride;
    Ints non_finite{};
    int64_t done = 0;
    for (; done + kSeveralLanes <= depth; done += kSeveralLanes) {
      const Several x = read(row, done, [](const float* at) { return LoadSeveral(at); });
      non_finite |= Faults(x);
      Store(reinterpret_cast<float*>(codes + done), CodesOf(x * inverse, scale.zero_point, true));
    }
    ForEachVector(depth - done, [&](int64_t rest, const auto& load) {
      const int64_t k = done + rest;
      const Floats x = read(row, k, load);
      non_finite |= (Ints)(x - x);
      StoreCodes(codes, k, Round(Min(Max(x * inverse, lowest), highest)) + zero_point, depth - k);
    });
    if (bad_range || Any(non_finite)) scale.scale = __builtin_nanf("");
    job.scales[i] = scale;
  }
}

void Quantize(const QuantizeJob& job) {
  job.smoothing ? QuantizeRows<true>(job) : QuantizeRows<false>(job);
}
