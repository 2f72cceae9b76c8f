// The two reductions of a streaming softmax.

// Calls body(vector) over the values, with `padding` in the lanes past the end.
template <typename Body>
inline void ForEachPadded(const float* values, int64_t count, float padding, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(Load(values + i));
  if (i == count) return;
  Floats last = Splat(padding);
  for (int lane = 0; i + lane < count; ++lane) last[lane] = values[i + lane];
  body(last);
}

float Maximum(const float* values, int64_t count) {
  Floats most = Splat(-__builtin_inff());
  Ints nan{};
  ForEachPadded(values, count, -__builtin_inff(), [&](Floats x) {
    most = Max(x, most);
    nan |= x != x;
  });
  return Any(nan) ? __builtin_nanf("") : Largest(most);
}

float SumExp(const float* values, int64_t count, float shift) {
  Floats sums{};
  for (; count >= kSeveralLanes; count -= kSeveralLanes, values += kSeveralLanes) {
    const Several powers = Exp(LoadSeveral(values) - shift);
    sums += (powers[0] + powers[1]) + (powers[2] + powers[3]);
  }
  ForEachPadded(values, count, -__builtin_inff(), [&](Floats x) { sums += Exp(x - shift); });
  return Sum(sums);
}
