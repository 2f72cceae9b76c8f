// The VNNI version of thin_tile.h: a small-K product that is multiplied inside its epilogue.
// Products and the epilogue use different ports, so they overlap if they take short turns.

template <bool kWide>
class QuadSums {
 public:
  [[gnu::always_inline]] QuadSums(const PixelJob& job, const ColumnStrip<kWide>& strip)
      : codes_(static_cast<const uint8_t*>(job.sums)), depth_(4 * job.sums_stride) {
    const int64_t at = job.thin.column + strip.column;
    weights_ = job.thin.panels + at / kPanelWidth * job.thin.panel_bytes + at % kPanelWidth * 4;
    upcoming_ = weights_ + job.thin.panel_bytes, fetched_end_ = upcoming_ + job.thin.panel_bytes;
    // Fewer accumulators are enough while the CPU can look ahead to the next rows.
    last_block_ = depth_ > kMostShallowDepth ? job.rows - kBlockRows : -1;
  }

  // Returns the sums of a Four. It must be called for each Four in order.
  template <bool kPlain = true>
  [[gnu::always_inline]] Several At(const PixelJob&, const ColumnStrip<kWide>& strip,
                                    Four<kWide> four) const {
    const uint8_t* const codes = codes_ + four.row * depth_;
    if (next_ == kBlock) {
      if (four.row > last_block_) {
        Floats own[Several::kCount];
        Multiply(strip, [&](int row) { return codes_ + four.Row(row) * depth_; }, own);
        return Several::Of([&](int i) { return own[i]; });
      }
      Multiply(strip, [&](int row) { return codes + row * depth_; }, block_), next_ = 0;
      // The first four blocks each fetch a quarter of the next panel into L2.
      if (upcoming_ + 16 * depth_ < fetched_end_) upcoming_ += 16 * depth_;
    }
    next_ += Several::kCount;
    return Several::Of([&](int i) { return block_[next_ - Several::kCount + i]; });
  }

 private:
  static constexpr int kBlock = 3 * Several::kCount, kVectors = kWide ? Several::kCount : 1;
  static constexpr int64_t kBlockRows = kBlock / kVectors, kMostShallowDepth = 32;

  template <typename Row, int kCount>
  [[gnu::always_inline]] void Multiply(const ColumnStrip<kWide>& strip, const Row& row,
                                       Floats (&out)[kCount]) const {
    Ints sums[kCount];
#pragma GCC unroll 12
    for (int i = 0; i < kCount; ++i) sums[i] = (Ints) - (Bits)strip.zeros[i % kVectors];
    const float* weights = reinterpret_cast<const float*>(weights_);
    int64_t k = 0;
    do {
#pragma GCC unroll 2
      for (int quad = 0; quad < (kCount < kBlock ? 2 : 1); ++quad, k += 4, weights += kPanelWidth) {
        if (kWide && kCount == kBlock) __builtin_prefetch(upcoming_ + k * 16, 0, 2);
        Ints own[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) own[v] = (Ints)Held(Load(weights + v * kLanes));
#pragma GCC unroll 12
        for (int i = 0; i < kCount; ++i) {
          MulAddQuads(Splat(LoadFourCodes(row(i / kVectors) + k)), own[i % kVectors], sums[i]);
        }
      }
    } while (k < depth_);
#pragma GCC unroll 12
    for (int i = 0; i < kCount; ++i) out[i] = __builtin_convertvector(sums[i], Floats);
  }

  const uint8_t* const codes_;
  const int64_t depth_;
  const int8_t *weights_, *fetched_end_;
  mutable const int8_t* upcoming_;
  int64_t last_block_;
  mutable int64_t next_ = kBlock;
  mutable Floats block_[kBlock];
};

// Whether QuadSums beats a separate tile. A narrow strip gains less, as it loads codes for each
// multiplication.
bool QuadSumsPay(int64_t depth, int64_t columns) {
  return depth <= (columns >= kSeveralLanes ? 192 : 64);
}
