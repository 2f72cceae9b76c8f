import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8 import ops

from .. import oracle
from .operations import (
    OPERATIONS,
    UNITS,
    assert_close,
    assert_equal,
    bias_for,
    custom_calls,
    each_operation,
    stack,
    take,
    targets_for,
    total,
)

DENSE, LSTM = OPERATIONS["dense"], OPERATIONS["lstm"]


@each_operation
def test_nested_vmap_is_one_call_on_the_same_weights(tuned, op, rng):
    x, weights = op.input(rng, 2, 3, 4), op.weights(rng)
    nested = jax.vmap(jax.vmap(op, (1, None), 1), (0, None))
    compiled = jax.jit(nested).lower(x, weights).compile()
    assert_equal(compiled(x, weights), op(x, weights))
    hlo = compiled.as_text()
    assert len(custom_calls(hlo)) == 1 and " while(" not in hlo
    packed = {"int8": "s8", "int4": "u8"}[op.format]
    assert set(re.findall(rf"= {packed}\S+ ([\w-]+)\(", hlo)) == {"parameter"}


@each_operation
@pytest.mark.slow
def test_vmap_over_weights_and_inputs(route, op, rng):
    x, weights = op.input(rng, 3, 4), [op.weights(rng) for _ in range(2)]
    result = jax.jit(jax.vmap(jax.vmap(op, (None, 0)), (0, None)))(x, stack(weights))
    assert_close(result, stack([stack([op(rows, w) for w in weights]) for rows in x]))


@pytest.mark.parametrize("mapped", ["input_range", "seq_lengths", "bias"])
@pytest.mark.slow
def test_vmap_over_one_option(route, rng, mapped):
    x, weights = LSTM.input(rng, 2), LSTM.weights(rng)
    choices = {
        "input_range": np.array([[-1.0, 1], [-3, 2]]),
        "seq_lengths": np.array([[3, 1], [2, 3]]),
        "bias": rng.standard_normal((2, 4 * UNITS)),
    }[mapped]

    def layer(choice):
        return ops.lstm(x, *weights, reverse=True, **{mapped: choice})

    assert_close(jax.vmap(layer)(choices), stack([layer(choice) for choice in choices]))


def test_vmap_over_time_major_sequences_and_over_nothing(rng):
    x, weights = rng.standard_normal((2, 3, 4, 24)), LSTM.weights(rng)

    def layer(x):
        return ops.lstm(x, *weights, time_major=True)

    assert_close(jax.vmap(layer)(x), stack([layer(rows) for rows in x]))
    assert jax.vmap(layer)(x[:0])[1].shape == (0, 3, 4, UNITS)


@each_operation
def test_scan_cond_and_while_loop_over_stacked_weights(op, rng):
    x, weights = op.input(rng, 4), [op.weights(rng) for _ in range(3)]
    expected = stack([op(x, w) for w in weights])

    @jax.jit
    def control_flow(stacked, count):
        def layer(i):
            return op(x, jax.tree.map(lambda w: w[i], stacked))

        scanned = jax.lax.scan(lambda _, w: (None, op(x, w)), None, stacked)[1]
        chosen = jax.lax.cond(count > 2, lambda: layer(1), lambda: layer(0))
        _, last = jax.lax.while_loop(
            lambda state: state[0] < count,
            lambda state: (state[0] + 1, layer(state[0])),
            (0, chosen),
        )
        return scanned, chosen, last

    assert_equal(control_flow(stack(weights), 3), (expected, take(expected, 1), take(expected, 2)))


def float_recurrence(x, w, u):
    h = c = jnp.zeros((len(x), UNITS))
    is_lstm, loss = u.shape[1] == 4 * UNITS, 0
    for step in x.swapaxes(0, 1)[:: 1 if is_lstm else -1]:
        if is_lstm:
            i, f, g, o = jnp.split(step @ w + h @ u + bias_for(w), 4, 1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
        else:
            a, b = jnp.split(step @ w, 3, 1), jnp.split(h @ u + bias_for(u), 3, 1)
            z = jax.nn.sigmoid(a[1] + b[1])
            h = (1 - z) * jnp.tanh(a[2] + jax.nn.sigmoid(a[0] + b[0]) * b[2]) + z * h
        loss += h.sum()
    return loss + h.sum() + c.sum()


FLOAT_LOSSES = {
    "dense": lambda x, w: jnp.tanh(x @ w + bias_for(w)).sum(),
    "log_prob": lambda x, w: jax.nn.log_softmax(x @ w + bias_for(w))[
        np.arange(len(x)), targets_for(x)
    ].sum(),
    "top_k": lambda x, w: jax.lax.top_k(x @ w, 3)[0].sum(),
    "lstm": float_recurrence,
    "gru": float_recurrence,
}


def assert_near_in_norm(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) < 0.03 * np.linalg.norm(b)


@pytest.mark.parametrize("name", FLOAT_LOSSES)
@pytest.mark.slow
def test_gradients_are_near_those_of_the_float_layer(rng, name):
    op = OPERATIONS[name]
    x, kernels = op.input(rng, 2), op.kernels(rng)
    expected = jax.jit(jax.grad(lambda x, k: FLOAT_LOSSES[name](x, *k), (0, 1)))(x, kernels)
    trained = jax.jit(jax.grad(lambda x, k: total(op(x, op.pack(k))), (0, 1)))(x, kernels)
    assert_near_in_norm(trained, expected)
    frozen = jax.jit(jax.grad(lambda x, weights: total(op(x, weights))))(x, op.pack(kernels))
    assert_near_in_norm(frozen, expected[0])


def test_dense_gradients_are_straight_through(route, rng):
    x, (kernel,) = oracle.clear_of_ties(rng, (5, 24), (-1, 2)), DENSE.kernels(rng)
    x[np.abs(np.abs(x - 0.5) - 1.5) < 0.02] = 0  # The edge of the range is a step wide.
    bias, residual, cotangent = bias_for(kernel), *rng.standard_normal((2, 5, UNITS), np.float32)

    def loss(x, kernel, bias, residual):
        y = ops.dense(x, ops.quantize_weights(kernel), bias, input_range=(-1, 2), residual=residual)
        return (y * cotangent).sum()

    matrix = oracle.matrix(*ops.unpack(ops.quantize_weights(kernel)))
    expected = (
        cotangent @ matrix.T * ((x > -1) & (x < 2)),
        oracle.rounded(x, (-1, 2)).T @ cotangent,
        cotangent.sum(0),
        cotangent,
    )
    assert_close(jax.jit(jax.grad(loss, (0, 1, 2, 3)))(x, kernel, bias, residual), expected)


def test_grad_composes_with_vmap_remat_scan_and_itself(rng):
    x, weights = DENSE.input(rng, 3), DENSE.weights(rng)

    def loss(x):
        return DENSE(x, weights).sum()

    def scanned(x):
        return jax.lax.scan(lambda _, row: (None, jax.checkpoint(loss)(row)), None, x)[1].sum()

    y, matrix = np.asarray(DENSE(x, weights)), oracle.matrix(*ops.unpack(weights[0]))
    for gradient in (
        jax.vmap(jax.grad(loss)),
        jax.grad(lambda x: jax.vmap(loss)(x).sum()),
        jax.grad(scanned),
        jax.jacfwd(loss),
    ):
        assert_close(jax.jit(gradient)(x), (1 - y**2) @ matrix.T)
    hessian = matrix * (-2 * y[0] * (1 - y[0] ** 2)) @ matrix.T
    assert_close(jax.jit(jax.hessian(loss))(x[0]), hessian)


def test_gradient_reaches_through_quantized_input(rng):
    x, (weights,) = DENSE.input(rng, 3), DENSE.weights(rng)
    gradient = jax.grad(lambda x: ops.dense(ops.quantize(x), weights).sum())(x)
    assert_close(gradient, np.tile(oracle.matrix(*ops.unpack(weights)).sum(1), (3, 1)))


def test_disable_jit(rng):
    x, weights = DENSE.input(rng, 3), DENSE.weights(rng)
    expected = DENSE(x, weights)
    with jax.disable_jit():
        assert_close(DENSE(x, weights), expected)
