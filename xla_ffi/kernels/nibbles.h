// Reading 4-bit weights, whose layout gemm/int4.cc describes.

using HalfBits = uint16_t __attribute__((vector_size(sizeof(Bits))));

inline Bits LoadBits(const void* from) {
  Bits x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

inline Bits LowNibbles(Bits x) { return x & 0x0f0f0f0f; }
inline Bits HighNibbles(Bits x) { return LowNibbles(x >> 4); }
inline Bits StepsOf(Bits group_bytes) { return LowNibbles(group_bytes) + 0x01010101; }

// Copies one byte of each lane into those bytes of the lane that are 1 in `kInto`, and clears the
// others.
template <uint32_t kInto>
inline Bits SpreadByte(Bits x, int64_t byte) {
  struct Places {
    alignas(sizeof(Bits)) uint32_t of[4][kLanes] = {};
    constexpr Places() {
      for (uint32_t own = 0; own < 4; ++own) {
        for (uint32_t lane = 0; lane < kLanes; ++lane) {
          of[own][lane] = (lane % 4 * 4 + own) * kInto | (0x01010101 - kInto) << 7;
        }
      }
    }
  };
  static constexpr Places kPlaces;
  return ShuffleBytes(x, LoadBits(kPlaces.of[byte]));
}

// Turns one group's nibbles into their int8 values.
struct Grid {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Bits))));

  // A nibble times a step fits a byte, so a 16-bit multiplication serves two weights.
  HalfBits step;
  Bytes offset;

  static Grid Of(Bits group_bytes, int64_t group) {
    const HalfBits step = (HalfBits)SpreadByte<0x00010001>(StepsOf(group_bytes), group);
    const Bits zero_point = SpreadByte<0x01010101>(HighNibbles(group_bytes), group);
    return {step, (Bytes)((HalfBits)zero_point * step)};
  }
  Ints Values(Bits nibbles) const { return (Ints)((Bytes)((HalfBits)nibbles * step) - offset); }
};

// Unpacks `columns` columns of a 4-bit panel into an INT8 panel.
inline void UnpackPanel(const int8_t* from, int64_t width, int64_t depth, int64_t columns,
                        int8_t* to) {
  const int64_t line = 4 * width;
  const int8_t* group_bytes = from;
  for (int64_t group = 0; group * kInt4Group < depth; ++group, from += 4 * line, to += 8 * line) {
    if (group % kInt4BlockGroups == 0) group_bytes = from, from += line;
    const int64_t lines = (depth - group * kInt4Group) / 8;
    for (int64_t at = 0; at < 4 * columns; at += sizeof(Bits)) {
      const Grid grid = Grid::Of(LoadBits(group_bytes + at), group % kInt4BlockGroups);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        if (i == lines) break;
        __builtin_prefetch(from + i * line + at + 2048, 0, 2);
        const Bits x = LoadBits(from + i * line + at);
        const Ints low = grid.Values(LowNibbles(x)), high = grid.Values(HighNibbles(x));
        __builtin_memcpy(to + 2 * i * line + at, &low, sizeof low);
        __builtin_memcpy(to + (2 * i + 1) * line + at, &high, sizeof high);
      }
    }
  }
}

void UnpackInt4(const UnpackJob& job) {
  const int64_t width = job.panel_width, filled = job.depth * width;
  for (int64_t panel = 0; panel * width < job.columns; ++panel) {
    int8_t* const out = job.out + panel * job.out_panel_bytes;
    UnpackPanel(job.weights + panel * job.panel_bytes, width, job.depth,
                Least(width, job.columns - panel * width), out);
    __builtin_memset(out + filled, 0, job.out_panel_bytes - filled);
  }
}
