"""Whichever axis the layers are stacked on, the call gets the whole packed stack."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|not measured)")
X = np.ones((2, 16), jnp.bfloat16)


@jax.checkpoint
def layer(x, w):
    return x + jnp.tanh(x @ w)


def scan(x, stack, step=layer):
    return lax.scan(lambda x, w: (step(x, w), None), x, stack)[0]


def experts(x, w):
    return jnp.einsum("td,tdf->tf", x, w[x[:, :4].argmax(1)])


FUNCTIONS = {
    "moveaxis": lambda w, x: scan(x, jnp.moveaxis(w[0], 1, 0)),
    "fori_loop": lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[0, :, i]), x),
    "take": lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, jnp.take(w[0], i, 1)), x),
    "static": lambda w, x: layer(layer(x, w[0, :, 0]), w[0, :, 1]),
    "experts": lambda w, x: scan(x, jnp.moveaxis(w, 2, 0), experts),
}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(16, param_dtype=x.dtype)(x), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 3}
        return nn.scan(nn.remat(Block), **options)()(x)[0]


class Nnx(nnx.Module):
    def __init__(self):
        self.layers = nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0))
        self.layers.kernel = nnx.Param(np.ones((16, 3, 16), X.dtype))

    def __call__(self, x):
        step = nnx.remat(lambda x, own: x + own(x))
        return nnx.scan(step, in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)(x, self.layers)


def check_in_place(function, *args):
    """No operation but a loop, a call or a reshape has packed weights as its result."""
    text = jax.jit(function).lower(*args).as_text()
    assert re.search(r"custom_call @jaxint8_.*xi8>", text)
    makers = re.findall(r"= \"?stablehlo\.(\w+).*xi8>$", text, re.MULTILINE)
    assert set(makers) <= {"while", "reshape"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, from_shapes, needs_the_kernels):
    check_in_place(*from_shapes(FUNCTIONS[name], np.ones((4, 16, 3, 16), X.dtype), (X,)), X)


def test_linen(from_shapes, needs_the_kernels):
    shapes = jax.eval_shape(Linen().init, jax.random.key(0), X)
    variables = jax.tree.map(lambda own: np.ones(own.shape, own.dtype), shapes)
    qmodel, qvariables = from_shapes(Linen(), variables, (X,))
    check_in_place(qmodel.apply, qvariables, X)


def test_nnx(from_shapes, needs_the_kernels):
    graph, state = nnx.split(from_shapes(Nnx(), (X,)))
    check_in_place(lambda state, x: nnx.merge(graph, state)(x), state, X)
