// A thin (small-K) product, whose sums go from the registers into the epilogue. Storing them and
// setting up a tile would take as long as multiplying. The arithmetic is that of headroom_tile.h.

constexpr int64_t kMostThinDepth = 192;

template <bool kWide>
class ThinSums {
 public:
  [[gnu::always_inline]] ThinSums(const PixelJob& job, const ColumnStrip<kWide>& strip)
      : codes_(static_cast<const uint8_t*>(job.sums)), depth_(4 * job.sums_stride) {
    const ThinWeights& thin = job.thin;
    for (int v = 0; v < kVectors; ++v) {
      const uint32_t at = thin.column + strip.column + v * kLanes, width = thin.panel_width;
      const int8_t* const from = thin.panels + at / width * thin.panel_bytes + at % width * 4;
      for (int64_t quad = 0; quad < depth_ / 4; ++quad) {
        __builtin_memcpy(&weights_[quad][v], from + quad * 4 * width, sizeof(Ints));
      }
      starts_[v] = -(Bits)strip.zeros[v];
    }
  }

  template <bool kPlain = true>
  [[gnu::always_inline]] Several At(const PixelJob&, const ColumnStrip<kWide>&,
                                    Four<kWide> four) const {
    const uint8_t* codes[Several::kCount];
    Bits sums[Several::kCount];
#pragma GCC unroll 4
    for (int i = 0; i < Several::kCount; ++i) {
      codes[i] = codes_ + four.Row(i) * depth_;
      sums[i] = starts_[kWide ? i : 0];
    }
    const Ints(*weights)[kVectors] = weights_;
    int64_t k = 0;
    do {
#pragma GCC unroll 4
      for (int i = 0; i < Several::kCount; ++i) {
        const Ints a = Ints{} + LoadFourCodes(codes[i] + k);
        const Ints b = Ints{} + LoadFourCodes(codes[i] + k + 4);
        const int v = kWide ? i : 0;
        sums[i] +=
            (Bits)AddNeighbours(MulAddBytes(a, weights[0][v]) + MulAddBytes(b, weights[1][v]));
        asm("" : "+v"(sums[i]));  // Or GCC copies every sum in every iteration.
      }
      weights += 2;
    } while ((k += 8) < depth_);
    return Several::Of([&](int i) { return __builtin_convertvector((Ints)sums[i], Floats); });
  }

 private:
  static constexpr int kVectors = kWide ? Several::kCount : 1;

  const uint8_t* const codes_;
  const int64_t depth_;
  Bits starts_[kVectors];
  Ints weights_[kMostThinDepth / 4][kVectors];
};

// Whether ThinSums beats the usual tile, which is faster for a single strip of 16 columns.
bool ThinSumsPay(int64_t depth, int64_t columns) { return depth <= kMostThinDepth && columns > 16; }
