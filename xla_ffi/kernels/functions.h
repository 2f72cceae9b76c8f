// JAX's element-wise functions over all of float32, with its results at zeros, infinities and NaN.
// Those in maths.h are quicker, and hold only over the ranges that activations need.

constexpr float kInfinity = __builtin_inff(), kNotANumber = __builtin_nanf("");

// A comparison gives all ones in the lanes where it holds.
JAXINT8_EACH(operator<(const Several & a, const Several & b), (Floats)(a[i] < b[i]))
JAXINT8_EACH(operator<=(const Several & a, const Several & b), (Floats)(a[i] <= b[i]))
JAXINT8_EACH(operator==(const Several & a, const Several & b), (Floats)(a[i] == b[i]))
JAXINT8_EACH(operator!=(const Several & a, const Several & b), (Floats)(a[i] != b[i]))
JAXINT8_EACH(operator&(const Several & a, const Several & b), (Floats)((Bits)a[i] & (Bits)b[i]))
JAXINT8_EACH(operator|(const Several & a, const Several & b), (Floats)((Bits)a[i] | (Bits)b[i]))
JAXINT8_EACH(operator^(const Several & a, const Several & b), (Floats)((Bits)a[i] ^ (Bits)b[i]))
JAXINT8_EACH(Where(const Several& holds, const Several& a, const Several& b),
             (Ints)holds[i] < 0 ? a[i] : b[i])
JAXINT8_EACH(Root(const Several& a), Root(a[i]))
JAXINT8_EACH(LowBitAsSign(const Several& a), (Floats)((Bits)a[i] << 31))

// Turns a comparison's mask into 0 and 1, which is how a program holds booleans.
inline Several Truth(const Several& holds) { return holds & 1.0f; }
inline Several WithSignOf(const Several& size, const Several& x) { return size ^ (x & -0.0f); }
// Returns y, or x where x is a zero, so that a function keeps the sign of zero.
inline Several KeepingZeros(const Several& x, const Several& y) { return Where(x == 0.0f, x, y); }

// JAX's minimum and maximum. The two operand orders differ only at a NaN or at zeros of unlike
// sign. Their bits together keep NaN and -0.
inline Several Smaller(const Several& a, const Several& b) { return Min(a, b) | Min(b, a); }
inline Several Larger(const Several& a, const Several& b) {
  const Several one = Max(a, b), other = Max(b, a);
  return WithSignOf(one | other, one ^ other);
}

// Recomputes the lanes that `needs` marks with a scalar function of the C library.
[[gnu::noinline]] void MendLanes(float* y, const float* needs, const float* a, const float* b,
                                 float (*function)(float, float)) {
  for (int lane = 0; lane < kSeveralLanes; ++lane) {
    if (needs[lane] != 0) y[lane] = function(a[lane], b[lane]);
  }
}

inline Several Mended(const Several& y, const Several& needs, const Several& a, const Several& b,
                      float (*function)(float, float)) {
  if (!Any((Ints)needs[0] | (Ints)needs[1] | (Ints)needs[2] | (Ints)needs[3])) return y;
  float lanes[4][kSeveralLanes];
  Store(lanes[0], y), Store(lanes[1], needs), Store(lanes[2], a), Store(lanes[3], b);
  MendLanes(lanes[0], lanes[1], lanes[2], lanes[3], function);
  return LoadSeveral(lanes[0]);
}

inline Several RoundToEven(const Several& x) {
  constexpr float kWhole = 8388608;  // From here on, every float is an integer.
  const Several size = Absolute(x);
  return WithSignOf(Where(size < kWhole, size + kWhole - kWhole, size), x);
}

inline Several Floor(const Several& x) {
  const Several nearest = RoundToEven(x);
  return nearest - Truth(x < nearest);
}

inline Several RoundAway(const Several& x) {
  const Several size = Absolute(x), whole = Floor(size);
  return WithSignOf(whole + Truth(0.5f <= size - whole), x);
}

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
constexpr float kToWhole = 12582912;  // Adding this rounds to an integer, left in the low bits.

// 2^(n + fraction). The integer n is applied in two halves, so that it may overflow or vanish.
inline Several PowerOfTwo(const Several& n, const Several& fraction) {
  constexpr float kBias = kToWhole + 127;
  const Several half = MulAdd(n, 0.5f, kBias);
  const Exp2Parts<Several> e = SplitExp2(fraction);
  return MulAdd(e.power, e.rest, e.power) * LowBitsAsExponent(half) *
         LowBitsAsExponent(n - (half - kBias) + kBias);
}

inline Several WholeExp2(const Several& unclamped) {
  const Several x = Clamp(unclamped, -151.0f, 129.0f), n = x + kToWhole - kToWhole;
  return PowerOfTwo(n, x - n);
}

inline Several WholeExp(const Several& unclamped) {
  const Several x = Clamp(unclamped, -104.0f, 89.0f), n = MulAdd(x, kLog2E, kToWhole) - kToWhole;
  return PowerOfTwo(n, MulAdd(n, -kLn2Low, MulAdd(n, -kLn2High, x)) * kLog2E);
}

inline Several ExpMinusOne(const Several& x) {
  const Exp2Parts<Several> e = SplitExp2(Clamp(x * kLog2E, -2.0f, 2.0f));
  return Where(Absolute(x) < 1.0f, MulAdd(e.power, e.rest, e.power - 1.0f), WholeExp(x) - 1.0f);
}

// x = m 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
inline Several Log(const Several& x) {
  const auto exponent = [&](int i) { return (Ints)((Bits)x[i] - 0x3f3504f3) >> 23; };
  const Several e =
      Several::Of([&](int i) { return __builtin_convertvector(exponent(i), Floats); });
  const Several m =
      Several::Of([&](int i) { return (Floats)((Bits)x[i] - ((Bits)exponent(i) << 23)); });
  const Several s = (m - 1.0f) / (m + 1.0f), square = s * s;
  Several p = 2.0f / 9;
  for (int n = 7; n > 0; n -= 2) p = MulAdd(p, square, 2.0f / n);
  const Several y = Where(x < kInfinity, MulAdd(e, kLn2High, MulAdd(e, kLn2Low, p * s)), x);
  return Where(x < __FLT_MIN__, Where(x < 0.0f, kNotANumber, -kInfinity), y);
}

// Returns log(1 + x). The second term restores what rounding 1 + x lost.
inline Several LogOnePlus(const Several& x) {
  const Several sum = x + 1.0f, lost = (x - (sum - 1.0f)) / sum;
  return Log(sum) + (lost & (lost == lost));
}

inline Several Power(const Several& a, const Several& b) {
  const Several y = WholeExp(b * Log(a));
  const Several needs = (y != y) | (WithSignOf(1.0f, a) < 0.0f);
  return Mended(y, needs, a, b, [](float x, float power) { return __builtin_powf(x, power); });
}

// erfc x = t exp(p(2t - 1) - x^2) for t = 2 / (2 + x), with p fitted for x from 0 to 10.
inline Several Erfc(const Several& x) {
  constexpr float kTerms[] = {-1.234698469e-04f, -2.047701707e-03f, 1.700828899e-03f,
                              8.726912880e-03f,  -9.853529816e-03f, -4.688234351e-02f,
                              4.734153742e-02f,  6.726427032e-01f,  -6.717940611e-01f};
  const Several t = 2.0f / (Absolute(x) + 2.0f), u = MulAdd(t, 2.0f, -1.0f);
  Several p = 2.891726325e-04f;
  for (const float term : kTerms) p = MulAdd(p, u, term);
  const Several y = t * WholeExp(MulAdd(-x, x, p));
  return Where(x < 0.0f, 2.0f - y, y);
}

// Near zero, 1 - erfc x would cancel, so a short Taylor series is used there.
inline Several Erf(const Several& x) {
  constexpr float kTerms[] = {1.0f / 216, -1.0f / 42, 1.0f / 10, -1.0f / 3, 1};
  Several p = -1.0f / 1320;
  for (const float term : kTerms) p = MulAdd(p, x * x, term);
  const Several size = Absolute(x);
  return Where(size < 0.5f, p * x * 1.12837917f, WithSignOf(1.0f - Erfc(size), x));
}

// Returns sin x or cos x. The distance from x to the function's nearest zero is within a quarter
// turn, where the series is short.
template <bool kCosine>
inline Several Sine(const Several& x) {
  constexpr float kPi[] = {3.14159274f, -8.74227766e-8f, -3.43024902e-15f};
  constexpr float kTerms[] = {-1.0f / 39916800, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6};
  const Several rounded = MulAdd(x, 0.318309886f, kCosine ? 0.5f : 0.0f) + kToWhole;
  const Several half_turns = rounded - kToWhole - (kCosine ? 0.5f : 0.0f);
  Several r = x, p = 1.0f / 6227020800;
  for (const float part : kPi) r = MulAdd(half_turns, -part, r);
  for (const float term : kTerms) p = MulAdd(p, r * r, term);
  return Mended(
      MulAdd(p * (r * r), r, r) ^ LowBitAsSign(rounded), 1e5f < Absolute(x), x, x,
      [](float far, float) { return kCosine ? __builtin_cosf(far) : __builtin_sinf(far); });
}
