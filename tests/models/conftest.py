"""Builds small models in either Flax API, and checks their quantized forms against them."""

import dataclasses
import warnings
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params

import jaxint8
from jaxint8._graph.bodies import opened


def int8_calls(jaxpr, where=""):
    for equation in jaxpr.eqns:
        in_int8 = any(operand.aval.dtype == np.int8 for operand in equation.invars)
        if equation.primitive.name == "jaxint8" and in_int8:
            yield type(equation.params["use"].operation).__name__.lower() + where
        loops = equation.primitive.name in ("scan", "while")
        for body in jaxprs_in_params(equation.params):
            yield from int8_calls(body, " in a loop" if loops else where)


@dataclasses.dataclass
class Model:
    """One interface to a linen model with its variables and to an NNX model."""

    module: Any
    variables: Any = None

    @property
    def state(self):
        return self.module if self.variables is None else self.variables

    def _jitted(self, method, options):
        def call(state, *args):
            if self.variables is None:
                return getattr(nnx.clone(state), method or "__call__")(*args, **options)
            return self.module.apply(state, *args, method=method, **options)

        return jax.jit(call)

    def __call__(self, *args, method=None, **options):
        return self._jitted(method, options)(self.state, *args)

    def calls(self, *args, method=None, **options):
        """The operations on INT8 weights that a call makes, such as "dense in a loop"."""
        return list(
            int8_calls(opened(self._jitted(method, options).trace(self.state, *args).jaxpr))
        )

    def quantize(self, *args, **options):
        options = {"data": [args], "tolerance": None, "remedies": False} | options
        result = jaxint8.quantize(self.module, self.variables, **options)
        return Model(result) if self.variables is None else Model(*result)

    @property
    def rows(self):
        return jaxint8.report(self.module).layers

    @property
    def int8(self):
        """The names of the layers that the report says are in INT8."""
        return {row.name for row in self.rows if row.mode != "float"}

    @property
    def reasons(self):
        return {row.name: row.reason for row in self.rows if row.mode == "float"}

    def error(self, other, *args, **options):
        """The largest relative error of any output, whose shapes and dtypes must agree."""

        def relative(got, expected):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
            return np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-30)

        errors = jax.tree.map(relative, self(*args, **options), other(*args, **options))
        return np.max(jax.tree.leaves(errors))

    def check(self, *args, int8, calls, within=0.05, **options):
        """Quantizes the model, and checks the report, the program and the outputs."""
        quantized = self.quantize(*args, **options)
        method = options.get("method")
        assert quantized.int8 == set(int8)
        assert quantized.calls(*args, method=method) == calls
        assert 0 < quantized.error(self, *args, method=method) < within
        return quantized


@pytest.fixture
def build(rng):
    """`build(module, *inputs)` is a `Model` with random parameters, biases included."""

    def random(leaf):
        return jnp.asarray(rng.normal(0, 0.25, leaf.shape).astype(leaf.dtype))

    def build(module, *inputs, **options):
        if not isinstance(module, nn.Module):
            nnx.update(module, jax.tree.map(random, nnx.state(module, nnx.Param)))
            return Model(module)
        shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs, **options))
        rest = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return Model(module, rest | {"params": jax.tree.map(random, shapes["params"])})

    return build


@pytest.fixture
def x(rng):
    """Three sequences of five steps and 16 features."""
    return rng.normal(size=(3, 5, 16)).astype(np.float32)


@pytest.fixture
def ids(rng):
    return rng.integers(0, 24, (3, 5), np.int32)


@pytest.fixture(params=["linen", "nnx"])
def api(request):
    return request.param


@pytest.fixture
def rngs():
    return nnx.Rngs(0)


@pytest.fixture
def check_guarded():
    """Checks a model under a tolerance that plain INT8 misses, so that the guard must search."""

    def check(model, quantized, *args):
        tolerance = 0.8 * jaxint8.report(quantized.module).output_error
        with warnings.catch_warnings():
            # Tiny models are warned that they gain no speed, and have little data.
            warnings.filterwarnings(
                "ignore", ".*(faster|gain|little data)", jaxint8.QuantizationWarning
            )
            guarded = model.quantize(*args, tolerance=tolerance)
        assert any("to meet" in (row.reason or "") for row in guarded.rows)
        assert bool(guarded.calls(*args)) == bool(guarded.int8)
        assert guarded.error(model, *args) <= 1.05 * tolerance
        return guarded

    return check
