// `Several` is four vectors that go through each arithmetic step together.
//
// An exponential is a long chain of dependent instructions, and a core looks only two or three such
// chains ahead. Interleaving them in the source makes GELU and softmax about twice as fast.

inline Floats Splat(float value) { return value - Floats{}; }
inline Ints Splat(int32_t value) { return value - Ints{}; }
inline int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
inline Floats Absolute(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
inline Floats FirstOf(Floats x, int64_t count) {
  return LoadFirst(reinterpret_cast<const float*>(&x), count);
}
inline Floats LowBitsAsExponent(Floats x) { return (Floats)((Bits)x << 23); }

struct Several {
  static constexpr int kCount = 4;
  Floats parts[kCount];

  Several() = default;
  [[gnu::always_inline]] Several(Floats x) : parts{x, x, x, x} {}
  [[gnu::always_inline]] Several(float x) : Several(Splat(x)) {}

  template <typename Make>
  [[gnu::always_inline]] static Several Of(const Make& make) {
    Several made;
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) made.parts[i] = make(i);
    return made;
  }
  Floats operator[](int i) const { return parts[i]; }
};

#define JAXINT8_EACH(signature, expression)                \
  [[gnu::always_inline]] inline Several signature {        \
    return Several::Of([&](int i) { return expression; }); \
  }
JAXINT8_EACH(operator+(const Several & a, const Several & b), a[i] + b[i])
JAXINT8_EACH(operator-(const Several & a, const Several & b), a[i] - b[i])
JAXINT8_EACH(operator*(const Several & a, const Several & b), a[i] * b[i])
JAXINT8_EACH(operator/(const Several & a, const Several & b), a[i] / b[i])
JAXINT8_EACH(operator-(const Several & a), -a[i])
JAXINT8_EACH(Min(const Several& a, const Several& b), Min(a[i], b[i]))
JAXINT8_EACH(Max(const Several& a, const Several& b), Max(a[i], b[i]))
JAXINT8_EACH(MulAdd(const Several& a, const Several& b, const Several& c), MulAdd(a[i], b[i], c[i]))
JAXINT8_EACH(Absolute(const Several& a), Absolute(a[i]))
JAXINT8_EACH(LowBitsAsExponent(const Several& a), LowBitsAsExponent(a[i]))

constexpr int64_t kSeveralLanes = Several::kCount * kLanes;

[[gnu::always_inline]] inline Several LoadSeveral(const float* from) {
  return Several::Of([&](int i) { return Load(from + i * kLanes); });
}

[[gnu::always_inline]] inline void Store(float* to, const Several& x) {
#pragma GCC unroll 4
  for (int i = 0; i < Several::kCount; ++i) Store(to + i * kLanes, x[i]);
}
