// One step of Flax's LSTM and GRU cells.

// Where gate 0 of a unit stands in a row. Gate g follows at g * kGateUnits.
inline int64_t GateColumn(int64_t unit, int64_t gates) {
  return unit / kGateUnits * kGateUnits * gates + unit % kGateUnits;
}

void LstmGates(const GateJob& shared) {
  const GateJob job = shared;
  const auto gate = [&](int64_t row, int64_t unit, int64_t index) {
    const int64_t column = GateColumn(unit, 4) + index * kGateUnits;
    return Load(job.from_input + row * job.input_stride + column) +
           Load(job.from_hidden + row * job.hidden_stride + column);
  };
  // Two passes halve the chain of dependent instructions, so more units are in flight.
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t unit = 0; unit < job.units; unit += kLanes) {
      float* const cell = job.cell + row * job.state_stride + unit;
      const Floats written = Sigmoid(gate(row, unit, 0)) * Tanh(gate(row, unit, 2));
      Store(cell, MulAdd(Sigmoid(gate(row, unit, 1)), Load(cell), written));
    }
  }
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t unit = 0; unit < job.units; unit += kLanes) {
      const int64_t at = row * job.state_stride + unit;
      Store(job.next + at, Sigmoid(gate(row, unit, 3)) * Tanh(Load(job.cell + at)));
    }
  }
}

void GruGates(const GateJob& shared) {
  const GateJob job = shared;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t unit = 0; unit < job.units; unit += kLanes) {
      const float* const x = job.from_input + row * job.input_stride + GateColumn(unit, 3);
      const float* const h = job.from_hidden + row * job.hidden_stride + GateColumn(unit, 3);
      const Floats reset = Sigmoid(Load(x) + Load(h));
      const Floats update = Sigmoid(Load(x + kGateUnits) + Load(h + kGateUnits));
      const Floats fresh = Tanh(MulAdd(reset, Load(h + 2 * kGateUnits), Load(x + 2 * kGateUnits)));
      const int64_t at = row * job.state_stride + unit;
      Store(job.next + at, MulAdd(update, Load(job.previous + at), (1.0f - update) * fresh));
    }
  }
}
