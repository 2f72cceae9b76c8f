// Writes new keys or values into their cache, as `dynamic_update_slice` and `scatter` do.
//
// XLA would run its own kernel for it, and widen a whole 16-bit cache to float32 and back.
#pragma once

#include "operators/attention.h"

namespace jaxint8 {

// Each matrix along these two axes is copied at once, so no index varies along them.
constexpr Axis kWrittenRows{0}, kWrittenColumns{1};

// An index that moves the target by `stride` for each unit. `wrap` is added to a negative one
// first.
struct WriteIndex {
  Integers numbers;
  int64_t wrap, highest, stride;
};

// One update of a cache. The axes other than the two above are walked in row-major order, so the
// last write to a place wins.
struct CacheWrite {
  PerAxis sizes;
  FloatTensor source, target;
  std::vector<WriteIndex> indices;
  bool drops;  // Whether an index out of range drops its matrix. Otherwise it is clamped.
};

void Write(const CacheWrite& write);

}  // namespace jaxint8
