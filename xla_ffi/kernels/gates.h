// One step of Flax's LSTM and GRU cells.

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

[[gnu::flatten]] void GruGates(const GateJob& shared) {
  const GateJob job = shared;
  ForEachUnit(job, [&](int64_t row, int64_t unit, const auto& load) {
    const auto gate = [&](const float* products, int64_t index) {
      return load([&](int64_t u) { return products + GateColumn(u, 3) + index * kGateUnits; });
    };
    const float* const x = job.from_input + row * job.input_stride;
    const float* const h = job.from_hidden + row * job.hidden_stride;
    const auto reset = Sigmoid(gate(x, 0) + gate(h, 0)), update = Sigmoid(gate(x, 1) + gate(h, 1));
    const auto fresh = Tanh(MulAdd(reset, gate(h, 2), gate(x, 2)));
    const auto previous =
        load([&](int64_t u) { return job.previous + row * job.state_stride + u; });
    Store(job.next + row * job.state_stride + unit,
          MulAdd(update, previous, (1.0f - update) * fresh));
  });
}
