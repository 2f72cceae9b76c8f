// bfloat16 and float16, which a program converts at its edges. Rounding is to the nearest even.

using Halves = uint16_t __attribute__((vector_size(sizeof(Floats) / 2)));

inline Floats FromBfloat16(Bits half) { return (Floats)(half << 16); }

inline Bits ToBfloat16(Floats x) {
  const Bits bits = (Bits)x;
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

// A subnormal float16 is an integer times 2^-24. XLA's threads flush float32's subnormals to zero.
inline Floats FromFloat16(Bits half) {
  const Ints size = (Ints)half & 0x7fff;
  const Ints normal = (size << 13) + (size < 0x7c00 ? Splat(112 << 23) : Splat(224 << 23));
  const Ints small = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return (Floats)((Bits)(size < 0x400 ? small : normal) | (half & 0x8000) << 16);
}

// Adding 0.5 rounds a small value to a multiple of 2^-24.
inline Bits ToFloat16(Floats x) {
  const Floats size = Absolute(x);
  const Bits bits = (Bits)size, small = (Bits)(size + 0.5f) - 0x3f000000;
  const Bits normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits large = (Bits)(x == x ? Splat(0x7c00) : Splat(0x7e00));
  return (size < 0x1p-14f ? small : size < 65520.0f ? normal : large) | ((Bits)x >> 16 & 0x8000);
}

JAXINT8_EACH(AsBfloat16(const Several& x), FromBfloat16(ToBfloat16(x[i])))
JAXINT8_EACH(AsFloat16(const Several& x), FromFloat16(ToFloat16(x[i])))

template <Floats (*kWiden)(Bits)>
void WidenRows(const RowJob& shared) {
  const RowJob job = shared;  // So that stores cannot alias its fields.
  const RowOperand& from = job.operands[0];
  for (int64_t row = 0; row < job.rows; ++row) {
    const uint16_t* const halves = reinterpret_cast<const uint16_t*>(from.data) + row * from.stride;
    float* const out = job.out + row * job.out_stride;
    const auto read = [&](int64_t n, int64_t count) {
      Halves own{};
      __builtin_memcpy(&own, halves + n, 2 * count);
      return kWiden(__builtin_convertvector(own, Bits));
    };
    int64_t n = 0;
    for (; n + kLanes <= job.columns; n += kLanes) Store(out + n, read(n, kLanes));
    if (n < job.columns) StoreFirst(out + n, read(n, job.columns - n), job.columns - n);
  }
}

template <Bits (*kNarrow)(Floats)>
void NarrowRows(const RowJob& shared) {
  const RowJob job = shared;
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* const floats = job.operands[0].data + row * job.operands[0].stride;
    uint16_t* const out = reinterpret_cast<uint16_t*>(job.out) + row * job.out_stride;
    const auto write = [&](int64_t n, int64_t count, Floats x) {
      const Halves own = __builtin_convertvector(kNarrow(x), Halves);
      __builtin_memcpy(out + n, &own, 2 * count);
    };
    int64_t n = 0;
    for (; n + kLanes <= job.columns; n += kLanes) write(n, kLanes, Load(floats + n));
    if (n < job.columns) write(n, job.columns - n, LoadFirst(floats + n, job.columns - n));
  }
}
