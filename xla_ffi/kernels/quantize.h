// Quantizes float rows to uint8 values, which are called codes. jaxint8/_numerics/activations.py
// does the same arithmetic, step for step.

inline RowScale ScaleOfRange(float low, float high) {
  low = low < 0 ? low : 0;
  high = high > 0 ? high : 0;
  // Halving first cannot overflow. The floor keeps the reciprocal finite.
  float scale = (0.5f * high - 0.5f * low) * (2.0f / 255.0f);
  scale = scale > 1e-36f ? scale : 1e-36f;
  const float zero_point = __builtin_rintf(-low * (1.0f / scale));
  return {scale, zero_point < 255.0f ? static_cast<int32_t>(zero_point) : 255};
}

// Returns a vector that is not zero in each lane where a value is not finite.
[[gnu::always_inline]] inline Ints Faults(const Several& x) {
  const Floats zero{};
  return (Ints)MulAdd(x[0], zero, MulAdd(x[1], zero, MulAdd(x[2], zero, MulAdd(x[3], zero, zero))));
}

// The bound on value / scale. A number too large for int32 would become the smallest one.
constexpr float kMostSteps = 512;

// Returns one vector of codes from `steps`, which are values / scale and at most kMostSteps.
[[gnu::always_inline]] inline Floats BoundedCodesOf(const Several& steps, int32_t zero_point,
                                                    bool in_depth_order) {
  return (Floats)PackCodes({Round(steps[0]), Round(steps[1]), Round(steps[2]), Round(steps[3])},
                           zero_point, in_depth_order);
}

[[gnu::always_inline]] inline Floats CodesOf(const Several& steps, int32_t zero_point,
                                             bool in_depth_order) {
  return BoundedCodesOf(Min(steps, kMostSteps), zero_point, in_depth_order);
}

// Returns the dynamic scale of one row, which is `pieces` runs of `width` values. read(piece, k,
// load) gives the values from k on.
template <typename Read>
[[gnu::always_inline]] inline RowScale OwnScale(int64_t pieces, int64_t width, const Read& read) {
  Several lows(0.0f), highs(0.0f);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    int64_t first = 0;
    for (; first + kSeveralLanes <= width; first += kSeveralLanes) {
      const Several x = read(piece, first, [](const float* at) { return LoadSeveral(at); });
      lows = Min(lows, x);
      highs = Max(highs, x);
    }
    ForEachVector(width - first, [&](int64_t k, const auto& load) {
      const Floats x = read(piece, first + k, load);
      lows.parts[0] = Min(lows[0], x);
      highs.parts[0] = Max(highs[0], x);
    });
  }
  const Floats low = Min(Min(lows[0], lows[1]), Min(lows[2], lows[3]));
  const Floats high = Max(Max(highs[0], highs[1]), Max(highs[2], highs[3]));
  return ScaleOfRange(-Largest(-low), Largest(high));
}

// Quantizes one row. Returns its scale, which becomes NaN if a value is not finite.
template <typename Read>
[[gnu::always_inline]] inline RowScale WriteCodes(int64_t pieces, int64_t width, const Read& read,
                                                  RowScale scale, uint8_t* codes) {
  const Floats inverse = Splat(1.0f / scale.scale);
  const Floats lowest = Splat(static_cast<float>(-scale.zero_point)), highest = lowest + 255.0f;
  const Ints zero_point = Splat(scale.zero_point);
  Ints non_finite{};
  for (int64_t piece = 0; piece < pieces; ++piece, codes += width) {
    int64_t done = 0;
    for (; done + kSeveralLanes <= width; done += kSeveralLanes) {
      const Several x = read(piece, done, [](const float* at) { return LoadSeveral(at); });
      non_finite |= Faults(x);
      Store(reinterpret_cast<float*>(codes + done), CodesOf(x * inverse, scale.zero_point, true));
    }
    ForEachVector(width - done, [&](int64_t rest, const auto& load) {
      const int64_t k = done + rest;
      const Floats x = read(piece, k, load);
      non_finite |= (Ints)(x - x);
      StoreCodes(codes, k, Round(Min(Max(x * inverse, lowest), highest)) + zero_point, width - k);
    });
  }
  if (Any(non_finite)) scale.scale = __builtin_nanf("");
  return scale;
}

// Returns a static range's scale. A traced range cannot be checked earlier, so a bad one gives NaN.
inline RowScale ScaleOfFixedRange(const float* range) {
  RowScale scale = ScaleOfRange(range[0], range[1]);
  if (!(range[1] * 0 >= range[0] * 0 && range[1] >= range[0])) scale.scale = __builtin_nanf("");
  return scale;
}

template <bool kSmooth>
[[gnu::flatten]] void QuantizeRows(const QuantizeJob& job) {
  const int64_t depth = job.depth;
  const float* const smoothing = job.smoothing;
  const RowScale fixed = job.range ? ScaleOfFixedRange(job.range) : RowScale{};
  for (int64_t i = 0; i < job.count; ++i) {
    const float* const row = job.rows[i];
    const auto read = [=](int64_t, int64_t k, const auto& load) {
      if constexpr (kSmooth) {
        return (load(row + k) - load(smoothing + k)) * load(smoothing + depth + k);
      } else {
        return load(row + k);
      }
    };
    const RowScale scale = job.range ? fixed : OwnScale(1, depth, read);
    job.scales[i] = WriteCodes(1, depth, read, scale, job.codes + i * job.stride);
  }
}

// Smooths, rotates and quantizes rows. Each is rotated once and kept, unless it is too long.
[[gnu::flatten, gnu::noinline]] void QuantizeRotatedRows(const QuantizeJob job) {
  constexpr int64_t kMostKept = 8192;
  alignas(64) float kept[kMostKept];
  const float *const centres = job.smoothing, *const factors = centres + job.depth;
  const auto read = [&](int64_t, int64_t k, const auto& load) { return load(kept + k); };
  for (int64_t i = 0; i < job.count; ++i) {
    const float* const row = job.rows[i];
    Floats low{}, high{};
    const auto keep = [&](int64_t first) {
      const auto smoothed = [&](int64_t k, const auto& load) {
        return (load(row + first + k) - load(centres + first + k)) * load(factors + first + k);
      };
      const int64_t count = Least(job.depth - first, kMostKept);
      int64_t done = 0;
      for (; done + kRotatedChannels <= count; done += kRotatedChannels) {
        Floats lowest, highest;  // This block's own, so that the next need not wait for them.
        RotateBlock([&](int k) { return smoothed(done + k, [](auto at) { return Load(at); }); },
                    [&](int k, Floats x) {
                      lowest = k ? Min(lowest, x) : x, highest = k ? Max(highest, x) : x;
                      Store(kept + done + k, x);
                    });
        low = Min(low, lowest), high = Max(high, highest);
      }
      ForEachVector(count - done, [&](int64_t k, const auto& load) {
        const Floats x = smoothed(done + k, load);
        low = Min(low, x), high = Max(high, x);
        Store(kept + done + k, x);
      });
    };
    for (int64_t first = 0; first < job.depth; first += kMostKept) keep(first);
    RowScale scale =
        job.range ? ScaleOfFixedRange(job.range) : ScaleOfRange(-Largest(-low), Largest(high));
    for (int64_t first = 0; first < job.depth; first += kMostKept) {
      if (job.depth > kMostKept) keep(first);
      scale = WriteCodes(1, Least(job.depth - first, kMostKept), read, scale,
                         job.codes + i * job.stride + first);
    }
    job.scales[i] = scale;
  }
}

void Quantize(const QuantizeJob& job) {
  if (Rotates(job.smoothing, job.depth)) return QuantizeRotatedRows(job);
  job.smoothing ? QuantizeRows<true>(job) : QuantizeRows<false>(job);
}

template <bool kScaled>
[[gnu::flatten]] void QuantizeWindowRows(const WindowCodesJob job) {
  const Windows& windows = job.windows;
  const RowScale fixed = job.range ? ScaleOfFixedRange(job.range) : RowScale{};
  const auto reader = [&](int64_t i) {
    return [&, i](int64_t tap, int64_t k, const auto& load) {
      const char* const pixel = windows.pixels[tap * windows.stride + i] + windows.offset;
      const auto x = load(reinterpret_cast<const float*>(pixel) + k);
      if constexpr (kScaled) {
        return x * load(job.factors + tap * windows.channels + k);
      } else {
        return x;
      }
    };
  };
  // A scale is a long chain of dependent instructions, so those of a few rows are found together.
  const int64_t together = windows.taps * windows.channels <= 1024 ? 8 : 2;
  for (int64_t first = 0; first < job.count; first += together) {
    const int64_t end = Least(first + together, job.count);
    for (int64_t i = first; i < end; ++i) {
      // The layer before wrote these long ago, or on another core.
      if (const int64_t ahead = i + together; ahead < job.count) {
        const char* const last = windows.pixels[(windows.taps - 1) * windows.stride + ahead];
        for (int64_t at = 0; at < windows.channels * 4; at += 64) {
          __builtin_prefetch(last + windows.offset + at);
        }
      }
      job.scales[i] = job.range ? fixed : OwnScale(windows.taps, windows.channels, reader(i));
    }
    for (int64_t i = first; i < end; ++i) {
      job.scales[i] = WriteCodes(windows.taps, windows.channels, reader(i), job.scales[i],
                                 job.codes + i * job.stride);
    }
  }
}

// Quantizes pixels of up to kVectors vectors, each with its own dynamic range. Finding a scale
// would take most of their time, so a vector of pixels does that at once, by the steps of
// ScaleOfRange.
template <int kVectors>
[[gnu::flatten, gnu::noinline]] void QuantizeShortPixels(const WindowCodesJob job) {
  const int64_t channels = job.windows.channels;
  const auto load = [&](const float* from, int v) {
    return v + 1 < kVectors ? Load(from + v * kLanes)
                            : LoadFirst(from + v * kLanes, channels - v * kLanes);
  };
  Floats factors[kVectors], values[kLanes][kVectors];
  for (int v = 0; v < kVectors; ++v) factors[v] = job.factors ? load(job.factors, v) : Splat(1.0f);
  for (int64_t first = 0; first < job.count; first += kLanes) {
    const int64_t count = Least(job.count - first, kLanes);
    float depths[kLanes] = {}, highs[kLanes] = {};
    for (int64_t i = 0; i < count; ++i) {
      const char* const pixel = job.windows.pixels[first + i] + job.windows.offset;
      Floats low{}, high{};
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats x = values[i][v] = load(reinterpret_cast<const float*>(pixel), v) * factors[v];
        low = Min(low, x), high = Max(high, x);
      }
      depths[i] = Largest(-low), highs[i] = Largest(high);
    }
    const Floats scales =
        Max((0.5f * Load(highs) + 0.5f * Load(depths)) * (2.0f / 255.0f), Splat(1e-36f));
    const Floats inverses = 1.0f / scales;
    const Ints zero_points = Round(Min(Load(depths) * inverses, Splat(255.0f)));
    const Floats lowest = -__builtin_convertvector(zero_points, Floats);
    for (int64_t i = 0; i < count; ++i) {
      const Floats least = Splat(lowest[i]);
      Ints non_finite{};
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats x = values[i][v];
        non_finite |= (Ints)(x - x);
        StoreCodes(job.codes + (first + i) * job.stride, v * kLanes,
                   Round(Min(Max(x * inverses[i], least), least + 255.0f)) + zero_points[i],
                   channels - v * kLanes);
      }
      job.scales[first + i] = {Any(non_finite) ? __builtin_nanf("") : scales[i], zero_points[i]};
    }
  }
}

void QuantizeWindows(const WindowCodesJob& job) {
  if (job.windows.taps == 1 && job.windows.channels <= kSeveralLanes && !job.range) {
    return WithConstant<Several::kCount>(
        (job.windows.channels + kLanes - 1) / kLanes,
        [&](auto count) { QuantizeShortPixels<decltype(count)::value>(job); });
  }
  job.factors ? QuantizeWindowRows<true>(job) : QuantizeWindowRows<false>(job);
}
