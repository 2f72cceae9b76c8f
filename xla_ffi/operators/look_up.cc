#include "operators/look_up.h"

#include <cmath>
#include <cstring>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr int64_t kIdsAtOnce = 32, kCodesAtOnce = 512;

const int8_t* ColumnAt(const Weights& w, int64_t id) {
  return w.panels + id / w.panel_width * w.panel_bytes + id % w.panel_width * 4;
}

void ReadColumn(const Product& table, int64_t id, float* __restrict out) {
  const Weights& weights = table.weights;
  const int64_t depth = weights.depth, apart = 4 * weights.panel_width;
  if (id < 0) id += weights.columns;
  if (id < 0 || id >= weights.columns) return static_cast<void>(std::fill_n(out, depth, NAN));
  const int8_t* first = ColumnAt(weights, id);
  const float scale = weights.scales[id];
  // Putting a run of codes in order first leaves a plain loop, which the compiler vectorizes.
  int8_t codes[kCodesAtOnce];
  for (int64_t done = 0; done < depth; done += kCodesAtOnce) {
    const int64_t count = std::min(kCodesAtOnce, depth - done);
    for (int64_t k = 0; k < count; k += 8, first += 2 * apart) {
      for (int pair = 0; pair < 4; ++pair) {
        std::memcpy(codes + k + 2 * pair, first + pair % 2 * apart + pair / 2 * 2, 2);
      }
    }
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
