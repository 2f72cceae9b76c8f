// What works on weights alone: look-ups and error feedback.
#include "fixtures.h"
#include "operators/error_feedback.h"
#include "operators/look_up.h"

namespace jaxint8 {
namespace {

void LookUpsReadTheColumns(Pool& pool) {
  for (int round = 0; round < 40; ++round) {
    const int64_t depth = Between(1, round < 36 ? 300 : 1300), entries = Between(1, 150),
                  count = Between(0, 300);
    const Layer table({depth, entries, 1}, round % 2 ? Kind::kFullRange : Kind::kInt4);
    const auto ids = Random<int32_t>(count, -entries - 2, entries + 1);
    Array<float> out(count * depth);
    LookUp(table.product, ids.data(), count, out.data(), pool);
    for (int64_t i = 0; i < count * depth; ++i) {
      const int64_t id = ids[i / depth];
      CHECK(id < -entries || id >= entries
                ? std::isnan(out[i])
                : out[i] == table.Weight(i % depth, (id + entries) % entries));
    }
  }
}

// When each input takes on the whole error of the one before, a column's sum is all but kept.
void FeedbackCarriesTheErrors(Pool& pool) {
  for (int round = 0; round < 20; ++round) {
    const int64_t depth = Between(1, 70), columns = Between(1, 150);
    const auto exact = Random<float>(depth * columns, -2000, 2000, 0.01f);
    Array<float> feedback(depth * depth);
    for (int64_t i = 0; i < depth * depth; ++i) feedback[i] = i % depth < i / depth;
    Array<int8_t> out(depth * columns);
    RoundWithFeedback({exact.data(), depth, columns, {feedback.data()}, out.data()}, pool);
    for (int64_t n = 0; n < columns; ++n) {
      double error = 0;
      for (int64_t at = n; at < depth * columns; at += columns) {
        error += exact[at] - out[at];
        CHECK(std::abs(error) < 0.501);
      }
    }
  }
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  CHECK(ThisMachine().kernels != nullptr);
  ThreadPool pool(3);
  LookUpsReadTheColumns(pool);
  FeedbackCarriesTheErrors(pool);
  std::printf("ok: look-ups and error feedback on %s\n", ThisMachine().kernels->name);
}
