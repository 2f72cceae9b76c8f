// Working memory for one call. Each thread keeps a few freed blocks, so that warm calls neither
// allocate nor take page faults.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxint8 {

class ScratchBlock {
 public:
  // Allocates uninitialised, 64-byte aligned memory. Throws std::bad_alloc.
  explicit ScratchBlock(size_t bytes);
  ~ScratchBlock();
  ScratchBlock(const ScratchBlock&) = delete;
  ScratchBlock& operator=(const ScratchBlock&) = delete;

  void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : block_(count * sizeof(T)) {}
  T* data() const { return static_cast<T*>(block_.data()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  ScratchBlock block_;
};

}  // namespace jaxint8
