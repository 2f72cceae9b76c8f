"""Jitted calls of single operations on random data, ready to be timed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxint8 import ops

Call = Callable[[], Any]


def random(*shape: int) -> jax.Array:
    return jax.device_put(np.random.default_rng(shape).standard_normal(shape, np.float32))


@functools.lru_cache(maxsize=4)
def random_weights(depth: int, columns: int, gates: int = 1) -> ops.Weights:
    return ops.quantize_weights(np.asarray(random(depth, columns)) / depth**0.5, gates=gates)


def compiled(function: Callable[..., jax.Array], *arguments: Any) -> Call:
    """Compiles the call for the backend that is set now, without running it."""
    program = jax.jit(lambda *a: function(*a)).lower(*arguments).compile()
    return lambda: program(*arguments).block_until_ready()


def dense_call(rows: int, depth: int, columns: int) -> Call:
    return compiled(ops.dense, random(rows, depth), random_weights(depth, columns))


def lstm_call(batch: int, steps: int, units: int) -> Call:
    weights = random_weights(units, 4 * units, gates=4)
    other = jax.tree.map(lambda packed: packed.copy(), weights)
    return compiled(lambda *a: ops.lstm(*a)[1], random(batch, steps, units), weights, other)
