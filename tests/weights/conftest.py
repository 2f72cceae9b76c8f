import collections
import dataclasses
import re
from typing import Any

import jax
import numpy as np
import pytest

import jaxint8


def is_array(leaf):
    return isinstance(leaf, jax.Array | np.ndarray)


def lowered(function, params, *args):
    """Under `jit`, with the leaves that are no arrays held fixed."""
    leaves, structure = jax.tree.flatten(params)

    def call(arrays, *args):
        merged = [leaf if own is None else own for own, leaf in zip(arrays, leaves, strict=True)]
        return function(jax.tree.unflatten(structure, merged), *args)

    arrays = [leaf if is_array(leaf) else None for leaf in leaves]
    return jax.jit(call).lower(arrays, *args), arrays


def run(function, params, *args):
    program, arrays = lowered(function, params, *args)
    return program.compile()(arrays, *args)


@dataclasses.dataclass
class Quantized:
    original: Any
    float_params: Any
    function: Any
    params: Any

    @property
    def rows(self):
        return {row.name: row for row in jaxint8.report(self.function).layers}

    @property
    def int8(self):
        return {name: row.kind for name, row in self.rows.items() if row.mode != "float"}

    @property
    def largest_float(self):
        leaves = filter(is_array, jax.tree.leaves(self.params))
        return max((leaf.size for leaf in leaves if leaf.dtype != np.int8), default=0)

    def __call__(self, *args):
        return run(self.function, self.params, *args)

    def calls(self, *args):
        """Counts our custom calls, and XLA's products, convolutions and transposes."""
        text = lowered(self.function, self.params, *args)[0].as_text()
        ours = re.findall(r"custom_call @jaxint8_(\w+)_v\d", text)
        return collections.Counter(ours + re.findall(r"hlo\.(dot|convolution|transpose)", text))

    def error(self, *args):
        def relative(got, expected):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
            return np.linalg.norm(got - expected) / np.linalg.norm(expected)

        expected = run(self.original, self.float_params, *args)
        return max(jax.tree.leaves(jax.tree.map(relative, self(*args), expected)))


@pytest.fixture
def quantize():
    def quantize(function, params, *args, **options):
        options = {"data": [args], "tolerance": None, "remedies": False} | options
        return Quantized(function, params, *jaxint8.quantize(function, params, **options))

    return quantize


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.fixture
def weights(normal):
    """`weights(name=shape, ...)`"""
    return lambda **shapes: {name: normal(*shape) / 4 for name, shape in shapes.items()}


@pytest.fixture
def needs_the_kernels():
    if jaxint8.info().backend == "xla":
        pytest.skip("fusion needs the tuned kernels")


@pytest.fixture
def from_shapes():
    """Quantizes without running anything, which is quick."""

    def quantize(model, *given):
        *params, args = given
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args)
        return jaxint8.quantize(model, *params, data=[shapes], tolerance=None)

    return quantize


@pytest.fixture
def int8_calls():
    """The names of our custom calls in a function's compiled program."""

    def names(function, *args):
        return re.findall(r"custom_call @jaxint8_(\w+)_v", jax.jit(function).lower(*args).as_text())

    return names
