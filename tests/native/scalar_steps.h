// The operation table in double precision, one value at a time.
#pragma once

#include <cmath>
#include <string_view>

namespace jaxint8 {

using ScalarStep = double (*)(double a, double b, double c);

// Null for a line that is not here. Those that reduce give the way to combine two values.
inline ScalarStep ScalarStepOf(std::string_view name) {
#define STEP(own, expression) \
  if (name == #own)           \
    return [](double a, double b, double c) -> double { return (void)b, (void)c, expression; };
#define FROM_C(own) STEP(own, std::own(a))
  // clang-format off
  FROM_C(abs) FROM_C(floor) FROM_C(ceil) FROM_C(sqrt) FROM_C(cbrt) FROM_C(exp) FROM_C(exp2)
  FROM_C(expm1) FROM_C(log) FROM_C(log1p) FROM_C(erf) FROM_C(erfc) FROM_C(sin) FROM_C(cos)
  FROM_C(tan) FROM_C(asin) FROM_C(acos) FROM_C(atan) FROM_C(tanh) FROM_C(sinh) FROM_C(cosh)
  FROM_C(asinh) FROM_C(acosh) FROM_C(atanh)
  STEP(copy, a) STEP(add, a + b) STEP(sub, a - b) STEP(mul, a * b) STEP(div, a / b)
  STEP(max, std::fmax(a, b)) STEP(min, std::fmin(a, b)) STEP(sign, (a > 0) - (a < 0))
  STEP(round, std::rint(a)) STEP(round_away, std::round(a)) STEP(rsqrt, 1 / std::sqrt(a))
  STEP(pow, std::pow(a, b)) STEP(atan2, std::atan2(a, b)) STEP(rem, std::fmod(a, b))
  STEP(lt, a < b) STEP(le, a <= b) STEP(gt, a > b) STEP(ge, a >= b) STEP(eq, a == b)
  STEP(ne, a != b) STEP(is_finite, std::isfinite(a)) STEP(not, 1 - a) STEP(select, a ? c : b)
  STEP(relu, std::fmax(a, 0)) STEP(leaky_relu, a < 0 ? a * b : a)
  STEP(sigmoid, 1 / (1 + std::exp(-a))) STEP(silu, a / (1 + std::exp(-a)))
  STEP(gelu, a / 2 * (1 + std::tanh(0.7978845608 * (a + 0.044715 * a * a * a))))
  STEP(exact_gelu, a / 2 * std::erfc(-a / std::sqrt(2)))
  STEP(hard_swish, a * std::fmin(std::fmax(a + 3, 0), 6) / 6)
  STEP(sum_channels, a + b) STEP(max_channels, std::fmax(a, b)) STEP(repeat_channels, a)
  STEP(take_channels, a) STEP(sum_pixels, a + b) STEP(max_pixels, std::fmax(a, b))
#undef FROM_C
#undef STEP
  return nullptr;
  // clang-format on
}

// Of a finite bfloat16 or float16.
inline double HalfValue(int bits, bool is_bfloat16) {
  const int digits = is_bfloat16 ? 7 : 10, exponent = (bits & 0x7fff) >> digits;
  const int fraction = (bits & ((1 << digits) - 1)) + (exponent ? 1 << digits : 0);
  const int power = (exponent ? exponent : 1) - (is_bfloat16 ? 127 : 15) - digits;
  return std::ldexp(bits >> 15 ? -fraction : fraction, power);
}

}  // namespace jaxint8
