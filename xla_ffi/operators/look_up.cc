#include "operators/look_up.h"

#include <cmath>

namespace jaxint8 {
namespace {

constexpr int64_t kIdsAtOnce = 32;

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
  for (int64_t k = 0; k < depth; k += 8, first += 2 * apart) {
    const int8_t* const second = first + apart;
    const int8_t eight[] = {first[0], first[1], second[0], second[1],
                            first[2], first[3], second[2], second[3]};
    if (k + 8 <= depth) {
      for (int i = 0; i < 8; ++i) out[k + i] = eight[i] * scale;
    } else {
      for (int i = 0; k + i < depth; ++i) out[k + i] = eight[i] * scale;
    }
  }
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
