#include "gemm/machine.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "base/require.h"
#include "base/scratch.h"
#include "gemm/isa.h"

namespace jaxint8 {
namespace {

int64_t L2Bytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 512 << 10;
}

// The engines are never destroyed: XLA's threads may outlive static destructors.
Machine Detect() {
  Machine machine;
  machine.l2_bytes = L2Bytes();
  const std::vector<Isa> allowed = AllowedIsas();
  if (allowed.empty()) return machine;
  Isa isa = allowed.front();
  machine.panel_width = isa.kernels->panel_width;
  if (const auto& route = onednn::FindRoute()) {
    machine.panel_width = route->panel_width;
    // The plainest tile, AVX2's, reads panels of any width.
    if (machine.panel_width != isa.kernels->panel_width) isa = allowed.back();
    machine.onednn = MakeOneDnnEngine(*route, *isa.kernels, isa.lead).release();
  }
  machine.kernels = isa.kernels;
  machine.fast_bfloat16 = isa.fast_bfloat16;
  machine.native = MakeNativeEngine(*isa.kernels).release();
  return machine;
}

}  // namespace

const Machine& ThisMachine() {
  static const Machine machine = Detect();
  return machine;
}

double MeasurePeak() {
  const Machine& machine = ThisMachine();
  Require(machine.kernels, "this CPU has no tuned kernels to measure");
  constexpr int64_t kRows = 12, kDepth = 384, kColumns = 64, kRepeats = 200;
  const Scratch<uint8_t> codes(kRows * kDepth);
  const Scratch<int8_t> weights(kDepth * kColumns);
  const Scratch<int32_t> sums(kRows * kColumns);
  std::fill_n(codes.data(), kRows * kDepth, 3);
  std::fill_n(weights.data(), kDepth * kColumns, 5);
  const int32_t column_sums[kColumns] = {};
  const Int8Tile tile{codes.data(),
                      weights.data(),
                      machine.panel_width,
                      kDepth * machine.panel_width,
                      kRows,
                      kDepth,
                      kColumns,
                      sums.data(),
                      {},
                      column_sums};
  double best = 0;
  for (int round = 0; round < 200; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kRepeats; ++i) machine.kernels->multiply_int8(tile);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, kRepeats * kRows * kDepth * kColumns / took.count());
  }
  return best;
}

}  // namespace jaxint8
