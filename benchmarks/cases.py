"""What is timed: stock linen models with seeded weights and inputs."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np

Kind = Literal["dense", "lstm", "lstm_step", "gru"]

_GATES = {"lstm": 4, "lstm_step": 4, "gru": 3}
_CALIBRATION_BATCHES = 4
# A calibrated range from one or two rows would clip the held-out input.
_CALIBRATION_ROWS = 16


class RecurrentStack(nn.Module):
    """Stock `nn.RNN` layers over batch-major input, with cells named layer0, layer1 and so on."""

    cell: type[nn.OptimizedLSTMCell] | type[nn.GRUCell]
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Any) -> Any:
        for index, width in enumerate(self.widths):
            x = nn.RNN(self.cell(width, name=f"layer{index}"))(x)
        return x


@dataclass(frozen=True)
class Workload:
    """A built case, held in NumPy arrays. Run it as `model.apply(variables, *inputs)`."""

    case: Case
    model: nn.Module
    variables: Any
    batches: list[tuple[Any, ...]]  # For calibration.
    inputs: tuple[Any, ...]  # Held out.


@dataclass(frozen=True)
class Case:
    """A model and the shape of its input. `sizes` is the input's width, then each layer's."""

    kind: Kind
    sizes: tuple[int, ...]
    batch: int
    steps: int = 1

    @property
    def name(self) -> str:
        if self.kind == "dense":
            return f"Dense {self.batch}x{self.sizes[0]}x{self.sizes[1]}"
        family = "GRU" if self.kind == "gru" else "LSTM"
        length = "one step" if self.kind == "lstm_step" else f"T {self.steps}"
        return f"{family} {'-'.join(map(str, self.sizes))}, {length}, batch {self.batch}"

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds of the matrix products in one call."""
        if self.kind == "dense":
            return self.batch * self.sizes[0] * self.sizes[1]
        per_gate = sum((k + n) * n for k, n in itertools.pairwise(self.sizes))
        return self.batch * self.steps * _GATES[self.kind] * per_gate

    def build(self, seed: int = 0) -> Workload:
        rng = np.random.default_rng(seed)
        model = self._model()
        inputs = self._inputs(rng, self.batch)
        # Flax's initialisers are slow for wide cells, and their zero biases would hide a peer
        # that was given the wrong ones.
        shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)
        variables = jax.tree.map(lambda leaf: _parameter(rng, leaf.shape), shapes)
        batch = max(self.batch, -(-_CALIBRATION_ROWS // self.steps))
        batches = [self._inputs(rng, batch) for _ in range(_CALIBRATION_BATCHES)]
        return Workload(self, model, variables, batches, inputs)

    def _model(self) -> nn.Module:
        if self.kind == "dense":
            return nn.Dense(self.sizes[1])
        if self.kind == "lstm_step":
            return nn.OptimizedLSTMCell(self.sizes[1])
        if self.kind == "gru":
            return RecurrentStack(nn.GRUCell, self.sizes[1:])
        return RecurrentStack(nn.OptimizedLSTMCell, self.sizes[1:])

    def _inputs(self, rng: np.random.Generator, batch: int) -> tuple[Any, ...]:
        if self.kind in ("lstm", "gru"):
            return (rng.standard_normal((batch, self.steps, self.sizes[0]), np.float32),)
        x = rng.standard_normal((batch, self.sizes[0]), np.float32)
        if self.kind == "dense":
            return (x,)
        # A carry that a real step could have left: h is an output gate times tanh(c).
        c = rng.standard_normal((batch, self.sizes[1]), np.float32)
        return ((c, rng.random(c.shape, np.float32) * np.tanh(c)), x)


def _parameter(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    deviation = shape[0] ** -0.5 if len(shape) == 2 else 0.1
    return deviation * rng.standard_normal(shape, np.float32)


def dense(m: int, k: int, n: int) -> Case:
    return Case("dense", (k, n), batch=m)


CASES: dict[str, list[Case]] = {
    "suite": [
        dense(1, 256, 256),
        dense(1, 1024, 1024),
        dense(1, 4096, 4096),
        dense(16, 1024, 1024),
        dense(128, 768, 3072),
        dense(1024, 1024, 1024),
        Case("lstm", (400, 1150, 1150, 400), batch=20, steps=35),
        Case("lstm", (400, 1150, 1150, 400), batch=1, steps=35),
        Case("lstm", (40, 256, 256, 256), batch=8, steps=160),
        Case("lstm", (128, 128), batch=1, steps=100),
        Case("lstm_step", (256, 256), batch=1),
    ],
    # Shapes that kernels tuned on the suite could neglect: odd sizes, small batches, short K.
    "other": [
        dense(1, 1001, 999),
        dense(2, 768, 768),
        dense(3, 513, 1027),
        dense(7, 300, 1200),
        dense(33, 2049, 511),
        dense(64, 512, 512),
        dense(64, 32, 2048),
        dense(500, 50, 333),
        Case("lstm", (30, 50), batch=2, steps=100),
        Case("lstm", (100, 100), batch=64, steps=50),
        Case("lstm", (77, 201, 201), batch=5, steps=40),
        Case("lstm", (300, 650), batch=32, steps=20),
        Case("lstm", (500, 1000), batch=3, steps=30),
        Case("lstm_step", (80, 500), batch=4),
    ],
    "gru": [
        Case("gru", (256, 256), batch=1, steps=100),
        Case("gru", (256, 256), batch=8, steps=100),
    ],
}
