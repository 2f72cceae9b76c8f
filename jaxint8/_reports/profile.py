"""Where the time goes. XLA fuses across layers, so each is timed alone, at its own shapes."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers import stacks
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import from_state
from jaxint8._models.host import Host
from jaxint8._ops.dense import apply_dense
from jaxint8._ops.operation import Products
from jaxint8._ops.recurrent import Recurrence, apply_recurrence
from jaxint8._reports.timing import time_calls
from jaxint8._running.probe import Call

_SECONDS_FOR_A_LAYER = 0.06
_STOCK_CELLS: dict[str, Any] = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}
OTHER = "(everything else)"


@dataclasses.dataclass(frozen=True)
class LayerProfile:
    """One layer's calls in a batch, their time in seconds, and its share of the model's."""

    name: str
    calls: int | None
    float_seconds: float
    float_share: float
    seconds: float
    share: float


def _time_layer(spec: LayerSpec, products: Products | None, rows: int, steps: int) -> list[float]:
    """As the stock Flax layer and as quantized, less the cost of dispatching any call."""
    depth, columns = spec.shapes[0]
    rng = np.random.default_rng(0)

    def random(like: Any) -> jax.Array:
        return jnp.asarray((rng.standard_normal(like.shape, np.float32) / 8).astype(spec.dtype))

    x = random(jax.ShapeDtypeStruct((rows, steps, depth), np.float32))
    cell = _STOCK_CELLS.get(spec.kind.name)
    stock = nn.RNN(cell(columns // spec.kind.gates)) if cell else nn.Dense(columns)

    def quantized(x: jax.Array, products: Products) -> Any:
        if cell:
            return apply_recurrence(Recurrence(spec.kind.name), x, products, None, None)
        return apply_dense(x, products[0])

    params = jax.tree.map(random, jax.eval_shape(stock.init, jax.random.key(0), x))
    calls = [
        functools.partial(jax.jit(jnp.negative), x[:1, :1, :1]),
        functools.partial(jax.jit(stock.apply), params, x),
    ]
    if products is not None:
        calls.append(functools.partial(jax.jit(quantized), x, products))
    dispatch, *times = time_calls(calls, _SECONDS_FOR_A_LAYER)
    return [max(times[i] - dispatch, 0.0) for i in (0, -1)]


def profile_layers(
    calls: Sequence[Call], quantized: Host, totals: Sequence[float]
) -> tuple[LayerProfile, ...]:
    frozen = {spec.name: spec for spec in quantized.frozen}
    measured: dict[Any, list[float]] = {}
    seconds: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for (spec, rows, steps), count in collections.Counter(
        (c.spec, c.rows, c.steps) for c in calls
    ).items():
        products = None
        if spec.name in frozen:
            stack = from_state(spec, quantized.frozen_state(spec))
            products = jax.device_put(stacks.slices(stack, spec.stack)[0])
        key = (spec.kind, spec.shapes, rows, steps, str(jax.tree.map(jnp.shape, products)))
        if key not in measured:
            measured[key] = _time_layer(spec, products, rows, steps)
        seconds[spec.name] += count * np.array(measured[key])
    seconds[OTHER] = np.maximum(np.array(totals) - sum(seconds.values()), 0)
    whole, counts = (
        np.sum(list(seconds.values()), 0),
        collections.Counter(c.spec.name for c in calls),
    )
    return tuple(
        LayerProfile(
            name,
            counts.get(name),
            *map(float, (own[0], own[0] / whole[0], own[1], own[1] / whole[1])),
        )
        for name, own in seconds.items()
    )
