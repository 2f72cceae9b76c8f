#include "operators/look_up.h"

#include <cmath>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr int64_t kIdsAtOnce = 32;

void ReadColumn(const Product& table, int64_t id, float* __restrict out) {
  const Weights& weights = table.weights;
  const int64_t depth = weights.depth;
  if (id < 0) id += weights.columns;
  if (id < 0 || id >= weights.columns) return static_cast<void>(std::fill_n(out, depth, NAN));
  const float scale = weights.scales[id];
  // Putting a run of codes in order first leaves a plain loop, which the compiler vectorizes.
  int8_t codes[kColumnRun];
  for (int64_t done = 0; done < depth; done += kColumnRun) {
    const int64_t count = std::min(kColumnRun, depth - done);
    weights.format->read_column(weights, id, done, count, codes);
    for (int64_t k = 0; k < count; ++k) out[done + k] = codes[k] * scale;
  }
  if (Rotates(table.smoothing, depth)) ThisMachine().kernels->rotate(out, depth);
  for (int64_t k = 0; table.smoothing && k < depth; ++k) out[k] *= table.smoothing[depth + k];
}

}  // namespace

void LookUp(const Product& table, const int32_t* ids, int64_t count, float* out, Pool& pool) {
  const int64_t depth = table.weights.depth, tasks = CeilDiv(count, kIdsAtOnce);
  Team team(pool, ChooseReadingThreads(4 * count * depth, pool.Threads()));
  team.Run(tasks, [&](int64_t task, int) {
    for (int64_t i = task * kIdsAtOnce; i < std::min(count, (task + 1) * kIdsAtOnce); ++i) {
      ReadColumn(table, ids[i], out + i * depth);
    }
  });
}

}  // namespace jaxint8
