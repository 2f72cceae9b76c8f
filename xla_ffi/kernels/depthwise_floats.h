// A depthwise convolution of floats with a square window. Each value is loaded once for a line of
// taps, and added to all the windows of a block that hold it. Padding is skipped.

template <int kTaps, int kStride, int kBlock, bool kPartial>
[[gnu::noinline]] void SlideFloatBlocks(const DepthwiseJob& shared, const Floats* weights,
                                        int64_t channel) {
  const DepthwiseJob job = shared;  // So that stores cannot alias its fields.
  const float* const image = static_cast<const float*>(job.image) + channel;
  const uint64_t end = job.width * job.stride;
  float* out = static_cast<float*>(job.sums) + channel;
  for (int64_t top = job.top; top < job.top + job.lines * kStride; top += kStride) {
    const int64_t first_tap = top < 0 ? -top : 0, taps = Least(job.height - top, kTaps);
    for (int64_t x = 0; x < job.outputs; x += kBlock) {
      Floats sums[kBlock] = {};
      for (int64_t tap = first_tap; tap < taps; ++tap) {
        const float* const line = image + (top + tap) * end;
        Floats own[kTaps];
#pragma GCC unroll 8
        for (int i = 0; i < kTaps; ++i) own[i] = weights[tap * kTaps + i];
        uint64_t offset = (job.left + x * kStride) * job.stride;
#pragma GCC unroll 32
        for (int at = 0; at < (kBlock - 1) * kStride + kTaps; ++at, offset += job.stride) {
          asm("" : "+r"(offset));  // Or GCC keeps each offset and each comparison on the stack.
          if (__builtin_expect(offset >= end, false)) continue;
          const Floats value =
              kPartial ? LoadFirst(line + offset, job.channels - channel) : Load(line + offset);
#pragma GCC unroll 8
          for (int i = 0; i < kBlock; ++i) {
            const int across = at - i * kStride;
            if (across >= 0 && across < kTaps) sums[i] = MulAdd(value, own[across], sums[i]);
          }
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kBlock; ++i) {
        if (x + i < job.outputs) Store(out, sums[i]), out += job.sums_stride;
      }
    }
  }
}

template <int kTaps, int kStride>
void SlideFloatsOf(const DepthwiseJob& job) {
  const bool by_sevens = (job.outputs + 6) / 7 * 7 < (job.outputs + 7) / 8 * 8;
  for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
    const int64_t count = Least(job.channels - channel, kLanes);
    Floats weights[kTaps * kTaps], scales{};
    if (job.scales) scales = LoadFirst(job.scales + channel, count);
    if (job.smoothing) scales *= LoadFirst(job.smoothing + channel, count);
    for (int64_t tap = 0, at = channel; tap < kTaps * kTaps; ++tap, at += job.weight_stride) {
      if (job.scales) {
        const uint8_t* const bytes = static_cast<const uint8_t*>(job.weights) + at;
        const Ints values = (Ints)((Bits)LoadBytePairs(bytes, bytes) << 24) >> 24;
        weights[tap] = __builtin_convertvector(values, Floats) * scales;
      } else {
        weights[tap] = Load(static_cast<const float*>(job.weights) + at);
      }
    }
    (count < kLanes ? SlideFloatBlocks<kTaps, kStride, 7, true>
     : by_sevens    ? SlideFloatBlocks<kTaps, kStride, 7, false>
                    : SlideFloatBlocks<kTaps, kStride, 8, false>)(job, weights, channel);
  }
}

void SlideFloats(const DepthwiseJob& job) {
  WithConstant<3>(job.taps / 2, [&](auto half) {
    constexpr int kTaps = 2 * decltype(half)::value + 1;
    job.step == 1 ? SlideFloatsOf<kTaps, 1>(job) : SlideFloatsOf<kTaps, 2>(job);
  });
}
