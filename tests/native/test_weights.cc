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

// Every value fits int8, whatever the weights. Ordinary ones move by two steps at most.
void Int4ValuesFit(Pool& pool) {
  for (int round = 0; round < 20; ++round) {
    const int64_t depth = Between(1, 100), columns = Between(1, 150);
    const bool is_wild = round % 2;
    auto exact = Random<float>(depth * columns, -1190, 1190, is_wild ? 1e35f : 0.1f);
    const auto feedback = Random<float>(depth * depth, -100, 100, 0.1f);
    const auto importance = Random<float>(depth, 1, 1, 1.0f);
    if (is_wild) exact[0] = std::nanf("");
    Array<uint8_t> codes(depth * columns), groups((depth + 31) / 32 * columns);
    RoundToInt4({exact.data(), depth, columns, is_wild ? feedback.data() : nullptr,
                 importance.data(), codes.data(), groups.data()},
                pool);
    for (int64_t at = 0; at < depth * columns; ++at) {
      const int group = groups[at / columns / 32 * columns + at % columns];
      const int value = (codes[at] - group / 16) * (group % 16 + 1);
      CHECK(codes[at] < 16 && value >= -128 && value <= 127);
      CHECK(is_wild || std::abs(value - exact[at]) <= 32);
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
  Int4ValuesFit(pool);
  std::printf("ok: look-ups and error feedback on %s\n", ThisMachine().kernels->name);
}
