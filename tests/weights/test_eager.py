"""Outside `jit`, a quantized model compiles no more often than its original."""

import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx


@pytest.fixture
def compilations(caplog):
    """How many programs a call compiles once it has been made before."""

    def count(call):
        call()
        caplog.clear()
        with caplog.at_level(logging.WARNING), jax.log_compiles():
            call()
        return sum("Compiling" in record.message for record in caplog.records)

    return count


def layer(x, w):
    return jnp.tanh(x @ w), None


def stacked(w, x):
    return jax.lax.scan(layer, x, w)[0]


FUNCTIONS = {
    "jit": jax.jit(lambda w, x: jax.lax.fori_loop(0, 2, lambda i, x: x @ w[i], x)),
    "scan": stacked,
    "remat": lambda w, x: jax.checkpoint(lambda w, x: stacked(w, x))(w, x),
    "batched einsum": lambda w, x: jnp.einsum("ei,eio->eo", x, w),
}


@pytest.mark.parametrize("case", FUNCTIONS)
def test_a_function(case, normal, from_shapes, compilations, relative_error):
    function, w, x = FUNCTIONS[case], normal(2, 8, 8) / 3, normal(2, 8)
    q, qw = from_shapes(function, w, [x])
    assert compilations(lambda: q(qw, x)) == 0
    assert 0 < relative_error(q(qw, x), function(w, x)) < 0.04
    # The compiled program must not have kept the first weights.
    assert relative_error(q(from_shapes(function, -w, [x])[1], x), function(-w, x)) < 0.04


class Jitted(nnx.Module):
    def __init__(self, w):
        self.w, self.head = nnx.Param(w), nnx.Linear(8, 8, rngs=nnx.Rngs(0))

    @nnx.jit
    def __call__(self, x):
        return self.head(stacked(self.w[...], x))


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8)(stacked(self.param("w", nn.initializers.normal(), (2, 8, 8)), x))


def test_flax_models(normal, from_shapes, compilations):
    x, model = normal(2, 8), nn.jit(Stacked)()
    qmodel = from_shapes(Jitted(jnp.asarray(normal(2, 8, 8))), [x])
    assert compilations(lambda: qmodel(x)) == 0
    qmodel, qvariables = from_shapes(model, model.init(jax.random.key(0), x), [x])
    assert compilations(lambda: qmodel.apply(qvariables, x)) == 0


def test_donation(normal, from_shapes):
    function = jax.jit(lambda w, state: (state[0] @ w, state[1]), donate_argnums=1)
    x = normal(2, 8)
    q, qw = from_shapes(lambda w, *state: function(w, state), normal(8, 8), [x, x])
    changed, returned = jnp.array(x) + 0, jnp.array(x) + 0
    np.testing.assert_array_equal(q(qw, changed, returned)[1], x)
    assert changed.is_deleted()


@pytest.mark.parametrize(
    "index",
    [lambda t: t, lambda t: -1, lambda t: slice(2, 9, 3), lambda t: jax.ds(t, 3)],
    ids=["traced", "constant", "slice", "traced slice"],
)
def test_a_slice_of_a_table_is_not_unpacked(index, normal, from_shapes, relative_error):
    def function(table, ids):
        return table[ids if ids.ndim else index(ids)]

    table, token = jnp.asarray(normal(300, 64)), jnp.int32(7)
    q, qtable = from_shapes(function, table, [np.int32([1, 2])])
    for call in (q, jax.jit(q)):  # Unpacking would warn, which is an error here.
        assert 0 < relative_error(call(qtable, token), function(table, token)) < 0.03
