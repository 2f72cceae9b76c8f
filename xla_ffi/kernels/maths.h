// Elementwise functions over `Floats` or `Several`. NaN in gives NaN out.
// Like every *.h beside it but kernels.h, this is included inside an ISA's unnamed namespace.

// Min and Max return their second operand when either is NaN.
template <typename V>
[[gnu::always_inline]] inline V Clamp(V x, float low, float high) {
  return Min(Splat(high), Max(Splat(low), x));
}

// Adding this rounds to an integer, and leaves the biased exponent in the low bits.
constexpr float kRounder = 12582912.0f + 127.0f;

// 2^t = power * (1 + rest), for t from -126 to 127. Keeping `rest` apart keeps tanh precise near
// zero.
template <typename V>
struct Exp2Parts {
  V power, rest;
};

template <typename V>
[[gnu::always_inline]] inline Exp2Parts<V> SplitExp2(V t) {
  const V shifted = t + kRounder;
  const V r = t - (shifted - kRounder);
  // Minimax fit of (2^r - 1) / r on [-0.5, 0.5].
  V p = Splat(1.54035127e-04f);
  p = MulAdd(p, r, Splat(1.33907359e-03f));
  p = MulAdd(p, r, Splat(9.61823750e-03f));
  p = MulAdd(p, r, Splat(5.55035743e-02f));
  p = MulAdd(p, r, Splat(2.40226498e-01f));
  p = MulAdd(p, r, Splat(6.93147188e-01f));
  return {LowBitsAsExponent(shifted), p * r};
}

constexpr float kLog2E = 1.44269504f;

// Returns 2^t for t <= 0. It gives zero from -126.5 down, where the exponent's bits are all clear.
template <typename V>
[[gnu::always_inline]] inline V Exp2(V t) {
  const Exp2Parts<V> e = SplitExp2(Max(Splat(-127.0f), t));
  return MulAdd(e.power, e.rest, e.power);
}

template <typename V>
[[gnu::always_inline]] inline V Exp(V x) {
  return Exp2(x * kLog2E);
}

template <typename V>
[[gnu::always_inline]] inline V Sigmoid(V x) {
  // XLA's threads flush 2^-127 to zero, so a huge negative x times its sigmoid is zero too.
  const Exp2Parts<V> e = SplitExp2(Clamp(x * -kLog2E, -126.0f, 127.0f));
  return 1.0f / MulAdd(e.power, e.rest, e.power + 1.0f);
}

// x / (1 + e^-x). Unlike tanh, it needs no precision near zero, so its polynomial is shorter.
template <typename V>
[[gnu::always_inline]] inline V Silu(V x) {
  const V t = Clamp(x * -kLog2E, -126.0f, 128.0f);  // The power is infinite at 128.
  const V shifted = t + kRounder;
  const V r = t - (shifted - kRounder);
  // Minimax fit of 2^r on [-0.5, 0.5], to within 1e-7 of it.
  V p = Splat(1.32647274e-03f);
  p = MulAdd(p, r, Splat(9.67151297e-03f));
  p = MulAdd(p, r, Splat(5.55073375e-02f));
  p = MulAdd(p, r, Splat(2.40222421e-01f));
  p = MulAdd(p, r, Splat(6.93146978e-01f));
  p = MulAdd(p, r, Splat(1.0f));
  return x / MulAdd(LowBitsAsExponent(shifted), p, Splat(1.0f));
}

template <typename V>
[[gnu::always_inline]] inline V Tanh(V x) {
  const Exp2Parts<V> e = SplitExp2(Clamp(x * (2 * kLog2E), -60.0f, 60.0f));
  const V exp_minus_one = MulAdd(e.power, e.rest, e.power - 1.0f);
  return exp_minus_one / (exp_minus_one + 2.0f);
}

// jax.nn.gelu's default, the tanh form, written with (1 + tanh u) / 2 = sigmoid 2u.
template <typename V>
[[gnu::always_inline]] inline V Gelu(V x) {
  constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
  return x * Sigmoid(x * MulAdd(x * x, Splat(kCubic), Splat(kLinear)));
}

// x P(x) = max(x, 0) - |x| P(-|x|) for the normal distribution, to within 6e-7.
template <typename V>
[[gnu::always_inline]] inline V ExactGelu(V x) {
  const V t = Min(Splat(14.0f), Absolute(x));
  // Minimax fit of log2 P(-t), weighted by its effect on the result.
  V p = Splat(-4.916150786e-04f);
  p = MulAdd(p, t, Splat(7.223905593e-03f));
  p = MulAdd(p, t, Splat(-5.220950220e-02f));
  p = MulAdd(p, t, Splat(-4.595317562e-01f));
  p = MulAdd(p, t, Splat(-1.151022754e+00f));
  return MulAdd(-t, Exp2(MulAdd(p, t, Splat(-1.0f))), Max(Splat(0.0f), x));
}

// Calls body(offset, load) over [0, count). `load` reads a vector, with zeros past the end.
template <typename Body>
inline void ForEachVector(int64_t count, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) {
    body(offset, [](const float* from) { return Load(from); });
  }
  if (offset < count) {
    body(offset, [=](const float* from) { return LoadFirst(from, count - offset); });
  }
}
