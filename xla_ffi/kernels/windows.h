// Depthwise convolution and pooling, which reduce each channel of a window alone.

template <Reduction kReduction, int kRows, int kVectors, bool kPartial>
[[gnu::noinline]] void WindowBlock(const WindowJob& job, int64_t row, int64_t channel) {
  constexpr bool kCodes = kReduction == Reduction::kCodesTimesWeights;
  constexpr int64_t kBytes = kCodes ? 1 : sizeof(float);
  const Windows windows = job.windows;
  Floats sums[kRows][kVectors];
  for (auto& own : sums) {
    for (Floats& sum : own) sum = Splat(kReduction == Reduction::kMaximum ? -kInfinity : 0.0f);
  }
  int64_t tap = 0;
  do {
    Floats weights[kVectors] = {};
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = tap * job.weight_stride + channel + v * kLanes;
      if constexpr (kCodes) {
        weights[v] = (Floats)WidenWeights(static_cast<const int8_t*>(job.weights) + at);
      } else if constexpr (kReduction == Reduction::kFloatsTimesWeights) {
        weights[v] = Load(static_cast<const float*>(job.weights) + at);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const char* const pixel =
          windows.pixels[tap * windows.stride + row + r] + windows.offset + channel * kBytes;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Floats& sum = sums[r][v];
        if constexpr (kCodes) {
          sum = (Floats)MulAddWidened(WidenCodes(pixel + v * kLanes), (Ints)weights[v], (Ints)sum);
        } else {
          const float* const at = reinterpret_cast<const float*>(pixel) + v * kLanes;
          const Floats x = kPartial ? LoadFirst(at, windows.channels - channel) : Load(at);
          if constexpr (kReduction == Reduction::kFloatsTimesWeights)
            sum = MulAdd(x, weights[v], sum);
          if constexpr (kReduction == Reduction::kMaximum) sum = x != x ? x : Max(x, sum);
          if constexpr (kReduction == Reduction::kSum) sum += x;
        }
      }
    }
  } while (++tap < windows.taps);
  const int64_t stride = job.out_stride;
  float* const out = static_cast<float*>(job.out) + row * stride + channel;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) Store(out + r * stride + v * kLanes, sums[r][v]);
  }
}

template <Reduction kReduction, int kRows>
void WindowRows(const WindowJob& job, int64_t row) {
  // Codes may be read past their end, and floats may not.
  const bool rounds_up = kReduction == Reduction::kCodesTimesWeights;
  const int64_t vectors = (job.windows.channels + (rounds_up ? kLanes - 1 : 0)) / kLanes;
  for (int64_t v = 0; v < vectors; v += kFloatTileVectors) {
    WithConstant<kFloatTileVectors>(vectors - v, [&](auto count) {
      WindowBlock<kReduction, kRows, decltype(count)::value, false>(job, row, v * kLanes);
    });
  }
  if (vectors * kLanes < job.windows.channels) {
    WindowBlock<kReduction, kRows, 1, true>(job, row, vectors * kLanes);
  }
}

void ReduceWindows(const WindowJob& job) {
  WithConstant<4>(static_cast<int>(job.reduction) + 1, [&](auto number) {
    constexpr Reduction kReduction{decltype(number)::value - 1};
    int64_t row = 0;
    for (; row + 6 <= job.rows; row += 6) WindowRows<kReduction, 6>(job, row);
    for (; row < job.rows; ++row) WindowRows<kReduction, 1>(job, row);
  });
}

void OrderDepth(uint8_t* codes, int64_t count) {
  using Eights = uint64_t __attribute__((vector_size(sizeof(Floats))));
  for (int64_t at = 0; at < count; at += sizeof(Floats)) {
    float* const own = reinterpret_cast<float*>(codes + at);
    const Eights eights = (Eights)Load(own);
    const Eights differing = (eights ^ eights >> 16) & 0xffff0000;  // Swaps 2 3 with 4 5.
    Store(own, (Floats)(eights ^ differing ^ differing << 16));
  }
}
