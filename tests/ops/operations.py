"""Every operation as a function of `(x, weights)`, for the tests that apply to them all."""

import dataclasses
import re
from collections.abc import Callable

import jax
import numpy as np
import pytest

from jaxint8 import ops

DEPTH, UNITS, STEPS = 24, 20, 3


@dataclasses.dataclass(frozen=True)
class Operation:
    call: Callable
    gates: int = 1
    dtype: type = np.float32
    window: tuple = ()
    format: str = "int8"

    def __call__(self, x, weights):
        return self.call(x, *weights)

    def input(self, rng, *batch, depth=DEPTH):
        shape = (*batch, depth) if self.gates == 1 and not self.window else (*batch, STEPS, depth)
        if self.dtype == np.uint8:
            return rng.integers(0, 256, shape, np.uint8)
        return rng.standard_normal(shape).astype(np.float32)

    def kernels(self, rng, depth=DEPTH, units=UNITS):
        return [
            (rng.standard_normal((*self.window, k, self.gates * units)) / np.sqrt(k)).astype(
                np.float32
            )
            for k in ([depth] if self.gates == 1 else [depth, units])
        ]

    def pack(self, kernels):
        return [
            ops.quantize_weights(kernel, gates=self.gates, weights=self.format)
            for kernel in kernels
        ]

    def weights(self, rng, **sizes):
        return self.pack(self.kernels(rng, **sizes))


def bias_for(weights):
    return np.linspace(-1, 1, weights.shape[1], dtype=np.float32)


def targets_for(x):
    return (x[..., 0] > 0).astype(np.int32)


OPERATIONS = {
    "matmul": Operation(ops.matmul, dtype=np.uint8),
    "dense": Operation(lambda x, w: ops.dense(x, w, bias_for(w), activation="tanh")),
    "log_prob": Operation(lambda x, w: ops.dense_log_prob(x, w, targets_for(x), bias_for(w))),
    "top_k": Operation(lambda x, w: ops.dense_top_k(x, w, 3, input_range=(-4, 5))),
    "conv": Operation(lambda x, w: ops.conv(x, w, bias_for(w), activation="tanh"), window=(2,)),
    "lstm": Operation(lambda x, w, u: ops.lstm(x, w, u, bias_for(w)), gates=4),
    "gru": Operation(lambda x, w, u: ops.gru(x, w, u, None, bias_for(u), reverse=True), gates=3),
}
OPERATIONS["int4"] = dataclasses.replace(OPERATIONS["dense"], format="int4")
_ON_FLOATS = {name: op for name, op in OPERATIONS.items() if op.dtype == np.float32}

each_operation = pytest.mark.parametrize("op", OPERATIONS.values(), ids=OPERATIONS)
each_float_operation = pytest.mark.parametrize("op", _ON_FLOATS.values(), ids=_ON_FLOATS)


def float_leaves(tree):
    return [x for x in jax.tree.leaves(tree) if jax.numpy.issubdtype(x.dtype, np.floating)]


def total(tree):
    """A scalar to differentiate."""
    return sum(x.sum() for x in float_leaves(tree))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def take(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def assert_equal(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def assert_close(actual, expected, tolerance=1e-5):
    def check(a, b):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)

    jax.tree.map(check, actual, expected)


def custom_calls(hlo):
    """The lines of optimised HLO that call a handler."""
    return re.findall(r'.*custom_call_target="jaxint8_.*', hlo)
