"""Makes a drop-in and its Flax original, in either API, on the same parameters."""

import dataclasses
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

RNN_OPTIONS = ("time_major", "return_carry", "reverse", "keep_order", "unroll")
CELLS = {"LSTM": "OptimizedLSTMCell", "GRU": "GRUCell"}


@dataclasses.dataclass(eq=False)
class Layer:
    """A module as a function of its float parameters."""

    module: Any
    params: Any

    def apply(self, params, *args, method="__call__", **options):
        if isinstance(self.module, nnx.Module):
            graph, _, rest = nnx.split(self.module, nnx.Param, ...)
            return getattr(nnx.merge(graph, params, rest, copy=True), method)(*args, **options)
        return self.module.apply({"params": params}, *args, method=method, **options)

    def __call__(self, *args, **options):
        static = {
            k: options.pop(k) for k, v in list(options.items()) if type(v) in (bool, str, int)
        }
        call = jax.jit(lambda *args, **options: self.apply(*args, **options, **static))
        return call(self.params, *args, **options)

    def calls(self, *args, **options):
        """The operations on INT8 weights that a call makes, outside any loop."""

        def find(jaxpr):
            for equation in jaxpr.eqns:
                if equation.primitive.name == "jaxint8":
                    if any(v.aval.dtype == np.int8 for v in equation.invars):
                        yield type(equation.params["use"].operation).__name__.lower()
                elif equation.primitive.name not in ("scan", "while"):
                    for body in jaxprs_in_params(equation.params):
                        yield from find(body)

        return list(find(opened(jax.make_jaxpr(lambda: self(*args, **options))())))

    def quantize(self, *args, **options):
        options |= {"data": [args], "tolerance": None}
        if isinstance(self.module, nnx.Module):
            nnx.update(self.module, self.params)
            module = jaxint8.quantize(self.module, **options)
            return Layer(module, nnx.state(module, nnx.Param))
        module, variables = jaxint8.quantize(self.module, {"params": self.params}, **options)
        return Layer(module, variables["params"])


@pytest.fixture(params=["linen", "nnx"])
def api(request):
    return request.param


@pytest.fixture
def flax(api):
    return nn if api == "linen" else nnx


@pytest.fixture
def modules(api, flax):
    """`modules("LSTM", **options)` is `(QuantLSTM(...), its original)`, 12 features to 16."""

    def make(cls, **options):
        return cls(16, **options) if api == "linen" else cls(12, 16, **options, rngs=nnx.Rngs(0))

    def modules(name, **options):
        ours = make(getattr(getattr(jaxint8, api), f"Quant{name}"), **options)
        if name == "Dense":
            return ours, make(nn.Dense if api == "linen" else nnx.Linear, **options)
        own = {key: options.pop(key) for key in RNN_OPTIONS if key in options}
        cell = make(getattr(flax, CELLS[name.removesuffix("Cell")]), **options)
        return ours, cell if name.endswith("Cell") else flax.RNN(cell, **own)

    return modules


@pytest.fixture
def on_one_checkpoint(rng):
    """Gives both modules the original's checkpoint, made random so that biases matter."""

    def on_one_checkpoint(ours, original, *inputs):
        if isinstance(original, nnx.Module):
            shapes = nnx.state(original, nnx.Param)
        else:
            shapes = jax.eval_shape(original.init, jax.random.key(0), *inputs)["params"]
        params = jax.tree.map(
            lambda leaf: jnp.asarray(rng.normal(0, 0.25, leaf.shape).astype(leaf.dtype)), shapes
        )
        return Layer(ours, params), Layer(original, params)

    return on_one_checkpoint


@pytest.fixture
def x(rng):
    """Four sequences of five steps and 12 features."""
    return rng.normal(size=(4, 5, 12)).astype(np.float32)


@pytest.fixture
def assert_close():
    """Trees, shapes and dtypes are equal, and each array is within a relative error."""

    def assert_close(got, expected, within=0.04):
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
            assert np.linalg.norm(a - b) <= within * np.linalg.norm(b)

    return assert_close
