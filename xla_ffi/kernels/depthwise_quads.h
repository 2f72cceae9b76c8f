// A depthwise convolution of codes (uint8 activations) with a square window, on AVX-512 with VNNI.
//
// A quad holds a channel's codes in four lines, so one instruction takes four taps of a column. The
// quads of a window stay in registers as it slides. Where they have lines to spare, they also give
// the next line of outputs, under weights that are moved down.

// Returns `sums` plus each lane's dot product of four bytes. The weights may be a memory operand,
// since those of a large window outnumber the registers.
inline Ints PlusQuads(Ints codes, Ints weights, Ints sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "vm"(weights));
  return sums;
}

// Swaps the order of a vector's quarters with that of the four lanes in each.
inline __m512i Transposed(__m512i x) {
  return _mm512_permutexvar_epi32(
      (__m512i)Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, x);
}

// Loads the quads of 16 channels from `count` lines. Bytes whose bit in `places` is clear come from
// `otherwise`.
[[gnu::always_inline]] inline Ints LoadQuads(const uint8_t* const* lines, int count, int64_t offset,
                                             uint64_t places, Ints otherwise) {
  const auto load = [&](int line) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(lines[line] + offset));
  };
  __m512i all = _mm512_castsi128_si512(load(0));
  if (count > 1) all = _mm512_inserti32x4(all, load(1), 1);
  if (count > 2) all = _mm512_inserti32x4(all, load(2), 2);
  if (count > 3) all = _mm512_inserti32x4(all, load(3), 3);
  const __m512i order = _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400);
  return (Ints)_mm512_mask_shuffle_epi8((__m512i)otherwise, places, Transposed(all), order);
}

// Returns the quads of 64 channels, from three lines and one of zeros.
[[gnu::always_inline]] inline Several QuadsOfThree(Floats first, Floats second, Floats third) {
  const __m512i a = Transposed((__m512i)first), b = Transposed((__m512i)second);
  const __m512i c = Transposed((__m512i)third), zero{};
  return Several::Of([&](int v) {
    const __m512i upper = v < 2 ? _mm512_unpacklo_epi8(a, b) : _mm512_unpackhi_epi8(a, b);
    const __m512i lower = v < 2 ? _mm512_unpacklo_epi8(c, zero) : _mm512_unpackhi_epi8(c, zero);
    return (Floats)(v % 2 ? _mm512_unpackhi_epi16(upper, lower)
                          : _mm512_unpacklo_epi16(upper, lower));
  });
}

template <int kTaps, int kStride>
class QuadWindow {
 public:
  [[gnu::always_inline]] QuadWindow(const DepthwiseJob& job, int64_t channel)
      : job_(job), channel_(channel), padding_((Ints)((Bits)Splat(job.zero_point) * 0x01010101)) {
#pragma GCC unroll 8
    for (int tap = 0; tap < kTaps; ++tap) {
      const uint8_t* lines[kQuads * 4];
#pragma GCC unroll 8
      for (int line = 0; line < kTaps; ++line) {
        lines[line] = static_cast<const uint8_t*>(job.weights) + channel +
                      (line * kTaps + tap) * job.weight_stride;
      }
      Bits before{};
#pragma GCC unroll 2
      for (int quad = 0; quad < kQuads; ++quad) {
        const Bits own = (Bits)QuadOf<kTaps>(lines, quad, 0, PlacesOf(0, kTaps, quad), Ints{});
        weights_[0][tap][quad] = (Ints)own;
        if constexpr (kLines == 2) {
          weights_[1][tap][quad] = (Ints)(own << 8 * kStride | before >> (32 - 8 * kStride));
        }
        before = own;
      }
    }
  }

  [[gnu::always_inline]] void Run() const {
    for (int64_t line = 0; line < job_.lines; line += kLines) {
      float* const out =
          static_cast<float*>(job_.sums) + channel_ + line * job_.outputs * job_.sums_stride;
      // Sums without a line of their own are overwritten at once.
      Slide(job_.top + line * kStride, out,
            line + 1 < job_.lines ? job_.outputs * job_.sums_stride : 0);
    }
  }

 private:
  static constexpr int kQuads = (kTaps + 3) / 4, kLines = kTaps + kStride <= 4 * kQuads ? 2 : 1;
  static constexpr int kInputLines = kTaps + (kLines - 1) * kStride;

  // A bit for each byte of a quad's vector, which is set if its line is in [first, end).
  [[gnu::always_inline]] static uint64_t PlacesOf(int64_t first, int64_t end, int quad) {
    const auto below = [&](int64_t line) {
      return (1u << (line < 4 * quad ? 0 : Least(line - 4 * quad, 4))) - 1;
    };
    return (below(end) & ~below(first)) * 0x1111111111111111u;
  }

  template <int kAll>
  [[gnu::always_inline]] static Ints QuadOf(const uint8_t* const* lines, int quad, int64_t offset,
                                            uint64_t places, Ints otherwise) {
    return LoadQuads(lines + 4 * quad, Least(kAll - 4 * quad, 4), offset, places, otherwise);
  }

  [[gnu::always_inline]] void Slide(int64_t top, float* out, int64_t next_line) const {
    const uint8_t* lines[kQuads * 4];
#pragma GCC unroll 8
    for (int line = 0; line < kInputLines; ++line) {
      const bool is_inside = static_cast<uint64_t>(top + line) < static_cast<uint64_t>(job_.height);
      lines[line] = static_cast<const uint8_t*>(job_.image) +
                    (is_inside ? top + line : 0) * job_.width * job_.stride + channel_;
    }
    const uint64_t places[2] = {PlacesOf(-top, job_.height - top, 0),
                                PlacesOf(-top, job_.height - top, 1)};
    Ints window[kTaps][kQuads];
    const uint64_t end = job_.width * job_.stride;
    uint64_t offset = job_.left * job_.stride;
    const auto load_column = [&](int tap) __attribute__((always_inline)) {
      asm("" : "+r"(offset));  // Or GCC advances a pointer for each line.
#pragma GCC unroll 2
      for (int quad = 0; quad < kQuads; ++quad) {
        window[tap][quad] = __builtin_expect(offset < end, true)
                                ? QuadOf<kInputLines>(lines, quad, offset, places[quad], padding_)
                                : padding_;
      }
      offset += job_.stride;
    };
#pragma GCC unroll 8
    for (int tap = kStride; tap < kTaps; ++tap) load_column(tap);
    for (int64_t left = job_.outputs; left > 0; --left, out += job_.sums_stride) {
#pragma GCC unroll 8
      for (int tap = 0; tap < kTaps; ++tap) {
        if (tap + kStride >= kTaps) {
          load_column(tap);
          continue;
        }
#pragma GCC unroll 2
        for (int quad = 0; quad < kQuads; ++quad) window[tap][quad] = window[tap + kStride][quad];
      }
#pragma GCC unroll 2
      for (int line = kLines - 1; line >= 0; --line) {
        Ints sums[kQuads] = {};
#pragma GCC unroll 16
        for (int i = 0; i < kTaps * kQuads; ++i) {
          const int tap = i / kQuads, quad = i % kQuads;
          sums[quad] = PlusQuads(window[tap][quad], weights_[line][tap][quad], sums[quad]);
        }
        Store(out + line * next_line, (Floats)(kQuads == 1 ? sums[0] : sums[0] + sums[kQuads - 1]));
      }
    }
  }

  const DepthwiseJob job_;  // A copy, so that stores cannot alias its fields.
  const int64_t channel_;
  const Ints padding_;
  Ints weights_[kLines][kTaps][kQuads];
};

// A 3 x 3 window leaves registers for four vectors of channels, which are cheaper to interleave.
// Here the sums slide, and each column of quads is added to all the windows that hold it.
template <int kStride>
[[gnu::noinline, gnu::flatten]] void SlideWideQuads(const DepthwiseJob& shared) {
  const DepthwiseJob job = shared;
  const auto load = [](const void* at) { return Load(static_cast<const float*>(at)); };
  const auto weights_of = [&](int tap) {
    const auto line = [&](int i) {
      return load(static_cast<const int8_t*>(job.weights) + (3 * i + tap) * job.weight_stride);
    };
    return QuadsOfThree(line(0), line(1), line(2));
  };
  const auto plus = [](const Several& quads, const Several& weights, const Several& sums) {
    return Several::Of(
        [&](int v) { return (Floats)PlusQuads((Ints)quads[v], (Ints)weights[v], (Ints)sums[v]); });
  };
  const Several left = weights_of(0), middle = weights_of(1), right = weights_of(2);
  const Floats padding = (Floats)((Bits)Splat(job.zero_point) * 0x01010101);
  const uint64_t end = job.width * job.stride;
  float* out = static_cast<float*>(job.sums);
  for (int64_t top = job.top; top < job.top + job.lines * kStride; top += kStride) {
    const uint8_t* lines[3];
    uint64_t moves[3], offset = (job.left - 1) * job.stride;
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {  // A line of padding has one pixel.
      moves[i] = -uint64_t{static_cast<uint64_t>(top + i) < static_cast<uint64_t>(job.height)};
      lines[i] = moves[i] ? static_cast<const uint8_t*>(job.image) + (top + i) * end
                          : reinterpret_cast<const uint8_t*>(&padding);
    }
    const auto next_column = [&] {
      if (__builtin_expect((offset += job.stride) >= end, false)) return Several(padding);
      const auto line = [&](int i) { return load(lines[i] + (offset & moves[i])); };
      return QuadsOfThree(line(0), line(1), line(2));
    };
    Several one_tap = plus(next_column(), left, 0.0f), two_taps = 0.0f;
    if (kStride == 1) {
      const Several quads = next_column();
      two_taps = plus(quads, middle, one_tap), one_tap = plus(quads, left, 0.0f);
    }
    for (int64_t x = 0; x < job.outputs; ++x, out += job.sums_stride) {
      if (kStride == 2) two_taps = plus(next_column(), middle, one_tap);
      const Several quads = next_column();
      Store(out, plus(quads, right, two_taps));
      if (kStride == 1) two_taps = plus(quads, middle, one_tap);
      one_tap = plus(quads, left, 0.0f);
    }
  }
}

template <int kTaps, int kStride>
[[gnu::noinline]] void SlideQuadsOf(const DepthwiseJob& job) {
  if (kTaps == 3 && job.channels > (kStride == 1 ? 2 : 1) * kLanes)
    return SlideWideQuads<kStride>(job);
  for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
    QuadWindow<kTaps, kStride>(job, channel).Run();
  }
}

void SlideQuads(const DepthwiseJob& job) {
  WithConstant<3>(job.taps / 2, [&](auto half) {
    constexpr int kTaps = 2 * decltype(half)::value + 1;
    job.step == 1 ? SlideQuadsOf<kTaps, 1>(job) : SlideQuadsOf<kTaps, 2>(job);
  });
}
