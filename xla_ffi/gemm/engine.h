// An engine multiplies a tile of codes (uint8 activations) by int8 weights. It is either our own
// kernels or oneDNN.
//
// Every engine reads the same packed weights and gives the same integers, so select.h is free to
// choose one for each step. An engine says what it can read, what that costs, and how large its
// tiles should be.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "gemm/format.h"
#include "gemm/onednn.h"
#include "kernels/kernels.h"

namespace jaxint8 {

struct ProductShape {
  int64_t rows, depth, columns;
  // False for other work, which stays on our kernels and is only costed as a product.
  bool is_int8 = true;
  bool cold = false;  // Whether other weights push these out of L2 between their uses.
  const WeightFormat* format = &kInt8Format;

  double ColumnBytes() const { return depth * format->weight_bytes; }
  double WeightBytes() const { return columns * ColumnBytes(); }
};

// Besides dense rows, a tile's codes may be windows behind a table of pointers, or a band.
enum class Source { kTable, kBandOfPixels, kBandOfNarrowBlocks };

struct TileLimits {
  int64_t row_group;  // Tiles are fastest with a multiple of this many rows.
  int64_t rows;
  int64_t sums;     // The most sums in a tile, so that its epilogue finds them in cache.
  int64_t weights;  // The most weights in a tile. Smaller tasks balance better.
  // The most sums and columns in a convolution's tile, whose epilogue is more of the work.
  int64_t window_sums, window_columns;
};

// An engine's own costs. They come on top of the `Costs` of the CPU's kernels, which run the
// epilogue for every engine.
struct EngineCosts {
  double speed;  // The rate of multiply-adds, as a multiple of our kernel's.
  // Paid once per product, as the engine's code and data have left the caches.
  double step_microseconds;
  double call_microseconds;  // Paid for each tile.
  // How long a pass over cold weights stalls, in rows' worth of time. Our kernels do not stall.
  double stalled_rows;
  int64_t padded_rows;  // The engine works on a multiple of this many rows.
};

class Engine {
 public:
  struct Traits {
    std::string name;    // The value of JAXINT8_BACKEND that selects the engine.
    std::string kernel;  // The name of its usual kernel. `Prepare` names that of a given tile.
    bool saturates;      // Whether it adds neighbouring products in int16.
    bool rounds;         // Whether it passes its sums through float32.
    bool reads_int4;     // Whether it reads 4-bit weights without an unpacked copy.
    TileLimits limits;
    EngineCosts costs;
  };

  explicit Engine(Traits traits) : traits(std::move(traits)) {}
  virtual ~Engine() = default;

  virtual bool Supports(Source source) const = 0;
  // Whether the engine has a kernel for a band of this shape. The band is of a supported kind.
  virtual bool Takes(const Int8Tile&, const Band&) const { return false; }
  // Estimates a product's time on one core, with the epilogue. This decides the number of threads.
  double WorkMicroseconds(ProductShape shape) const;
  // As WorkMicroseconds, plus the call overheads and stalls of tiles of at most this size.
  double Microseconds(ProductShape shape, int64_t tile_rows, int64_t tile_sums) const;
  double Microseconds(ProductShape shape) const {
    return Microseconds(shape, traits.limits.rows, traits.limits.sums);
  }

  // Readies the kernel for tiles of this shape, as their first run otherwise does, and names it.
  // `band` is null for dense rows.
  virtual std::string Prepare(const Int8Tile& tile, const Band* band) const = 0;
  // Multiplies a tile on the calling thread. It may saturate or round: multiply.h is exact.
  virtual void Run(const Int8Tile& tile, const Band* band) const = 0;

  const Traits traits;
};

bool StaysInL2(ProductShape shape);

std::unique_ptr<Engine> MakeNativeEngine(const Kernels& kernels);
// `lead` is how much faster our tile is on this CPU than oneDNN's of the same instructions.
std::unique_ptr<Engine> MakeOneDnnEngine(const onednn::Route& route, const Kernels& kernels,
                                         double lead);

}  // namespace jaxint8
