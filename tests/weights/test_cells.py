"""A scan is fused only if it is an LSTM or a GRU, and is right either way."""

import jax
import jax.numpy as jnp
import pytest
from jax.nn import sigmoid

import jaxint8
from jaxint8 import Rule


def lstm(params, carry, x, order="ifgo", forget=0.0, squash=jnp.tanh, returns=1):
    c, h = carry
    gates = dict(
        zip(order, jnp.split(x @ params["x"] + params["b"] + h @ params["h"], 4, -1), strict=True)
    )
    c = sigmoid(gates["f"] + forget) * c + jnp.tanh(gates["g"]) * sigmoid(gates["i"])
    carry = c, squash(c) * sigmoid(gates["o"])
    return carry, carry[returns]


def gru(params, carry, x, keeps=lambda z: z):
    (h,), units = carry, carry[0].shape[-1]
    a, b = x @ params["x"], h @ params["h"] + params["b"]
    z, r = (sigmoid(a[..., at : at + units] + b[..., at : at + units]) for at in (0, units))
    n = jnp.tanh(a[..., 2 * units :] + r * b[..., 2 * units :])
    h = keeps(z) * h + (1 - keeps(z)) * n
    return (h,), h


def masked(cell, idle, runs=lambda x, h: x[..., :1] > -0.5):
    """`idle` gives the carry and the output of a step that does not run."""

    def step(params, carry, x):
        new, flags = cell(params, carry, x), runs(x, carry[-1])
        return jax.tree.map(lambda a, b: jnp.where(flags, a, b), new, idle(new[0], carry))

    return step


def unrolled(cell, states, reverse=False, **options):
    def function(params, xs):
        start = (jnp.full((*xs.shape[1:-1], 8), 0.5), jnp.full((*xs.shape[1:-1], 8), -0.5))
        return jax.lax.scan(
            lambda carry, x: cell(params, carry, x, **options), start[:states], xs, reverse=reverse
        )

    return function


CASES = {
    "lstm": (unrolled(lstm, 2), 4, "lstm"),
    "another order": (unrolled(lstm, 2, order="ogif", forget=1.0, reverse=True), 4, "lstm"),
    "gru": (unrolled(gru, 1), 3, "gru"),
    "gru in reverse": (unrolled(gru, 1, reverse=True), 3, "gru"),
    "another activation": (unrolled(lstm, 2, squash=sigmoid), 4, None),
    "outputs c": (unrolled(lstm, 2, returns=0), 4, None),
    "update gate flipped": (unrolled(gru, 1, keeps=lambda z: 1 - z), 3, "gru"),
    "update gate halved": (unrolled(gru, 1, keeps=lambda z: 0.5 * z), 3, None),
    "masked": (unrolled(masked(lstm, lambda new, old: (old, old[1])), 2), 4, "lstm"),
    "masked to zero": (unrolled(masked(gru, lambda new, old: (old, 0.0)), 1), 3, "gru"),
    "masked to one": (unrolled(masked(gru, lambda new, old: (old, 1.0)), 1), 3, None),
    "only h masked": (
        unrolled(masked(lstm, lambda new, old: ((new[0], old[1]), old[1])), 2),
        4,
        None,
    ),
    "masked by feature": (
        unrolled(masked(gru, lambda new, old: (old, 0.0), lambda x, h: x > 0), 1),
        3,
        None,
    ),
    "masked by the state": (
        unrolled(masked(gru, lambda new, old: (old, 0.0), lambda x, h: h[..., :1] < 2), 1),
        3,
        None,
    ),
}


@pytest.fixture
def cell_weights(weights):
    return lambda gates, *stack: weights(
        x=(*stack, 8, 8 * gates), h=(*stack, 8, 8 * gates), b=(*stack, 8 * gates)
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_cell(quantize, cell_weights, normal, case):
    function, gates, kind = CASES[case]
    q = quantize(
        lambda p, x: function(p["cell"], x), {"cell": cell_weights(gates)}, normal(5, 4, 8)
    )
    assert q.int8 == ({"cell": kind} if kind else {"cell/x": "dense", "cell/h": "dense"})
    note = "the whole sequence is one call" if kind else "not recognised as an LSTM or GRU"
    assert all(note in q.rows[name].reason for name in q.int8)
    for shape in [(7, 3, 8), (2, 1, 8), (3, 8)] if kind else [(7, 3, 8)]:
        assert 0 < q.error(normal(*shape)) < 0.04


def test_a_step_that_picks_its_own_weights_is_no_cell(quantize, cell_weights, normal):
    def function(params, xs):
        def step(carry, inputs):
            own = (
                jax.lax.dynamic_index_in_dim(
                    params[name], inputs[1], 0, False, allow_negative_indices=False
                )
                for name in "xh"
            )
            return gru(dict(zip("xh", own, strict=True), b=params["b"][0]), carry, inputs[0])

        return jax.lax.scan(step, (xs[0],), (xs, jnp.arange(len(xs)) % 2))

    q = quantize(function, cell_weights(3, 2), normal(5, 4, 8))
    assert q.int8 == {"x": "dense", "h": "dense"}
    assert 0 < q.error(normal(6, 2, 8)) < 0.04


@pytest.mark.parametrize("is_shared", [False, True])
def test_inputs_projected_before_the_scan(quantize, cell_weights, normal, is_shared):
    """A projection that something else reads too has to stay a layer of its own."""

    def function(params, xs):
        def step(carry, projected):
            gates = jnp.split(projected + carry[1] @ params["h"], 4, -1)
            c = sigmoid(gates[1]) * carry[0] + sigmoid(gates[0]) * jnp.tanh(gates[2])
            return (c, sigmoid(gates[3]) * jnp.tanh(c)), None

        projected = params["b"] + xs @ params["x"]
        return jax.lax.scan(step, (xs[0], xs[1]), projected), projected if is_shared else None

    q = quantize(function, cell_weights(4), normal(5, 4, 8))
    assert q.int8 == ({"x": "dense", "h": "dense"} if is_shared else {"x": "lstm"})
    for shape in [(6, 2, 8), (3, 8)]:
        assert 0 < q.error(normal(*shape)) < 0.04


def test_a_stack_of_cells(quantize, cell_weights, normal):
    def function(params, xs):
        return jax.lax.scan(lambda xs, own: (unrolled(lstm, 2)(own, xs)[1], None), xs, params)[0]

    q = quantize(function, cell_weights(4, 2), normal(5, 4, 8))
    assert q.int8 == {"x": "lstm"}
    assert 0 < q.error(normal(6, 2, 8)) < 0.04


def test_a_rule_knows_a_product_by_its_weight(quantize, cell_weights, normal):
    q = quantize(unrolled(lstm, 2), cell_weights(4), normal(5, 4, 8), rules=[Rule("h", skip=True)])
    modes = {row.input: row.mode for row in jaxint8.report(q.function).layers}
    assert modes == {"input": "dynamic", "hidden": "float"}
    assert 0 < q.error(normal(6, 2, 8)) < 0.04
