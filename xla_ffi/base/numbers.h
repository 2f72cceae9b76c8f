// Reads the int32 attribute that describes a custom call, from front to back.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/require.h"

namespace jaxint8 {

class Numbers {
 public:
  Numbers(const int32_t* first, const int32_t* end) : next_(first), end_(end) {}
  bool empty() const { return next_ == end_; }

  // The numbers that have not been read yet.
  const int32_t* begin() const { return next_; }
  const int32_t* end() const { return end_; }

  int32_t Int() {
    Require(!empty(), "the description of the call is cut short");
    return *next_++;
  }

  // Reads the length of the list that follows.
  int64_t Count() {
    const int64_t count = Int();
    Require(count >= 0 && count <= end_ - next_, "the description of the call is cut short");
    return count;
  }

  float Float() {
    const int32_t bits = Int();
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

 private:
  const int32_t *next_, *end_;
};

}  // namespace jaxint8
