// Attention on fenced buffers, against scalar arithmetic.
#include "fixtures.h"
#include "operators/attention.h"

namespace jaxint8 {
namespace {

// Row-major, with the axes in the order given.
template <typename T>
Tensor<T> TensorOf(T* data, const PerAxis& sizes, const std::vector<Axis>& axes) {
  Tensor<T> tensor{data, {}};
  int64_t stride = 1;
  for (size_t i = axes.size(); i-- > 0; stride *= sizes[axes[i]]) tensor.strides[axes[i]] = stride;
  return tensor;
}

template <typename T>
T& At(const Tensor<T>& tensor, int64_t head, int64_t query, int64_t key, int64_t feature) {
  const PerAxis& s = tensor.strides;
  return tensor.data[head * s[kFirstBatchAxis] + query * s[kQueryAxis] + key * s[kKeyAxis] +
                     feature * (s[kDepthAxis] + s[kValueAxis])];
}

void CheckOneQuery(const Attention& a, int64_t head, int64_t query) {
  std::vector<double> scores;
  for (int64_t key = 0; key < a.sizes[kKeyAxis]; ++key) {
    double score = 0;
    for (int64_t d = 0; d < a.sizes[kDepthAxis]; ++d) {
      score += a.scoring.scale * At(a.queries, head, query, 0, d) * At(a.keys, head, 0, key, d);
    }
    for (const BiasTerm& bias : a.biases)
      score += bias.factor * At(bias.values, head, query, key, 0);
    for (const auto& mask : a.masks) score = At(mask, head, query, key, 0) ? score : a.scoring.fill;
    scores.push_back(!a.comparisons.empty() && key > query ? a.scoring.fill : score);
  }
  const double most = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - most);
  for (int64_t d = 0; d < a.sizes[kValueAxis]; ++d) {
    double sum = 0;
    for (size_t key = 0; key < scores.size(); ++key)
      sum += scores[key] * At(a.values, head, 0, key, d);
    CHECK(std::abs(At(a.out, head, query, 0, d) - sum / total) < (a.rounded_from ? 1e-4 : 0.05));
  }
}

void AttentionMatchesScalarArithmetic(Pool& pool) {
  for (int round = 0; round < 120; ++round) {
    std::snprintf(current_case, sizeof current_case, "attention %d", round);
    Attention a;
    a.sizes.fill(1);
    const int64_t heads = a.sizes[kFirstBatchAxis] = Between(1, 3);
    const int64_t queries = a.sizes[kQueryAxis] = Between(1, round % 2 ? 9 : 140);
    const int64_t keys = a.sizes[kKeyAxis] = Between(1, 210);
    const int64_t depth = a.sizes[kDepthAxis] = Between(1, 20);
    const int64_t value_depth = a.sizes[kValueAxis] = Between(1, round % 2 ? 90 : 20);
    const auto in_any_order = [&](auto* data, Axis rows, Axis columns) {
      std::vector<Axis> axes{kFirstBatchAxis, rows, columns};
      std::shuffle(axes.begin(), axes.end() - (round % 4 != 0), generator);
      return TensorOf(data, a.sizes, axes);
    };
    const auto q = Random<float>(heads * queries * depth, -8, 8, 0.25f);
    const auto k = Random<float>(heads * keys * depth, -8, 8, 0.25f);
    const auto v = Random<float>(heads * keys * value_depth, -8, 8, 0.25f);
    const auto bias = Random<float>(heads * queries * keys, -8, 8, 0.25f);
    const auto mask = Random<uint8_t>(heads * queries * keys, 0, 1);
    Array<int32_t> positions(std::max(queries, keys));
    for (size_t i = 0; i < positions.size(); ++i) positions[i] = i;
    Array<float> out(heads * queries * value_depth);
    a.queries = in_any_order(q.data(), kQueryAxis, kDepthAxis);
    a.keys = in_any_order(k.data(), kKeyAxis, kDepthAxis);
    a.values = in_any_order(v.data(), kKeyAxis, kValueAxis);
    a.out = in_any_order(out.data(), kQueryAxis, kValueAxis);
    a.scoring = {0.3f, 0, -1e30f, false};
    a.reads_a_cache = Between(0, 1);
    if (round % 3 == 0) a.rounded_from = 0;
    if (Between(0, 1))
      a.biases.push_back({in_any_order(bias.data(), kQueryAxis, kKeyAxis), 2, false});
    if (Between(0, 1)) a.masks.push_back(in_any_order(mask.data(), kQueryAxis, kKeyAxis));
    if (Between(0, 1)) {
      a.comparisons.push_back({TensorOf<const int32_t>(positions.data(), a.sizes, {kQueryAxis}),
                               TensorOf<const int32_t>(positions.data(), a.sizes, {kKeyAxis}),
                               kEqual | kGreater});
    }
    Attend(a, pool);
    for (int64_t i = 0; i < heads * queries; ++i) CheckOneQuery(a, i / queries, i % queries);
  }
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  CHECK(ThisMachine().kernels != nullptr);
  ThreadPool pool(3);
  AttentionMatchesScalarArithmetic(pool);
  std::printf("ok: attention on %s\n", ThisMachine().kernels->name);
}
