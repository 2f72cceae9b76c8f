// Every operator on awkward shapes and exact-size buffers, against scalar arithmetic.
#include <deque>
#include <future>
#include <limits>
#include <string_view>

#include "fixtures.h"
#include "operators/dense.h"
#include "operators/experts.h"
#include "operators/heads.h"
#include "operators/recurrent.h"

namespace jaxint8 {
namespace {

// Inputs are multiples of kStep in this range, so quantizing them loses nothing.
constexpr float kStep = 1.0f / 128;
constexpr float kRange[] = {-128 * kStep, 127 * kStep};
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

struct Sizes {
  int64_t rows, depth, columns;
};

struct Case {
  Sizes shape;
  Kind kind;
  Backend backend;
  Pool& pool;
};

template <typename T>
Rows RowsOf(const Array<T>& values, Sizes shape, Rows::Type type = Rows::Type::kFloat) {
  return {type, values.data(), shape.rows, nullptr, nullptr, nullptr, shape.depth};
}

Array<float> RandomInputs(int64_t count) { return Random<float>(count, -128, 127, kStep); }

bool Near(double actual, double expected, double tolerance = 1e-3) {
  return std::abs(actual - expected) <= tolerance * (1 + std::abs(expected));
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double Activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kRelu: return std::max(x, 0.0);
    case Activation::kGelu: return x * Sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
    case Activation::kTanh: return std::tanh(x);
    case Activation::kSigmoid: return Sigmoid(x);
    case Activation::kSilu: return x * Sigmoid(x);
    default: return x;
  }
}

template <typename Code>
void TestMatmul(const Case& c, Rows::Type type) {
  const auto [rows, depth, columns] = c.shape;
  const Layer layer({depth, columns, 1}, c.kind);
  const int most = std::numeric_limits<Code>::max();
  const auto codes = Random<Code>(rows * depth, most - (c.kind == Kind::kExtreme ? 1 : 255), most);
  const auto zero_points = Random<int32_t>(rows, most - 255, most);
  Rows input = RowsOf(codes, c.shape, type);
  input.zero_points = zero_points.data();
  Array<int32_t> out(rows * columns);
  Matmul(input, layer.product.weights, out.data(), c.backend, c.pool);
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t n = 0; n < columns; ++n) {
      CHECK(out[m * columns + n] == layer.Dot<int64_t>(&codes[m * depth], n, zero_points[m]));
    }
  }
}

void TestDense(const Case& c) {
  const auto [rows, depth, columns] = c.shape;
  Layer layer({depth, columns, 1}, c.kind);
  if (c.kind == Kind::kInt4 && Between(0, 1)) layer.product.weights.stamp = kFloatSlice;
  auto x = RandomInputs(rows * depth);
  if (depth > 1 && Between(0, 1)) {
    for (int64_t m = 0; m < rows; ++m) std::copy_n(kRange, 2, &x[m * depth]);
  } else {
    layer.product.range = kRange;
  }
  Array<float> smoothing(2 * depth);
  std::fill_n(&smoothing[depth], depth, 1);
  if (Between(0, 1)) layer.product.smoothing = smoothing.data();
  if (rows > 1) x[depth - 1] = Between(0, 1) ? kNaN : INFINITY;

  const Activation activation{static_cast<int32_t>(Between(0, 5))};
  const auto residual = RandomInputs(Between(0, 1) * rows * columns);
  Array<float> out(rows * columns);
  Dense(RowsOf(x, c.shape), layer.product, activation, residual.data(), out.data(), c.backend,
        c.pool);
  for (int64_t m = 0; m < rows; ++m) {
    const auto logits = layer.Apply(&x[m * depth]);
    for (int64_t n = 0, at = m * columns; n < columns; ++n, ++at) {
      const double y = Activate(activation, logits[n]) + (residual.empty() ? 0 : residual[at]);
      CHECK(m == 0 && rows > 1 ? std::isnan(out[at]) : Near(out[at], y));
    }
  }
}

// Rows whose rotations are known: they are made by rotating those, entry by entry.
void TestRotation(const Case& c) {
  const auto [rows, depth, columns] = c.shape;
  Layer layer({depth, columns, 1}, c.kind);
  auto rotated = RandomInputs(rows * depth);
  if (depth > 1 && Between(0, 1)) {
    for (int64_t m = 0; m < rows; ++m) std::copy_n(kRange, 2, &rotated[m * depth]);
  } else {
    layer.product.range = kRange;
  }
  Array<float> smoothing(2 * depth), x(rows * depth), out(rows * columns);
  for (int64_t k = 0; k < depth; ++k) smoothing[k] = k % 5, smoothing[depth + k] = k % 3 ? 2 : -1;
  layer.product.smoothing = smoothing.data();
  for (int64_t at = 0; at < rows * depth; ++at) {
    const int64_t k = at % depth, place = k % 64;
    const bool in_block = k - place + 64 <= depth;
    float value = in_block ? 0 : rotated[at];
    for (int j = 0; in_block && j < 64; ++j) {
      value += rotated[at - place + j] * (__builtin_parity(place & j) ? -0.125f : 0.125f);
    }
    x[at] = value / smoothing[depth + k] + smoothing[k];
  }
  Dense(RowsOf(x, c.shape), layer.product, Activation::kNone, nullptr, out.data(), c.backend,
        c.pool);
  for (int64_t m = 0; m < rows; ++m) {
    const auto expected = layer.Apply(&rotated[m * depth]);
    for (int64_t n = 0; n < columns; ++n) CHECK(Near(out[m * columns + n], expected[n]));
  }
}

// The second expert is always in INT8, so a call mixes kinds.
void TestExperts(const Case& c) {
  const auto [rows, depth, columns] = c.shape;
  const int64_t count = Between(1, 4);
  std::deque<Layer> layers;
  for (int64_t at = 0; at < count; ++at) {
    layers.emplace_back(WeightShape{depth, columns, 1}, at == 1 ? Kind::kHeadroom : c.kind);
    layers.back().product.range = kRange;
  }
  const auto x = RandomInputs(rows * depth);
  auto ids = Random<int32_t>(rows, -1, count);
  if (Between(0, 1)) std::sort(ids.begin(), ids.end());
  std::vector<int> asked(count);
  const auto product = [&](int64_t expert) { return ++asked[expert], layers[expert].product; };
  Array<float> out(rows * columns);
  Experts(RowsOf(x, c.shape), ids.data(), {count, columns, product}, out.data(), c.backend, c.pool);
  for (int64_t at = 0; at < count; ++at) {
    CHECK(asked[at] == (std::find(ids.begin(), ids.end(), at) != ids.end()));
  }
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t n = 0; n < columns; ++n) {
      const float y = out[m * columns + n];
      CHECK(ids[m] < 0        ? y == 0
            : ids[m] == count ? std::isnan(y)
                              : Near(y, layers[ids[m]].Apply(&x[m * depth], n)));
    }
  }
}

LogitStep StepOf(std::string_view name, RowOperand operand) {
  const Operation* found = ThisMachine().kernels->operations;
  while (found->name != name) ++found;
  return {found->run, {{}, operand}};
}

void TestHeads(const Case& c) {
  const auto [rows, depth, width] = c.shape;
  Layer layer({depth, width, 1}, c.kind);
  layer.product.range = kRange;
  const bool adjusts = Between(0, 1);
  const int64_t first = adjusts ? Between(0, width - 1) : 0;
  const int64_t columns = adjusts ? Between(1, width - first) : width;
  const auto factors = RandomInputs(rows), shifts = RandomInputs(columns);
  Logits head{layer.product, first, columns};
  if (adjusts) {
    head.steps = {StepOf("mul", {factors.data(), 1, true}),
                  StepOf("add", {shifts.data(), 0, false})};
  }
  const int64_t k = Between(0, 1) ? columns : Between(1, std::min<int64_t>(columns, 5));
  const auto x = RandomInputs(rows * depth);
  const auto targets = Random<int32_t>(rows, -1, columns);
  Array<float> log_probs(rows), values(rows * k);
  Array<int32_t> indices(rows * k);
  const Rows input = RowsOf(x, c.shape);
  DenseLogProb(input, head, targets.data(), log_probs.data(), c.backend, c.pool);
  DenseTopK(input, head, k, values.data(), indices.data(), c.backend, c.pool);
  for (int64_t m = 0; m < rows; ++m) {
    const auto all = layer.Apply(&x[m * depth]);
    std::vector<double> logits(all.begin() + first, all.begin() + first + columns);
    for (int64_t n = 0; adjusts && n < columns; ++n) logits[n] = logits[n] * factors[m] + shifts[n];
    double total = 0;
    for (const double logit : logits) total += std::exp(logit);
    CHECK(targets[m] < 0 || targets[m] == columns
              ? std::isnan(log_probs[m])
              : Near(log_probs[m], logits[targets[m]] - std::log(total)));
    for (int64_t i = m * k; i < (m + 1) * k; ++i) CHECK(Near(values[i], logits.at(indices[i])));
    std::sort(logits.rbegin(), logits.rend());
    for (int64_t i = 0; i < k; ++i) CHECK(Near(values[m * k + i], logits[i]));
  }
}

// One step from `h`, which is rounded as the operator rounds it. Updates `c` and returns the new h.
std::vector<double> Step(const Recurrence& r, const Layer& input, const Layer& hidden,
                         const float* x, const float* h, std::vector<double>& c) {
  const int64_t units = r.units;
  const auto of_state = [&](std::vector<float> seen) {
    if (!r.hidden.weights.floats) {
      for (float& v : seen) v = std::clamp(std::rint(v / kStep) * kStep, kRange[0], kRange[1]);
    }
    return hidden.Apply(seen.data());
  };
  std::vector<float> state(h, h + units);
  const auto a = input.Apply(x), b = of_state(state);
  for (int64_t u = 0; u < units; ++u) state[u] *= Sigmoid(a[u] + b[u]);
  const auto of_reset = r.resets_first ? of_state(state) : b;
  std::vector<double> next(units);
  for (int64_t u = 0; u < units; ++u) {
    const auto gate = [&](int index) { return a[index * units + u] + b[index * units + u]; };
    if (r.cell == Cell::kLstm) {
      c[u] = Sigmoid(gate(1)) * c[u] + Sigmoid(gate(0)) * std::tanh(gate(2));
      next[u] = Sigmoid(gate(3)) * std::tanh(c[u]);
    } else {
      const double reset = r.resets_first ? 1 : Sigmoid(gate(0)), update = Sigmoid(gate(1));
      const double fresh = std::tanh(a[2 * units + u] + reset * of_reset[2 * units + u]);
      next[u] = fresh + (r.update_writes ? 1 - update : update) * (h[u] - fresh);
    }
  }
  return next;
}

void TestRecurrent(const Case& c, Cell cell, bool resets_first, int64_t steps) {
  const auto [batch, depth, units] = c.shape;
  const Layer input({depth, units, GateCount(cell)}, c.kind);
  const Layer hidden({units, units, GateCount(cell)}, Kind(Between(0, 3)));
  const int64_t cells = cell == Cell::kLstm ? batch * units : 0;
  auto x = RandomInputs(batch * steps * depth);
  const auto initial_h = RandomInputs(batch * units), initial_c = RandomInputs(cells);
  auto lengths = Random<int32_t>(steps ? Between(0, 1) * batch : 0, 1, steps);
  Array<float> y(batch * steps * units), final_h(batch * units), final_c(cells);
  Recurrence r{cell,           input.product,    hidden.product,   batch,          steps,
               units,          !Between(0, 1),   !Between(0, 1),   !Between(0, 1), x.data(),
               lengths.data(), initial_h.data(), initial_c.data(), y.data(),       final_h.data(),
               final_c.data()};
  r.input.range = r.hidden.range = kRange;
  r.resets_first = resets_first;
  r.update_writes = Between(0, 1);
  auto mask = Random<int32_t>(lengths.empty() ? Between(0, 1) * batch * steps : 0, 0, 1);
  if (Between(0, 1)) std::sort(mask.begin(), mask.end());  // Whole chunks are then left out.
  r.mask = mask.data();
  for (int64_t i = 0; i < static_cast<int64_t>(mask.size()); ++i) {
    if (!mask[i]) x[(r.time_major ? i % steps * batch + i / steps : i) * depth] = kNaN;
  }
  Recur(r, c.backend, c.pool);

  for (int64_t row = 0; row < batch; ++row) {
    const auto at = [&](int64_t t) { return r.time_major ? t * r.batch + row : row * steps + t; };
    const int64_t length = lengths.empty() ? steps : lengths[row];
    const float* h = &initial_h[row * units];
    std::vector<double> state(units);
    if (cells) std::copy_n(&initial_c[row * units], units, state.begin());
    for (int64_t step = 0; step < length; ++step) {
      const int64_t time = r.reverse ? length - 1 - step : step;
      const float* const out = &y[at(r.keep_order ? time : step) * units];
      if (mask.empty() || mask[row * steps + time]) {
        const auto next = Step(r, input, hidden, &x[at(time) * depth], h, state);
        for (int64_t u = 0; u < units; ++u) CHECK(Near(out[u], next[u], 5e-3));
      } else {
        CHECK(std::equal(h, h + units, out));
      }
      h = out;
    }
    for (int64_t u = 0; u < units; ++u) {
      CHECK(final_h[row * units + u] == h[u]);
      CHECK(!cells || Near(final_c[row * units + u], state[u], 5e-3));
    }
  }

  // Traced lengths reach the operator unchecked.
  for (int32_t& length : lengths) {
    const int32_t wild[] = {INT32_MIN, -1, 0, static_cast<int32_t>(steps + 1), INT32_MAX};
    length = wild[Between(0, 4)];
  }
  Recur(r, c.backend, c.pool);
}

// More shapes than a thread keeps primitives for, from several callers on one pool.
void TestOverlappingCalls(Backend backend, Pool& pool) {
  constexpr int64_t kRows = 90, kDepth = 260, kColumns = 200;
  const Layer layer({kDepth, kColumns, 1}, Kind::kHeadroom);
  const auto x = RandomInputs(kRows * kDepth);
  const auto run = [&](int64_t rows) {
    Array<float> out(rows * kColumns);
    Dense(RowsOf(x, {rows, kDepth, kColumns}), layer.product, Activation::kGelu, nullptr,
          out.data(), backend, pool);
    return out;
  };
  const auto whole = run(kRows);
  std::vector<std::future<void>> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.push_back(std::async(std::launch::async, [&] {
      for (int64_t rows = 1; rows < kRows; ++rows) {
        const auto part = run(rows);
        CHECK(std::equal(part.begin(), part.end(), whole.begin()));
      }
    }));
  }
  for (auto& caller : callers) caller.get();
}

void TestBackend(Backend backend) {
  ThreadPool alone(1), several(3);
  const auto case_of = [&](Sizes shape, Kind kind) {
    std::snprintf(current_case, sizeof current_case, "backend %d, kind %d, shape %ld x %ld x %ld",
                  static_cast<int>(backend), static_cast<int>(kind), shape.rows, shape.depth,
                  shape.columns);
    return Case{shape, kind, backend, Between(0, 3) ? several : alone};
  };
  std::vector<Sizes> products = {{0, 5, 3},     {1, 1, 1},      {2, 65536, 3}, {1, 1030, 777},
                                 {197, 67, 65}, {33, 257, 259}, {3, 9, 4099},  {13, 2113, 17}};
  std::vector<Sizes> sequences = {{0, 3, 3},    {1, 1, 1},     {1, 2100, 23},
                                  {2, 33, 275}, {101, 13, 17}, {13, 65, 81}};
  for (int64_t i = 1; i <= 66; ++i) products.push_back({i % 14 + 1, i, Between(1, 140)});
  for (int64_t i = 1; i <= 18; ++i) sequences.push_back({i % 7 + 1, Between(1, 40), i});

  for (const Kind kind : {Kind::kHeadroom, Kind::kFullRange, Kind::kExtreme, Kind::kFloat,
                          Kind::kFloatSlice, Kind::kInt4}) {
    for (const Sizes shape : products) {
      const Case c = case_of(shape, kind);
      if (kind != Kind::kFloat && kind != Kind::kFloatSlice) {
        TestMatmul<uint8_t>(c, Rows::Type::kUint8);
        TestMatmul<int8_t>(c, Rows::Type::kInt8);
      }
      TestDense(c);
      if (kind != Kind::kFloat) TestRotation(c);
      TestHeads(c);
      TestExperts(c);
    }
    if (kind == Kind::kInt4) continue;  // No recurrent layer has such weights.
    for (const Sizes shape : sequences) {
      const auto steps = [&] { return shape.rows == 1 ? 51 : Between(0, 5); };
      TestRecurrent(case_of(shape, kind), Cell::kLstm, false, steps());
      TestRecurrent(case_of(shape, kind), Cell::kGru, false, steps());
      TestRecurrent(case_of(shape, kind), Cell::kGru, true, steps());
    }
  }
  TestOverlappingCalls(backend, several);
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  const Machine& machine = ThisMachine();
  if (!machine.kernels) return std::puts("skipped: this CPU has no tuned kernels") < 0;
  TestBackend(Backend::kNative);
  std::printf("ok: native %s\n", machine.kernels->name);
  if (!machine.onednn) return std::puts("skipped: oneDNN") < 0;
  TestBackend(Backend::kOneDnn);
  std::printf("ok: oneDNN %s\n", machine.onednn->traits.kernel.c_str());
}
