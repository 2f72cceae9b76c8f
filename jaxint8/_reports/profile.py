"""Profiles each layer's time in the float and the quantized model.

The quantized model's own calls are timed inside its real, fused program. XLA's work cannot be, so a
layer that XLA runs is timed alone, at its own shapes.
"""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers import stacks
from jaxint8._layers.kind import Kind, LayerSpec
from jaxint8._layers.layer import from_state
from jaxint8._models.host import Host
from jaxint8._ops.conv import float_conv
from jaxint8._ops.weights import format_of, is_integer, layout_of
from jaxint8._reports.timing import time_calls
from jaxint8._running.listening import Call
from jaxint8._runtime.backend import tuned_extension

_SECONDS_FOR_A_LAYER, _SECONDS_FOR_THE_PROGRAM = 0.04, 0.2
_STOCK_CELLS: dict[str, Any] = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}
# Names for fused work, by the profile keys that the handlers use.
_FUSED_WORK = {
    b"attention": "(fused attention)",
    b"steps": "(fused norms and gates)",
    b"pixels": "(fused pooling and gates)",
}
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


def _time_stock_layer(
    kind: Kind, shape: tuple[int, int], dtype: str, sliding: Any, rows: int, steps: int
) -> float:
    """Times a float layer alone, less the cost of dispatching any call.

    `sliding` is a convolution's window and filters.
    """
    rng = np.random.default_rng(0)

    def random(*shape: int) -> jax.Array:
        return jnp.asarray((rng.standard_normal(shape, np.float32) / 8).astype(dtype))

    if sliding:
        window, filters = sliding
        x = random(rows // max(math.prod(window.outputs), 1), *window.sizes, filters.channels)
        stock = functools.partial(
            jax.jit(float_conv, static_argnums=(2, 3)), x, random(*shape), *sliding
        )
    else:
        x, cell = random(rows, steps, shape[0]), _STOCK_CELLS.get(kind.name)
        module = nn.RNN(cell(shape[1] // kind.gates)) if cell else nn.Dense(shape[1])
        shapes = jax.eval_shape(module.init, jax.random.key(0), x)
        params = jax.tree.map(lambda like: random(*like.shape), shapes)
        stock = functools.partial(jax.jit(module.apply), params, x)
    trivial = functools.partial(jax.jit(jnp.negative), random(1))
    dispatch, took = time_calls([trivial, stock], _SECONDS_FOR_A_LAYER)
    return max(took - dispatch, 0.0)


def _shares_inside(run: Callable[[], Any]) -> dict[bytes, float]:
    """Returns each profile key's share of the program's time, as the handlers measure it."""
    native = tuned_extension()
    if native is None:
        return {}
    native.start_profile()
    try:
        start = now = time.perf_counter()
        while now - start < _SECONDS_FOR_THE_PROGRAM:
            jax.block_until_ready(run())
            now = time.perf_counter()
    finally:
        seconds = native.stop_profile()
    whole = max(now - start, sum(seconds.values()))  # Independent calls may overlap.
    return {key: own / whole for key, own in seconds.items()}


def _keys(quantized: Host, spec: LayerSpec) -> set[bytes]:
    products = from_state(spec, quantized.frozen_state(spec))
    weights = next(
        (own.weights for own in products if is_integer(own.weights) or spec.filters), None
    )
    slices = stacks.slices(weights, spec.stack) if weights else []
    return {format_of(one).profile_key(one.packed, layout_of(one)) for one in slices}


def profile_layers(
    calls: Sequence[Call], quantized: Host, run: Callable[[], Any], totals: Sequence[float]
) -> tuple[LayerProfile, ...]:
    """Returns each layer's profile. `totals` are the float model's latency and `run`'s."""
    time_alone = functools.cache(_time_stock_layer)
    in_float: dict[str, float] = collections.defaultdict(float)
    calls = [call for call in calls if call.inputs]  # Look-ups count as everything else.
    for spec, _, rows, steps, _, window, *_ in calls:
        layer = spec.kind, spec.shapes[0], spec.dtype, window and (window, spec.filters)
        in_float[spec.name] += time_alone(*layer, rows, steps)

    inside = _shares_inside(run)
    keys = {spec.name: _keys(quantized, spec) for spec in quantized.frozen if spec.name in in_float}
    # Layers with the same weights have the same key, and share its time.
    holders = collections.Counter(key for own in keys.values() for key in own)
    seconds = {
        name: (alone, totals[1] * sum(inside.get(key, 0) / holders[key] for key in keys[name]))
        if name in keys
        else (alone, alone)
        for name, alone in in_float.items()
    }
    seconds |= {name: (0, totals[1] * inside[k]) for k, name in _FUSED_WORK.items() if k in inside}
    times = np.array([(0, 0), *seconds.values()], float)[1:]
    times = np.vstack([times, np.maximum(np.array(totals) - times.sum(0), 0)])
    counts = collections.Counter(call.spec.name for call in calls)
    return tuple(
        LayerProfile(name, counts.get(name), *map(float, (own[0], share[0], own[1], share[1])))
        for name, own, share in zip([*seconds, OTHER], times, times / times.sum(0), strict=True)
    )
