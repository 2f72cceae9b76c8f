// The gates of one step of an LSTM or a GRU.

// Where gate 0 of a unit stands in a row. Gate g follows at g * kGateUnits.
inline int64_t GateColumn(int64_t unit, int64_t gates) {
  return unit / kGateUnits * kGateUnits * gates + unit % kGateUnits;
}

// Calls body(row, unit, load) over the units, several vectors at a time where there are enough.
// `load(address)` reads from address(u) for the first unit u of each vector.
template <typename Body>
inline void ForEachUnit(const GateJob& job, const Body& body) {
  for (int64_t row = 0; row < job.rows; ++row) {
    int64_t unit = 0;
    for (; unit + kSeveralLanes <= job.units; unit += kSeveralLanes) {
      body(row, unit, [&](const auto& address) {
        return Several::Of([&](int i) { return Load(address(unit + i * kLanes)); });
      });
    }
    for (; unit < job.units; unit += kLanes) {
      body(row, unit, [&](const auto& address) { return Load(address(unit)); });
    }
  }
}

[[gnu::flatten]] void LstmGates(const GateJob& shared) {
  const GateJob job = shared;
  ForEachUnit(job, [&](int64_t row, int64_t unit, const auto& load) {
    const auto gate = [&](int64_t index) {
      const float* const x = job.from_input + row * job.input_stride + index * kGateUnits;
      const float* const h = job.from_hidden + row * job.hidden_stride + index * kGateUnits;
      return load([&](int64_t u) { return x + GateColumn(u, 4); }) +
             load([&](int64_t u) { return h + GateColumn(u, 4); });
    };
    float* const cells = job.cell + row * job.state_stride;
    const auto written = Sigmoid(gate(0)) * Tanh(gate(2));
    const auto cell = MulAdd(Sigmoid(gate(1)), load([&](int64_t u) { return cells + u; }), written);
    Store(cells + unit, cell);
    Store(job.next + row * job.state_stride + unit, Sigmoid(gate(3)) * Tanh(cell));
  });
}

template <GruPass kPass>
[[gnu::flatten]] void GruPassGates(const GateJob& shared) {
  const GateJob job = shared;
  const int64_t hidden_gates = kPass == GruPass::kWhole ? 3 : job.hidden_gates;
  ForEachUnit(job, [&](int64_t row, int64_t unit, const auto& load) {
    const auto x = [&](int64_t index) {
      const float* const first = job.from_input + row * job.input_stride + index * kGateUnits;
      return load([&](int64_t u) { return first + GateColumn(u, 3); });
    };
    const auto h = [&](int64_t index) {
      const float* const first = job.from_hidden + row * job.hidden_stride + index * kGateUnits;
      return load([&](int64_t u) { return first + GateColumn(u, hidden_gates); });
    };
    const int64_t state = row * job.state_stride;
    const auto previous = load([&](int64_t u) { return job.previous + state + u; });
    const auto mix = [&](const auto& kept, const auto& fresh) {
      Store(job.next + state + unit, MulAdd(kept, previous, (1.0f - kept) * fresh));
    };
    if constexpr (kPass == GruPass::kUpdate) {
      mix(load([&](int64_t u) { return job.cell + state + u; }), Tanh(x(2) + h(0)));
    } else {
      const auto reset = Sigmoid(x(0) + h(0)), kept = Sigmoid(job.update_sign * (x(1) + h(1)));
      if constexpr (kPass == GruPass::kWhole) {
        mix(kept, Tanh(MulAdd(reset, h(2), x(2))));
      } else {
        Store(job.next + state + unit, reset * previous);
        Store(job.cell + state + unit, kept);
      }
    }
  });
}

void GruGates(const GateJob& job) {
  switch (job.pass) {
    case GruPass::kWhole: return GruPassGates<GruPass::kWhole>(job);
    case GruPass::kReset: return GruPassGates<GruPass::kReset>(job);
    case GruPass::kUpdate: return GruPassGates<GruPass::kUpdate>(job);
  }
}
