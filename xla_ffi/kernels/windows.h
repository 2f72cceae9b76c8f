// Depthwise convolution, pooling and resizing, which reduce each channel of a window alone.

template <Reduction kReduction, int kRows, int kVectors, bool kPartial>
[[gnu::noinline]] void WindowBlock(const WindowJob& job, int64_t row, int64_t channel) {
  const Windows windows = job.windows;
  Floats sums[kRows][kVectors];
  for (auto& own : sums) {
    for (Floats& sum : own) sum = Splat(kReduction == Reduction::kMaximum ? -kInfinity : 0.0f);
  }
  int64_t tap = 0;
  do {
    Floats weights[kVectors] = {};
    if constexpr (kReduction == Reduction::kFloatsTimesWeights) {
      const float* const own = static_cast<const float*>(job.weights) + tap * job.weight_stride;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) weights[v] = Load(own + channel + v * kLanes);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const char* const pixel = windows.pixels[tap * windows.stride + row + r] + windows.offset;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Floats& sum = sums[r][v];
        const float* const at = reinterpret_cast<const float*>(pixel) + channel + v * kLanes;
        const Floats x = kPartial ? LoadFirst(at, windows.channels - channel) : Load(at);
        if constexpr (kReduction == Reduction::kFloatsTimesWeights)
          sum = MulAdd(x, weights[v], sum);
        if constexpr (kReduction == Reduction::kMaximum) sum = x != x ? x : Max(x, sum);
        if constexpr (kReduction == Reduction::kSum) sum += x;
        if constexpr (kReduction == Reduction::kWeightedSum) {
          const float* const own = static_cast<const float*>(job.weights) + tap * job.weight_stride;
          sum = MulAdd(x, Splat(own[row + r]), sum);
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
  const int64_t vectors = job.windows.channels / kLanes;
  for (int64_t v = 0; v < vectors; v += kFloatTileVectors) {
    WithConstant<kFloatTileVectors>(vectors - v, [&](auto count) {
      WindowBlock<kReduction, kRows, decltype(count)::value, false>(job, row, v * kLanes);
    });
  }
  if (vectors * kLanes < job.windows.channels) {
    WindowBlock<kReduction, kRows, 1, true>(job, row, vectors * kLanes);
  }
}

// A depthwise convolution of codes, for four vectors of channels at once. Each 32-bit lane holds
// four channels, and the weights of three are zeroed in turn, which costs less than widening the
// codes.
template <int kRows>
[[gnu::noinline]] void DepthwiseBlock(const WindowJob& job, int64_t row, int64_t channel) {
  const Windows windows = job.windows;
  const auto load = [](const void* at) { return (Ints)Load(static_cast<const float*>(at)); };
  Ints sums[kRows][4] = {};
  int64_t tap = 0;
  do {
    const Ints all =
        load(static_cast<const int8_t*>(job.weights) + tap * job.weight_stride + channel);
    const Ints weights[4] = {all & 0xff, all & 0xff00, all & 0xff0000, all & ~0xffffff};
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Ints codes =
          load(windows.pixels[tap * windows.stride + row + r] + windows.offset + channel);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) MulAddOneByte(codes, weights[i], sums[r][i]);
    }
  } while (++tap < windows.taps);
  const int64_t stride = job.out_stride;
  float* const out = static_cast<float*>(job.out) + row * stride + channel;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    const Ints* const own = sums[r];
    const Ints even[2] = {Zip<0>(own[0], own[2]), Zip<1>(own[0], own[2])};
    const Ints odd[2] = {Zip<0>(own[1], own[3]), Zip<1>(own[1], own[3])};
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) {
      if (channel + v * kLanes >= windows.channels) break;
      const Ints a = even[v / 2], b = odd[v / 2];
      Store(out + r * stride + v * kLanes, (Floats)(v % 2 ? Zip<1>(a, b) : Zip<0>(a, b)));
    }
  }
}

void ReduceWindows(const WindowJob& job) {
  if (job.reduction == Reduction::kCodesTimesWeights) {
    for (int64_t channel = 0; channel < job.windows.channels; channel += 4 * kLanes) {
      ForEachRowGroup<kDepthwiseRows>(job.rows, [&](auto height, int64_t row) {
        DepthwiseBlock<decltype(height)::value>(job, row, channel);
      });
    }
    return;
  }
  WithConstant<4>(static_cast<int>(job.reduction), [&](auto number) {
    constexpr Reduction kReduction{decltype(number)::value};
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
