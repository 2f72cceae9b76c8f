#include "gemm/engine.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

class NativeEngine final : public Engine {
 public:
  // The limits keep a convolution's sums in L1. Cold weights are prefetched, so nothing stalls.
  explicit NativeEngine(const Kernels& kernels)
      : Engine({"native", kernels.name, kernels.needs_headroom, /*rounds=*/false,
                /*reads_int4=*/true,
                TileLimits{kernels.tile.row_group, 96, 12 << 10, 256 << 10, 3 << 10, 64},
                EngineCosts{1, 0, 0, 0, 1}}),
        kernels_(kernels) {}

  bool Supports(Source source) const override { return source == Source::kTable; }
  std::string Prepare(const Int8Tile&, const Band*) const override { return traits.kernel; }
  void Run(const Int8Tile& tile, const Band*) const override { kernels_.multiply_int8(tile); }

 private:
  const Kernels& kernels_;
};

class OneDnnEngine final : public Engine {
 public:
  OneDnnEngine(Traits traits, std::optional<Source> bands)
      : Engine(std::move(traits)), bands_(bands) {}

  bool Supports(Source source) const override { return source == bands_; }
  bool Takes(const Int8Tile& tile, const Band& band) const override {
    return onednn::Takes(tile, band);
  }
  std::string Prepare(const Int8Tile& tile, const Band* band) const override {
    return onednn::Prepare(tile, band);
  }
  void Run(const Int8Tile& tile, const Band* band) const override { onednn::Run(tile, band); }

 private:
  const std::optional<Source> bands_;
};

int64_t BytesThatStayInL2() { return ThisMachine().l2_bytes * 5 / 8; }

}  // namespace

bool StaysInL2(ProductShape shape) {
  return !shape.cold && shape.WeightBytes() <= BytesThatStayInL2();
}

double Engine::WorkMicroseconds(ProductShape shape) const {
  const Costs& cpu = ThisMachine().kernels->costs;
  const EngineCosts& own = traits.costs;
  const double reading = cpu.reading_in_rows * (StaysInL2(shape) ? 1 : 2);
  // One row waits for its weights, however fast the engine is.
  double rows = std::max(RoundUp(shape.rows, own.padded_rows) / own.speed, 1.0);
  if (!shape.format->is_plain) {
    // Our tile unpacks while it multiplies, or not at all. Other engines wait for a copy in each
    // pass over the weights, and take two passes where the values' lack of headroom matters.
    const double passes = CeilDiv(shape.rows, traits.limits.rows);
    rows = traits.reads_int4
               ? rows + (traits.saturates ? 0.1 * rows : passes * cpu.reading_in_rows)
               : rows * (traits.saturates ? 2 : 1) + passes * (4 + cpu.reading_in_rows);
  }
  const double each_column = rows * shape.depth + reading * shape.ColumnBytes() +
                             (shape.rows + reading) * cpu.epilogue_in_depth;
  return each_column * (shape.columns + 16) / cpu.multiply_adds_per_microsecond;
}

double Engine::Microseconds(ProductShape shape, int64_t tile_rows, int64_t tile_sums) const {
  const EngineCosts& own = traits.costs;
  const double columns = shape.columns, bytes = shape.WeightBytes();
  const double passes = CeilDiv(shape.rows, tile_rows);
  const double tiles = std::max({1.0, columns * shape.rows / tile_sums,
                                 passes * columns * shape.depth / traits.limits.weights});
  const double cold_bytes = shape.cold ? bytes : std::max(bytes - BytesThatStayInL2(), 0.0);
  // A few rows have too little work for any engine to hide the wait behind.
  const double stalled_rows = std::min(passes * own.stalled_rows, shape.rows / 8.0);
  return WorkMicroseconds(shape) + own.step_microseconds + tiles * own.call_microseconds +
         stalled_rows * cold_bytes / ThisMachine().kernels->costs.multiply_adds_per_microsecond;
}

std::unique_ptr<Engine> MakeNativeEngine(const Kernels& kernels) {
  return std::make_unique<NativeEngine>(kernels);
}

std::unique_ptr<Engine> MakeOneDnnEngine(const onednn::Route& route, const Kernels& kernels,
                                         double lead) {
  const auto has = [&](const char* part) {
    return route.implementation.find(part) != std::string::npos;
  };
  // Without VNNI, a vector of products takes three instructions.
  const double density = (has("avx512") ? 64.0 : 32.0) / (route.saturates ? 3 : 1);
  // VNNI runs on two of the vector ports, and a mix of multiplies and adds on at least three.
  const double ports = !route.saturates && kernels.needs_headroom ? 2.0 / 3 : 1;
  const double speed = density * ports / kernels.tile.density / lead;
  TileLimits limits{6, 96, 12 << 10, 256 << 10, 16 << 10, 256};
  // With VNNI, a call costs more than finishing its sums from L2 does.
  if (!route.saturates) limits.sums *= 2, limits.window_sums *= 2;
  EngineCosts costs{speed, 2, 0.55, 3, 1};
  if (has("amx")) {
    // Estimates, untested on such a CPU. Its peak is eight times VNNI's, but L2 cannot feed that.
    // Each call configures the tile registers, and a tile must be large enough to hide it.
    limits = {16, 192, 48 << 10, 512 << 10, 48 << 10, 256};
    costs = {4 * speed, 2, 1.5, 3, 16};
  }
  std::optional<Source> bands;
  if (!route.band_implementation.empty()) {
    bands = route.panel_width == kNarrowBlock ? Source::kBandOfNarrowBlocks : Source::kBandOfPixels;
  }
  return std::make_unique<OneDnnEngine>(
      Engine::Traits{"onednn", route.implementation, route.saturates, route.rounds,
                     /*reads_int4=*/false, limits, costs},
      bands);
}

}  // namespace jaxint8
