// Attention and the updates of its caches on fenced buffers, against scalar arithmetic.
#include "fixtures.h"
#include "operators/attention_matrix.h"
#include "operators/attention_write.h"

namespace jaxint8 {
namespace {

// Row-major, with the axes in the order given.
PerAxis StridesOf(const PerAxis& sizes, const std::vector<Axis>& axes) {
  PerAxis strides{};
  int64_t stride = 1;
  for (size_t i = axes.size(); i-- > 0; stride *= sizes[axes[i]]) strides[axes[i]] = stride;
  return strides;
}

float Read(const void* data, FloatType type, int64_t index) {
  if (type == FloatType::kFloat32) return static_cast<const float*>(data)[index];
  const int bits = static_cast<const uint16_t*>(data)[index];
  const int digits = type == FloatType::kBfloat16 ? 7 : 10, bias = (1 << (14 - digits)) - 1;
  const int exponent = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
  const float size =
      std::ldexp(fraction + (exponent ? 1 << digits : 0), std::max(exponent, 1) - bias - digits);
  return bits >> 15 ? -size : size;
}

// Quarters, which every type holds exactly, in a type that is chosen at random.
struct RandomFloats {
  explicit RandomFloats(int64_t count)
      : type(FloatType(Between(0, 2))), bytes(count * BytesOf(type)) {
    auto floats = Random<float>(count, -8, 8, 0.25f);
    Convert(RowsOf(floats.data(), count), {bytes.data(), count, 1, type}, 1, count);
    for (int64_t i = 0; i < count; ++i) CHECK(Read(bytes.data(), type, i) == floats[i]);
  }

  FloatTensor With(const PerAxis& strides) const { return {bytes.data(), strides, type}; }

  const FloatType type;
  mutable Array<uint8_t> bytes;
};

float At(const FloatTensor& tensor, const Position& at) {
  return Read(tensor.data, tensor.type, Offset(tensor.strides, at));
}

template <typename T>
T At(const Tensor<const T>& tensor, const Position& at) {
  return tensor.data[Offset(tensor.strides, at)];
}

int64_t At(const Integers& own, const Position& at) {
  return (own.stored.data ? own.factor * At(own.stored, at) : 0) + own.constant +
         Offset(own.steps, at);
}

bool Sees(const Attention& a, const Position& at) {
  bool sees = true;
  for (const Mask& mask : a.masks) sees &= (At(mask.values, at) != 0) == mask.wanted;
  for (const Comparison& own : a.comparisons) {
    const int64_t query = At(own.of_query, at), key = At(own.of_key, at);
    sees &= (own.relations & (query < key ? kLess : query > key ? kGreater : kEqual)) != 0;
  }
  return sees;
}

void CheckOneQuery(const Attention& a, int64_t head, int64_t query) {
  QueryNumbers own{a.scoring.scale, a.scoring.cap, -INFINITY, 1};
  for (const auto& [values, member] : a.query_terms) {
    own.*member =
        At(values, {query, 0, 0, 0, head}) * (member == &QueryNumbers::sink ? 1 : own.*member);
  }
  std::vector<double> scores;
  for (int64_t key = 0; key < a.sizes[kKeyAxis]; ++key) {
    double score = 0;
    for (Position at{query, key, 0, 0, head}; at[kDepthAxis] < a.sizes[kDepthAxis];
         ++at[kDepthAxis]) {
      score += own.scale * At(a.queries, at) * At(a.keys, at);
    }
    if (a.scoring.cap) score = own.cap * std::tanh(score);
    const Position at{query, key, 0, 0, head};
    for (const BiasTerm& bias : a.biases) score = float(score + bias.factor * At(bias.values, at));
    scores.push_back(Sees(a, at) ? score : a.scoring.fill);
  }
  const double most = std::max<double>(own.sink, *std::max_element(scores.begin(), scores.end()));
  double total = std::exp(own.sink - most);
  for (double& score : scores) total += score = std::exp(score - most);
  for (size_t key = 0; a.scoring.zeroes_masked && key < scores.size(); ++key) {
    scores[key] *= Sees(a, {query, int64_t(key), 0, 0, head});
  }
  const double bound = !a.rounded_from ? 0.15 : a.out.type == FloatType::kFloat32 ? 1e-4 : 0.02;
  for (int64_t d = 0; d < a.sizes[kValueAxis]; ++d) {
    double sum = 0;
    for (int64_t key = 0; key < a.sizes[kKeyAxis]; ++key)
      sum += scores[key] * At(a.values, {0, key, 0, d, head});
    CHECK(std::abs(At(a.out, {query, 0, 0, d, head}) - own.gain * sum / total) < bound);
  }
}

// Counted or stored positions of the keys, against those of the queries.
Comparison RandomComparison(const Array<int32_t>& positions) {
  Comparison own{{}, {}, int32_t(Between(1, 6))};
  own.of_query.constant = Between(-5, positions.size());
  own.of_query.steps[kQueryAxis] = Between(0, 1);
  own.of_query.steps[kFirstBatchAxis] = Between(0, 1) * 7;
  own.of_key.constant = Between(0, 3);
  const bool is_stored = Between(0, 1);
  if (is_stored) own.of_key.stored.data = positions.data();
  (is_stored ? own.of_key.stored.strides : own.of_key.steps)[kKeyAxis] = 1;
  return own;
}

void AttentionMatchesScalarArithmetic(Pool& pool) {
  for (int round = 0; round < 160; ++round) {
    std::snprintf(current_case, sizeof current_case, "attention %d", round);
    Attention a;
    a.sizes.fill(1);
    const int64_t heads = a.sizes[kFirstBatchAxis] = Between(1, 3);
    const int64_t queries = a.sizes[kQueryAxis] = Between(1, round % 4 ? 9 : 140);
    const int64_t keys = a.sizes[kKeyAxis] = Between(1, round % 4 ? 400 : 210);
    const int64_t depth = a.sizes[kDepthAxis] = Between(1, 20);
    const int64_t value_depth = a.sizes[kValueAxis] = Between(1, round % 2 ? 90 : 20);
    const auto in_any_order = [&](Axis rows, Axis columns) {
      std::vector<Axis> axes{kFirstBatchAxis, rows, columns};
      std::shuffle(axes.begin(), axes.end() - (Between(0, 5) != 0), generator);
      return StridesOf(a.sizes, axes);
    };
    const RandomFloats q(heads * queries * depth), k(heads * keys * depth),
        v(heads * keys * value_depth);
    const RandomFloats out(heads * queries * value_depth), numbers(heads * queries);
    a.queries = q.With(in_any_order(kQueryAxis, kDepthAxis));
    a.keys = k.With(in_any_order(kKeyAxis, kDepthAxis));
    a.values = v.With(in_any_order(kKeyAxis, kValueAxis));
    a.out = out.With(in_any_order(kQueryAxis, kValueAxis));
    a.scoring = {0.3f, Between(0, 3) ? 0 : 2.0f, Between(0, 5) ? -1e30f : -1, false,
                 !Between(0, 2)};
    a.reads_a_cache = Between(0, 2);
    if (Between(0, 4) == 0) a.rounded_from = 0;
    for (const auto member :
         {&QueryNumbers::scale, &QueryNumbers::cap, &QueryNumbers::sink, &QueryNumbers::gain}) {
      if (!Between(0, 3))
        a.query_terms.push_back(
            {numbers.With(StridesOf(a.sizes, {kQueryAxis, kFirstBatchAxis})), member});
    }

    // Both hide the last keys, as they would a cache's unused slots.
    auto bias = Random<float>(heads * queries * keys, -8, 8, 0.25f);
    auto mask = Random<uint8_t>(heads * queries * keys, 0, 1);
    const PerAxis strides = in_any_order(kQueryAxis, kKeyAxis);
    const int64_t unbiased = Between(0, keys), unmasked = Between(0, keys);
    const bool wanted = Between(0, 1);
    for (int64_t i = 0; i < heads * queries * keys; ++i) {
      if (i / strides[kKeyAxis] % keys >= unbiased) bias[i] = -1e20f;
      if (i / strides[kKeyAxis] % keys >= unmasked) mask[i] = !wanted;
    }
    if (Between(0, 2) == 0) a.biases.push_back({{bias.data(), strides}, 2, false});
    if (Between(0, 2) == 0) a.masks.push_back({{mask.data(), strides}, wanted});
    Array<int32_t> ring(keys);
    for (int64_t i = 0, turn = Between(0, keys); i < keys; ++i) ring[i] = (i + turn) % keys;
    for (int count = Between(0, 2); count > 0; --count)
      a.comparisons.push_back(RandomComparison(ring));
    Attend(a, pool);
    for (int64_t i = 0; i < heads * queries; ++i) CheckOneQuery(a, i / queries, i % queries);
  }
}

void WritesAreWrappedAndThenClampedOrDropped() {
  constexpr Axis kPoints{2}, kSlots{3};
  for (int round = 0; round < 100; ++round) {
    std::snprintf(current_case, sizeof current_case, "write %d", round);
    CacheWrite write;
    write.sizes.fill(1);
    const int64_t rows = write.sizes[kWrittenRows] = Between(1, 3);
    const int64_t columns = write.sizes[kWrittenColumns] = Between(1, 300);
    const int64_t points = write.sizes[kPoints] = Between(1, 4), slots = Between(1, 5);
    const auto in_any_order = [&](Axis outer) {
      PerAxis sizes = write.sizes;
      sizes[kSlots] = slots;
      std::vector<Axis> axes{outer, kWrittenRows, kWrittenColumns};
      std::shuffle(axes.begin(), axes.end() - Between(0, 1), generator);
      return StridesOf(sizes, axes);
    };
    const RandomFloats source(points * rows * columns), cache(slots * rows * columns);
    write.source = source.With(in_any_order(kPoints));
    write.target = cache.With(in_any_order(kSlots));
    write.drops = Between(0, 1);
    const auto indices = Random<int32_t>(points, -8, 8);
    write.indices = {{{{indices.data(), StridesOf(write.sizes, {kPoints})}},
                      slots,
                      slots - 1,
                      write.target.strides[kSlots]}};

    std::vector<float> expected;
    for (int64_t i = 0; i < slots * rows * columns; ++i)
      expected.push_back(Read(write.target.data, cache.type, i));
    for (int64_t i = 0; i < points * rows * columns; ++i) {
      Position at{i / columns % rows, i % columns, i / columns / rows};
      const int64_t slot = indices[at[kPoints]] + (indices[at[kPoints]] < 0 ? slots : 0);
      at[kSlots] = std::clamp<int64_t>(slot, 0, slots - 1);
      if (at[kSlots] == slot || !write.drops)
        expected[Offset(write.target.strides, at)] = At(write.source, at);
    }
    Write(write);
    for (size_t i = 0; i < expected.size(); ++i)
      CHECK(Read(write.target.data, cache.type, i) == expected[i]);
  }
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  CHECK(ThisMachine().kernels != nullptr);
  ThreadPool pool(3);
  AttentionMatchesScalarArithmetic(pool);
  WritesAreWrappedAndThenClampedOrDropped();
  std::printf("ok: attention on %s\n", ThisMachine().kernels->name);
}
