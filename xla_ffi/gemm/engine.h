// What multiplies an INT8 tile: our own kernels, or oneDNN.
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
  bool is_int8 = true;  // Other work stays on our kernels, and is only likened to a product.
  bool cold = false;    // Whether other weights push these out of L2 between their uses.
  const WeightFormat* format = &kInt8Format;

  double ColumnBytes() const { return depth * format->weight_bytes; }
  double WeightBytes() const { return columns * ColumnBytes(); }
};

// Besides dense rows, a tile's codes may be windows behind a table of pointers, or a band.
enum class Source { kTable, kBandOfPixels, kBandOfNarrowBlocks };

struct TileLimits {
  int64_t row_group;  // Tiles are fastest with a multiple of this many rows.
  int64_t rows;
  int64_t sums;                         // They are finished straight from cache.
  int64_t weights;                      // Smaller tasks balance better.
  int64_t window_sums, window_columns;  // Of a convolution, whose epilogue is a larger part.
};

// Beside the `Costs` of the CPU's kernels, which also finish every engine's tiles.
struct EngineCosts {
  double speed;              // As a multiple of our tile's.
  double step_microseconds;  // Once, as its code and its records have left the caches.
  double call_microseconds;  // For each tile.
  double stalled_rows;  // A pass over cold weights waits for this many rows' time, unlike ours.
  int64_t padded_rows;  // It works on a multiple of this many rows.
};

class Engine {
 public:
  struct Traits {
    std::string name;    // As JAXINT8_BACKEND has it.
    std::string kernel;  // The usual one. `Prepare` names that of a given tile.
    bool saturates;      // Adds neighbouring products in int16.
    bool rounds;         // Passes its sums through float32.
    bool reads_int4;     // Without an unpacked copy of the tile.
    TileLimits limits;
    EngineCosts costs;
  };

  explicit Engine(Traits traits) : traits(std::move(traits)) {}
  virtual ~Engine() = default;

  virtual bool Supports(Source source) const = 0;
  // Whether it has a kernel for a band of this shape, and of a kind that it supports.
  virtual bool Takes(const Int8Tile&, const Band&) const { return false; }
  // A rough time on one core, with the epilogue. This is what decides the number of threads.
  double WorkMicroseconds(ProductShape shape) const;
  // The same, with the calls and the stalls of tiles of at most so many rows and sums.
  double Microseconds(ProductShape shape, int64_t tile_rows, int64_t tile_sums) const;
  double Microseconds(ProductShape shape) const {
    return Microseconds(shape, traits.limits.rows, traits.limits.sums);
  }

  // Readies the kernel for tiles of this shape, as their first run otherwise does, and names it.
  // `band` is null for dense rows.
  virtual std::string Prepare(const Int8Tile& tile, const Band* band) const = 0;
  // On the calling thread. It may saturate or round: multiply.h is exact.
  virtual void Run(const Int8Tile& tile, const Band* band) const = 0;

  const Traits traits;
};

bool StaysInL2(ProductShape shape);

std::unique_ptr<Engine> MakeNativeEngine(const Kernels& kernels);
// `lead` is how much faster our tile is on this CPU than oneDNN's of the same instructions.
std::unique_ptr<Engine> MakeOneDnnEngine(const onednn::Route& route, const Kernels& kernels,
                                         double lead);

}  // namespace jaxint8
