// The Walsh-Hadamard transform of blocks of channels, as in jaxint8/_numerics/rotation.py.
//
// Every ISA adds the same pairs in the same order, so they all give the same bits.

constexpr int kRotatedVectors = kRotatedChannels / kLanes;

// Runs the butterflies within a vector: between lanes kApart apart, and then those further away.
template <int kApart = 1>
[[gnu::always_inline]] inline Floats RotateLanes(Floats x) {
  if constexpr (kApart == kLanes) {
    return x;
  } else {
    Floats signs, partners;
    Ints places;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) signs[i] = i & kApart ? -1 : 1, places[i] = i ^ kApart;
#ifdef __clang__
    for (int i = 0; i < kLanes; ++i) partners[i] = x[places[i]];
#else
    partners = __builtin_shuffle(x, places);
#endif
    return RotateLanes<2 * kApart>(MulAdd(x, signs, partners));
  }
}

// Rotates one block. read(k) gives the block's values from k on, and write(k, values) takes the
// rotated ones.
template <typename Read, typename Write>
[[gnu::always_inline]] inline void RotateBlock(const Read& read, const Write& write) {
  static_assert(kRotatedChannels == 8 * 8, "an eighth keeps the block's length");
  Floats x[kRotatedVectors];
#pragma GCC unroll 16
  for (int v = 0; v < kRotatedVectors; ++v) x[v] = RotateLanes(read(v * kLanes) * 0.125f);
#pragma GCC unroll 4
  for (int apart = 1; apart < kRotatedVectors; apart *= 2) {
#pragma GCC unroll 16
    for (int v = 0; v < kRotatedVectors; ++v) {
      if (v & apart) continue;
      const Floats sum = x[v] + x[v + apart];
      x[v + apart] = x[v] - x[v + apart];
      x[v] = sum;
    }
  }
#pragma GCC unroll 16
  for (int v = 0; v < kRotatedVectors; ++v) write(v * kLanes, x[v]);
}

[[gnu::flatten]] void Rotate(float* row, int64_t depth) {
  for (; depth >= kRotatedChannels; depth -= kRotatedChannels, row += kRotatedChannels) {
    RotateBlock([=](int k) { return Load(row + k); }, [=](int k, Floats x) { Store(row + k, x); });
  }
}
