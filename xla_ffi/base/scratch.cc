#include "base/scratch.h"

#include <array>
#include <cstdlib>
#include <new>

namespace jaxint8 {
namespace {

#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kMostKeptBytes = 0;  // Reuse would hide overruns from the sanitizer.
#else
constexpr size_t kMostKeptBytes = 32 << 20;
#endif

// A thread's freed blocks, as a stack: calls free their blocks in reverse order, so a repeated call
// finds the same sizes.
struct FreeBlocks {
  struct Block {
    void* data;
    size_t bytes;
  };
  std::array<Block, 24> blocks;
  size_t count = 0;
  size_t bytes = 0;

  ~FreeBlocks() {
    while (count) std::free(blocks[--count].data);
  }
};

thread_local FreeBlocks free_blocks;

}  // namespace

ScratchBlock::ScratchBlock(size_t bytes) {
  if (bytes == 0) return;
  FreeBlocks& kept = free_blocks;
  if (kept.count) {
    const FreeBlocks::Block top = kept.blocks[--kept.count];
    kept.bytes -= top.bytes;
    if (top.bytes >= bytes) {
      data_ = top.data;
      bytes_ = top.bytes;
      return;
    }
    std::free(top.data);
  }
  if (posix_memalign(&data_, 64, bytes) != 0) throw std::bad_alloc();
  bytes_ = bytes;
}

ScratchBlock::~ScratchBlock() {
  if (!data_) return;
  FreeBlocks& kept = free_blocks;
  if (kept.count == kept.blocks.size() || kept.bytes + bytes_ > kMostKeptBytes) {
    std::free(data_);
    return;
  }
  kept.blocks[kept.count++] = {data_, bytes_};
  kept.bytes += bytes_;
}

}  // namespace jaxint8
