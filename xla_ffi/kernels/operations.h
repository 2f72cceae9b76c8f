// Every step that a program can hold. jaxint8/_program/ops.py says which primitives each one is.
// In an element-wise line, a, b and c are the operands, as `Several` vectors, or as floats
// in a scalar one.

constexpr int32_t CodeOf(const char* name) {
  uint32_t hash = 2166136261;
  for (; *name; ++name) hash = (hash ^ *name) * 16777619;
  return hash >> 1;
}

// Applies a scalar function, for those that are too rare in models to be worth vector code.
void MapOneByOne(const RowJob& job, int operands, float (*function)(float, float)) {
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t n = 0; n < job.columns; ++n) {
      const auto read = [&](const RowOperand& x) {
        return x.data[row * x.stride + n * !x.repeats];
      };
      job.out[row * job.out_stride + n] =
          function(read(job.operands[0]), read(job.operands[operands - 1]));
    }
  }
}

// clang-format off
#define JAXINT8_ON_ROWS(loop, expression)                                    \
  [](const RowJob& job) {                                                    \
    loop(job, [](const Several& a, [[maybe_unused]] const Several& b,        \
                 [[maybe_unused]] const Several& c = 0.0f) -> Several { return expression; }); }
#define ELEMENT(name, operands, expression) \
  {name, CodeOf(name), operands, Reach::kElement, JAXINT8_ON_ROWS(MapElements<operands>, expression)}
#define SCALAR(name, operands, expression)                                   \
  {name, CodeOf(name), operands, Reach::kElement, [](const RowJob& job) {    \
    MapOneByOne(job, operands, [](float a, [[maybe_unused]] float b) { return expression; }); }}
#define BUILT_IN(name, activation, operands, expression)                     \
  {name, CodeOf(name), operands, Reach::kElement,                            \
   JAXINT8_ON_ROWS(MapElements<operands>, expression), Activation::activation}
#define ACTIVATION(name, activation) \
  BUILT_IN(name, activation, 1, Activate<Activation::activation>(a))
#define PIXEL(name, reach, run) {name, CodeOf(name), 1, Reach::reach, run}
#define ITEM(name, expression) \
  {name, CodeOf(name), 1, Reach::kItem, JAXINT8_ON_ROWS(CombineRows, expression)}

constexpr Operation kOperations[] = {
    ELEMENT("copy", 1, a),  // It must be the first.
    ELEMENT("add", 2, a + b),
    ELEMENT("sub", 2, a - b),
    ELEMENT("mul", 2, a * b),
    ELEMENT("div", 2, a / b),
    ELEMENT("max", 2, Larger(a, b)),
    ELEMENT("min", 2, Smaller(a, b)),
    ELEMENT("abs", 1, Absolute(a)),
    ELEMENT("sign", 1, Where(0.0f < Absolute(a), WithSignOf(1.0f, a), a)),
    ELEMENT("floor", 1, Floor(a)),
    ELEMENT("ceil", 1, -Floor(-a)),
    ELEMENT("round", 1, RoundToEven(a)),
    ELEMENT("round_away", 1, RoundAway(a)),
    ELEMENT("as_bfloat16", 1, AsBfloat16(a)),
    ELEMENT("as_float16", 1, AsFloat16(a)),
    ELEMENT("sqrt", 1, Root(a)),
    ELEMENT("rsqrt", 1, 1.0f / Root(a)),
    ELEMENT("pow", 2, Power(a, b)),
    ELEMENT("exp", 1, WholeExp(a)),
    ELEMENT("exp2", 1, WholeExp2(a)),
    ELEMENT("expm1", 1, KeepingZeros(a, ExpMinusOne(a))),
    ELEMENT("log", 1, Log(a)),
    ELEMENT("log1p", 1, KeepingZeros(a, LogOnePlus(a))),
    ELEMENT("erf", 1, Erf(a)),
    ELEMENT("erfc", 1, Erfc(a)),
    ELEMENT("sin", 1, KeepingZeros(a, Sine<false>(a))),
    ELEMENT("cos", 1, Sine<true>(a)),
    ELEMENT("tan", 1, KeepingZeros(a, Sine<false>(a)) / Sine<true>(a)),
    SCALAR("asin", 1, __builtin_asinf(a)),
    SCALAR("acos", 1, __builtin_acosf(a)),
    SCALAR("atan", 1, __builtin_atanf(a)),
    SCALAR("atan2", 2, __builtin_atan2f(a, b)),
    SCALAR("sinh", 1, __builtin_sinhf(a)),
    SCALAR("cosh", 1, __builtin_coshf(a)),
    SCALAR("asinh", 1, __builtin_asinhf(a)),
    SCALAR("acosh", 1, __builtin_acoshf(a)),
    SCALAR("atanh", 1, __builtin_atanhf(a)),
    SCALAR("cbrt", 1, __builtin_cbrtf(a)),
    SCALAR("rem", 2, __builtin_fmodf(a, b)),
    ELEMENT("lt", 2, Truth(a < b)),
    ELEMENT("le", 2, Truth(a <= b)),
    ELEMENT("gt", 2, Truth(b < a)),
    ELEMENT("ge", 2, Truth(b <= a)),
    ELEMENT("eq", 2, Truth(a == b)),
    ELEMENT("ne", 2, Truth(a != b)),
    ELEMENT("is_finite", 1, Truth(Absolute(a) < kInfinity)),
    ELEMENT("not", 1, 1.0f - a),
    ELEMENT("select", 3, Where(a == 0.0f, b, c)),
    ACTIVATION("relu", kRelu),
    ACTIVATION("gelu", kGelu),
    ACTIVATION("exact_gelu", kExactGelu),
    ACTIVATION("tanh", kTanh),
    ACTIVATION("sigmoid", kSigmoid),
    ACTIVATION("silu", kSilu),
    ACTIVATION("hard_swish", kHardSwish),
    BUILT_IN("leaky_relu", kLeakyRelu, 2, Where(a < 0.0f, a * b, a)),
    PIXEL("sum_channels", kPixel, ReduceChannels<SumOf>),
    PIXEL("max_channels", kPixel, ReduceChannels<Maximum>),
    PIXEL("repeat_channels", kRepeat, RepeatChannels),
    PIXEL("take_channels", kTake, TakeChannels),
    ITEM("sum_pixels", a + b),
    ITEM("max_pixels", Larger(a, b)),
};
// clang-format on

#undef ELEMENT
#undef SCALAR
#undef BUILT_IN
#undef ACTIVATION
#undef PIXEL
#undef ITEM
