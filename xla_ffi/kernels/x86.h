// Vector helpers that all the x86 ISAs share.

// to[column][row] = from[row][column], for eight of each.
inline void TransposeEight(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for (int half = 0; half < 8; half += 4) {
    __m256 r[4];
    for (int i = 0; i < 4; ++i) {
      const float* row = from + i * from_stride + half;
      r[i] = _mm256_set_m128(_mm_loadu_ps(row + 4 * from_stride), _mm_loadu_ps(row));
    }
    const __m256 low = _mm256_unpacklo_ps(r[0], r[1]), next_low = _mm256_unpacklo_ps(r[2], r[3]);
    const __m256 high = _mm256_unpackhi_ps(r[0], r[1]), next_high = _mm256_unpackhi_ps(r[2], r[3]);
    _mm256_storeu_ps(to + half * to_stride, _mm256_shuffle_ps(low, next_low, 0x44));
    _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(low, next_low, 0xee));
    _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(high, next_high, 0x44));
    _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(high, next_high, 0xee));
  }
}

// For each of four groups of 32 codes, two int16: the total of the first two codes of each four,
// and that of the others.
inline __m128i SumHalvesOfGroups(const uint8_t* codes) {
  const auto pairs = [&](int group) {
    return _mm256_maddubs_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes) + group),
                                _mm256_set1_epi8(1));
  };
  const __m256i sums = _mm256_hadd_epi32(_mm256_hadd_epi32(pairs(0), pairs(1)),
                                         _mm256_hadd_epi32(pairs(2), pairs(3)));
  return _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
}

// Keeps a loaded vector in a register. GCC would load it again for each use.
[[gnu::always_inline]] inline Floats Held(Floats x) {
  asm("" : "+v"(x));
  return x;
}
