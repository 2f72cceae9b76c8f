// Winograd's F(4, 3) at the points 0, 1, -1, 2, -2 and infinity, without its fractions.
//
// Along each axis, codes grow at most 10 times and weights 7 times, so both fit int16. The outputs
// come out 24, 12, 6 and 6 times too large, in int32 that may wrap. Over both axes that is 9 times
// a power of two up to 64. The 9 has an inverse modulo 2^32, and a shift takes the rest.
//
// Only x86 includes this. NEON multiplies int16 at a quarter of the rate of int8, and gains
// nothing.

using Words = uint16_t __attribute__((vector_size(sizeof(Ints))));

constexpr int kPatchPairs = kPatchChannels / 2;
constexpr int kPatchesAtOnce = kLanes == 8 ? 6 : 8;
constexpr int kHalfStrip = 2 * kLanes;
constexpr int kPointWeights = kPointPairs * kHalfStrip;

template <typename Vector>
[[gnu::always_inline]] inline Vector LoadAs(const void* from) {
  return (Vector)Load(static_cast<const float*>(from));
}
template <typename Vector>
[[gnu::always_inline]] inline void StoreInts(int32_t* to, Vector x) {
  Store(reinterpret_cast<float*>(to), (Floats)x);
}

// The next three functions each transform one axis, and call put(index, value) for each result.
template <typename Put>
[[gnu::always_inline]] inline void PointsOfCodes(const Words (&d)[kPatchSide], const Put& put) {
  const Words a = d[4] - (d[2] << 2), b = d[3] - (d[1] << 2);
  const Words c = d[4] - d[2], e = (d[3] - d[1]) << 1;
  put(0, ((d[0] - d[2]) << 2) + c), put(1, a + b), put(2, a - b);
  put(3, c + e), put(4, c - e), put(5, d[5] - d[3] - (e << 1));
}

// times(tap, factor) returns the weight at `tap` times `factor`.
template <typename Times, typename Put>
[[gnu::always_inline]] inline void PointsOfWeights(const Times& times, const Put& put) {
  const Words near = times(0, 1) + times(2, 1), far = times(0, 1) + times(2, 4);
  put(0, times(0, 6)), put(1, near + times(1, 1)), put(2, near - times(1, 1));
  put(3, far + times(1, 2)), put(4, far - times(1, 2)), put(5, times(2, 6));
}

template <typename Put>
[[gnu::always_inline]] inline void OutputsOfPoints(const int32_t* points, int64_t stride,
                                                   const Put& put) {
  const auto m = [&](int point) { return LoadAs<Bits>(points + point * stride); };
  const Bits a = m(1) + m(2), b = m(1) - m(2), c = m(3) + m(4), d = m(3) - m(4);
  put(0, m(0) + c - (a << 2)), put(1, d - (b << 1)), put(2, c - a), put(3, (d << 1) - b + m(5));
}

void TransformPatches(const char* const* pixels, const Patches& shared) {
  const Patches patches = shared;
  const int64_t point_stride = patches.stride * kPatchPairs;
  const int64_t chunks = (patches.channels + kPatchChannels - 1) / kPatchChannels;
  const int64_t line_stride = chunks * kPatchSide * point_stride;
  for (int64_t patch = 0; patch < patches.count; ++patch) {
    for (int64_t channel = 0; channel < patches.channels; channel += 2 * kLanes) {
      // Another core may have written the pixels. A patch shares two columns with the one before.
      if (channel % 64 == 0 && patch + 2 < patches.count) {
#pragma GCC unroll 36
        for (int at = 0; at < kPatchSide * kPatchSide; ++at) {
          if (at % kPatchSide < 2) continue;
          __builtin_prefetch(pixels[at * patches.count + patch + 2] + channel);
        }
      }
      Words down[kPatchSide][kPatchSide];
#pragma GCC unroll 6
      for (int x = 0; x < kPatchSide; ++x) {
        Words codes[kPatchSide];
#pragma GCC unroll 6
        for (int y = 0; y < kPatchSide; ++y) {
          const char* const pixel = pixels[(y * kPatchSide + x) * patches.count + patch];
          codes[y] = (Words)LoadEvenAndOdd(pixel + channel);
        }
        PointsOfCodes(codes, [&](int y, Words point) { down[y][x] = point; });
      }
      int32_t* out = patches.points + channel / kPatchChannels * kPatchSide * point_stride +
                     patch * kPatchPairs + channel % kPatchChannels / 2;
#pragma GCC unroll 6
      for (int y = 0; y < kPatchSide; ++y, out += line_stride) {
        PointsOfCodes(down[y],
                      [&](int x, Words point) { StoreInts(out + x * point_stride, point); });
      }
    }
  }
}

// Transforms weights into out[point][quad][even or odd][kHalfStrip], for one line of points and
// some quads of channels. Weights pair up as LoadEvenAndOdd pairs the codes, so that none leaves
// its lane.
template <int kLine>
[[gnu::noinline]] void TransformWeights(const PatchProduct& job, int64_t column, int64_t channel,
                                        int64_t quads, int32_t* out) {
  const int64_t width = job.panel_width, tap_bytes = job.patches.channels * width;
  const auto first = [&](int64_t at) {
    return job.panels + at / width * job.panel_bytes + at % width * 4 + channel * width;
  };
  const Words six = (Words)Held((Floats)(Words{} + 6));  // Or GCC multiplies in three steps.
  const int8_t* const left = first(column);
  const int64_t apart = first(column + kLanes) - left;
  for (int64_t quad = 0; quad < quads; ++quad) {
#pragma GCC unroll 1
    for (int v = 0; v < 2; ++v) {
      const int8_t* const from = left + quad * 4 * width + v * apart;
      int32_t* const to = out + 2 * quad * kHalfStrip + v * kLanes;
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        Words down[3];
#pragma GCC unroll 3
        for (int x = 0; x < 3; ++x) {
          const auto widened = [&](int y, int factor) {
            const Ints bytes = LoadAs<Ints>(from + (3 * y + x) * tap_bytes);
            return (Words)MulAddBytes(Ints{} + (factor * 0x10001 << 8 * odd), bytes);
          };
          PointsOfWeights(widened, [&](int line, Words point) {
            if (line == kLine) down[x] = point;
          });
        }
        const auto times = [&](int x, uint16_t factor) {
          return factor == 6 ? down[x] * six : down[x] * factor;
        };
        PointsOfWeights(times, [&](int x, Words point) {
          StoreInts(to + x * kPointWeights + odd * kHalfStrip, point);
        });
      }
    }
  }
}

// Computes sums[patch][kHalfStrip] of one point, for some groups of patches.
template <int kRows>
[[gnu::noinline]] void MultiplyPoint(const int32_t* codes, const int32_t* weights, int64_t quads,
                                     bool adds, int32_t* out, int64_t groups) {
  for (; groups > 0; --groups, codes += kRows * kPatchPairs, out += kRows * kHalfStrip) {
    Ints sums[2 * kRows];
#pragma GCC unroll 24
    for (int i = 0; i < 2 * kRows; ++i) sums[i] = adds ? LoadAs<Ints>(out + i * kLanes) : Ints{};
    int64_t quad = 0;
    do {
      // The next group's codes.
      __builtin_prefetch(codes + kRows * kPatchPairs + quad * kRows * 2);
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        const int32_t* const own = weights + (2 * quad + odd) * kHalfStrip;
        const Ints left = (Ints)Held(LoadAs<Floats>(own));
        const Ints right = (Ints)Held(LoadAs<Floats>(own + kLanes));
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          const Ints pair = Ints{} + codes[r * kPatchPairs + 2 * quad + odd];
          MulAddShorts(pair, left, sums[2 * r]);
          MulAddShorts(pair, right, sums[2 * r + 1]);
          asm volatile("" : "+v"(sums[2 * r]), "+v"(sums[2 * r + 1]));  // Or GCC spills some.
        }
      }
    } while (++quad < quads);
#pragma GCC unroll 24
    for (int i = 0; i < 2 * kRows; ++i) StoreInts(out + i * kLanes, sums[i]);
  }
}

void MultiplyPatches(const PatchProduct& job) {
  const Patches patches = job.patches;
  const PatchSums out = job.out;
  int32_t *const weights = job.spare, *const sums = weights + kPatchSide * kPointWeights;
  const int64_t sums_stride = patches.stride * kHalfStrip;
  // Groups of two heights, as even as can be.
  const int64_t groups = (patches.count + kPatchesAtOnce - 1) / kPatchesAtOnce;
  const int64_t height = patches.count / groups, taller = patches.count % groups;
  // The next strip's weights are fetched into L2, a few lines for each point.
  const int8_t* upcoming =
      job.panels + (job.column + out.columns) * (job.panel_bytes / job.panel_width);
  constexpr int kUpcomingLines = 9 * kPatchChannels * kHalfStrip / (kPatchSide * kPatchSide) / 64;
  for (int64_t column = 0; column < out.columns; column += kHalfStrip) {
    const int32_t* codes = patches.points;
    for (int line = 0; line < kPatchSide; ++line) {
      for (int64_t channel = 0; channel < patches.channels; channel += kPatchChannels) {
        const int64_t quads = Least(patches.channels - channel, kPatchChannels) / 4;
        WithConstant<kPatchSide>(line + 1, [&](auto number) {
          TransformWeights<decltype(number)::value - 1>(job, job.column + column, channel, quads,
                                                        weights);
        });
        for (int x = 0; x < kPatchSide; ++x, codes += patches.stride * kPatchPairs) {
          const auto multiply = [&](int64_t first, int64_t rows, int64_t count) {
            WithConstant<kPatchesAtOnce>(rows, [&](auto constant) {
              MultiplyPoint<decltype(constant)::value>(
                  codes + first * kPatchPairs, weights + x * kPointWeights, quads, channel > 0,
                  sums + x * sums_stride + first * kHalfStrip, count);
            });
          };
          FetchLines<kUpcomingLines>(upcoming), upcoming += 64 * kUpcomingLines;
          if (taller) multiply(0, height + 1, taller);
          multiply(taller * (height + 1), height, groups - taller);
        }
      }
      int32_t* to = out.lines + line * out.line_stride + column;
      for (int64_t patch = 0; patch < patches.count; ++patch, to += kPatchOutputs * out.columns) {
#pragma GCC unroll 2
        for (int n = 0; n < kHalfStrip; n += kLanes) {
          OutputsOfPoints(sums + patch * kHalfStrip + n, sums_stride,
                          [&](int x, Bits sum) { StoreInts(to + x * out.columns + n, sum); });
        }
      }
    }
  }
}

void RestoreSums(const PatchSums& shared, int64_t first, int64_t count, int32_t* sums) {
  constexpr uint32_t kNinth = 0x38e38e39;
  static_assert(kNinth * 9 == 1);
  // How many fewer factors of two each output has than the first, which has three.
  static constexpr int kFewer[kPatchOutputs] = {0, 1, 2, 2};
  const PatchSums in = shared;
  for (int64_t x = 0; x < count; ++x) {
    const Bits factor = Bits{} + (kNinth << kFewer[x % kPatchOutputs]);
    for (int64_t n = x * in.columns; n < (x + 1) * in.columns; n += kLanes) {
      OutputsOfPoints(in.lines + first * in.columns + n, in.line_stride, [&](int y, Bits sum) {
        StoreInts(sums + y * count * in.columns + n, (Ints)(sum * factor) >> (6 - kFewer[y]));
      });
    }
  }
}

// kInstructions is the cost of a multiply-add: one instruction with VNNI, and two without.
template <int kInstructions>
constexpr WinogradKernels kWinograd{2 * kHalfStrip, 2.0 * kLanes / kInstructions, TransformPatches,
                                    MultiplyPatches, RestoreSums};
