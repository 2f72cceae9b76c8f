#pragma once

#include <cstdint>

namespace jaxint8 {

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// The non-negative remainder, as Python computes it.
constexpr int64_t Modulo(int64_t value, int64_t divisor) {
  return (value % divisor + divisor) % divisor;
}

}  // namespace jaxint8
