// A depthwise convolution along one line of an image. See program/depthwise.h.

template <bool kSigned>
[[gnu::always_inline]] inline void PairUpLine(const PairsJob job) {
  const auto pixel = [&](int64_t at) {
    return at >= 0 && at < job.size ? job.line + at * job.stride : job.padding;
  };
  const auto pair_up = [&](int64_t channels) __attribute__((always_inline)) {
    float* out = reinterpret_cast<float*>(job.out);
    for (int64_t pair = 0; pair < job.pairs; ++pair, out += kPairedChannels) {
      const uint8_t *const a = pixel(job.first + 2 * pair), *const b =
                                                                pixel(job.first + 2 * pair + 1);
      if (job.ahead) {
        __builtin_prefetch(a + job.ahead + channels - 1);
        __builtin_prefetch(b + job.ahead + channels - 1);
      }
      for (int64_t n = 0; n < channels; n += kLanes) {
        const Bits both = (Bits)LoadBytePairs(a + n, b + n);
        Store(out + n, (Floats)(kSigned ? both | (both & 0x00800080) * 0x1fe : both));
      }
    }
  };
  job.channels == kPairedChannels ? pair_up(kPairedChannels) : pair_up(job.channels);
}

void PairUp(const PairsJob& job) { job.is_signed ? PairUpLine<true>(job) : PairUpLine<false>(job); }

// Computes kSteps steps along a line. Each step is two pixels, and gives kPhases outputs.
template <int kPhases, int kSteps>
[[gnu::noinline]] void SlideBlock(const SlideJob& shared, int64_t step) {
  const SlideJob job = shared;  // So that stores cannot alias its fields.
  const auto load = [](const int32_t* at) {
    return (Ints)Held(Load(reinterpret_cast<const float*>(at)));
  };
  float* const out = reinterpret_cast<float*>(job.sums) + step * kPhases * kPairedChannels;
  for (int64_t n = 0; n < job.channels; n += kLanes) {
    Ints sums[kSteps * kPhases] = {};
    const int32_t* weights = job.weights + n;
    int64_t tap = 0;
    do {
      const int32_t* const pairs = job.pairs[tap] + step * kPairedChannels + n;
      const Ints own[2] = {load(weights),
                           load(weights + (kPhases - 1) * job.taps * kPairedChannels)};
#pragma GCC unroll 8
      for (int i = 0; i < kSteps; ++i) {
        const Ints codes = load(pairs + i * kPairedChannels);
#pragma GCC unroll 2
        for (int phase = 0; phase < kPhases; ++phase) {
          MulAddShorts(codes, own[phase], sums[i * kPhases + phase]);
        }
      }
      weights += kPairedChannels;
    } while (++tap < job.taps);
#pragma GCC unroll 8
    for (int i = 0; i < kSteps * kPhases; ++i)
      Store(out + i * kPairedChannels + n, (Floats)sums[i]);
  }
}

template <int kPhases>
void SlideSteps(const SlideJob& job) {
  ForEachRowGroup<8 / kPhases>(job.steps, [&](auto count, int64_t step) {
    SlideBlock<kPhases, decltype(count)::value>(job, step);
  });
}

void Slide(const SlideJob& job) { job.phases == 2 ? SlideSteps<2>(job) : SlideSteps<1>(job); }
