// The epilogue of a product, run while its tile is still in cache.

template <Activation kActivation, typename V>
[[gnu::always_inline]] inline V Activate(V x) {
  if constexpr (kActivation == Activation::kRelu) return Max(Floats{}, x);
  if constexpr (kActivation == Activation::kGelu) return Gelu(x);
  if constexpr (kActivation == Activation::kTanh) return Tanh(x);
  if constexpr (kActivation == Activation::kSigmoid) return Sigmoid(x);
  if constexpr (kActivation == Activation::kSilu) return Silu(x);
  if constexpr (kActivation == Activation::kExactGelu) return ExactGelu(x);
  if constexpr (kActivation == Activation::kHardSwish)
    return x * Clamp(MulAdd(x, Splat(1.0f / 6), Splat(0.5f)), 0.0f, 1.0f);
  return x;
}

template <typename Body>
inline void WithActivation(Activation activation, const Body& body) {
  WithConstant<static_cast<int>(Activation::kLast) + 1>(
      static_cast<int>(activation) + 1, [&](auto number) { body(Constant<number.value - 1>{}); });
}

// Dequantizes a tile's sums, and applies the bias, activation and residual. The job is copied so
// that stores cannot alias its fields.
template <Activation kActivation>
[[gnu::flatten]] void FinishRows(const FinishJob job) {
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* const sums = static_cast<const float*>(job.sums) + row * job.sums_stride;
    const float* const residual = job.residual ? job.residual + row * job.residual_stride : nullptr;
    float* const out = job.out + row * job.out_stride;
    const RowScale scale = job.row_scales ? job.row_scales[row] : RowScale{};
    const Bits zero_point = (Bits)Splat(scale.zero_point);
    const auto dequantize = [&](int64_t n, Floats bias) __attribute__((always_inline)) {
      if (!job.row_scales) return Load(sums + n) + bias;
      const Bits column_sums = (Bits)Load(reinterpret_cast<const float*>(job.column_sums + n));
      const Ints centred = (Ints)((Bits)Load(sums + n) - zero_point * column_sums);
      return MulAdd(__builtin_convertvector(centred, Floats) * Load(job.column_scales + n),
                    Splat(scale.scale), bias);
    };
    int64_t first = 0;
    for (; first + kSeveralLanes <= job.columns; first += kSeveralLanes) {
      const Several y = Activate<kActivation>(Several::Of([&](int i) {
        const int64_t n = first + i * kLanes;
        return dequantize(n, job.bias ? Load(job.bias + n) : Floats{});
      }));
      Store(out + first, residual ? y + LoadSeveral(residual + first) : y);
    }
    ForEachVector(job.columns - first, [&](int64_t rest, const auto& load) {
      const int64_t n = first + rest;
      Floats y = Activate<kActivation>(dequantize(n, job.bias ? load(job.bias + n) : Floats{}));
      if (residual) y += load(residual + n);
      n + kLanes <= job.columns ? Store(out + n, y) : StoreFirst(out + n, y, job.columns - n);
    });
  }
}

void Finish(const FinishJob& job) {
  WithActivation(job.activation, [&](auto kind) { FinishRows<Activation{kind.value}>(job); });
}
