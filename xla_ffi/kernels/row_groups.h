// Splits a tile's rows into groups whose accumulators fit the registers.
// The blocks that it calls are never inlined: GCC then keeps some accumulators on the stack.

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>) for a run-time count in [1, kMost].
template <int kMost, typename Body>
inline void WithConstant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

// Calls body(Constant<height>, first_row). The last two groups share their rows evenly, since a
// group of one row is limited by loading the weights.
template <int kMost, typename Body>
inline void ForEachRowGroup(int64_t rows, const Body& body) {
  for (int64_t row = 0; row < rows;) {
    const int64_t left = rows - row;
    const int64_t height = left <= kMost ? left : left < 2 * kMost ? (left + 1) / 2 : kMost;
    WithConstant<kMost>(height, [&](auto constant) { body(constant, row); });
    row += height;
  }
}

inline int32_t LoadFourCodes(const uint8_t* from) {
  int32_t codes;
  __builtin_memcpy(&codes, from, sizeof codes);
  return codes;
}
