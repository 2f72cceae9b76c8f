"""What holds for the rows of every operation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8 import ops

from .operations import (
    DEPTH,
    UNITS,
    assert_close,
    assert_equal,
    each_float_operation,
    each_operation,
    float_leaves,
    take,
)


@each_operation
def test_a_row_does_not_depend_on_its_batch(backend, op, rng):
    x = op.input(rng, 100, depth=260)
    weights = op.weights(rng, depth=260, units=600 // op.gates)
    if op.dtype == np.float32:
        x[1::2] *= 1000
    whole = op(x, weights)
    for rows in (slice(0, 1), slice(98, 99)):
        # XLA may fuse its float arithmetic differently for each shape.
        (assert_close if backend == "xla" else assert_equal)(
            op(x[rows], weights), take(whole, rows)
        )


@each_float_operation
def test_nan_and_infinity_stay_in_their_rows(backend, op, rng):
    x, weights = op.input(rng, 4), op.weights(rng)
    clean = op(x, weights)
    x[1:, ..., -1] = np.reshape([np.nan, np.inf, -np.inf], (3, *[1] * (x.ndim - 2)))
    result = op(x, weights)
    assert_equal(take(result, 0), take(clean, 0))
    assert all(np.isnan(y).all() for y in float_leaves(take(result, slice(1, 4))))


def test_a_bad_step_spoils_the_rest_of_its_sequence_with_static_ranges_too(route, rng):
    x = rng.standard_normal((2, 4, 8))
    x[1, 2, 3] = np.inf
    for cell, gates in [(ops.lstm, 4), (ops.gru, 3)]:
        weights = ops.quantize_weights(rng.standard_normal((8, 8 * gates)), gates=gates)
        y = cell(x, weights, weights, input_range=(-1, 1), hidden_range=(-1, 1))[1]
        assert np.isnan(y).mean(-1).tolist() == [[0, 0, 0, 0], [0, 0, 1, 1]]


@each_operation
def test_empty_batch(route, op, rng):
    x, weights = op.input(rng, 4), op.weights(rng)
    assert_equal(op(x[:0], weights), take(op(x, weights), slice(0)))


@pytest.mark.parametrize("time_major", [False, True])
def test_empty_sequence_returns_its_carry(route, rng, time_major):
    weights = ops.quantize_weights(np.ones((8, 32)), gates=4)
    x, carry = np.ones((0, 2, 8) if time_major else (2, 0, 8)), rng.random((2, 2, 8), np.float32)
    options = {"seq_lengths": np.zeros(2, int), "reverse": True, "time_major": time_major}
    result = ops.lstm(x, weights, weights, initial_carry=tuple(carry), **options)
    assert_equal(result, (tuple(carry), x.astype(np.float32)))


@each_float_operation
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_its_dtype(op, rng, dtype):
    x, kernels = op.input(rng, 4).astype(dtype), [k.astype(dtype) for k in op.kernels(rng)]
    wide = op(x.astype(np.float32), op.pack([k.astype(np.float32) for k in kernels]))
    expected = jax.tree.map(lambda y: y.astype(dtype) if y.dtype == np.float32 else y, wide)
    assert_equal(op(x, op.pack(kernels)), expected)


@each_operation
def test_strict_and_64_bit_modes_change_nothing(route, op, rng):
    x, kernels = op.input(rng, 4), op.kernels(rng)
    expected = op(x, op.pack(kernels))
    with (
        jax.enable_x64(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(),
    ):
        wide = x.astype(np.float64) if op.dtype == np.float32 else x
        assert_equal(op(wide, op.pack([k.astype(np.float64) for k in kernels])), expected)


def test_traced_packing_and_gradients_in_strict_and_64_bit_modes(rng):
    x, kernel = rng.standard_normal((2, 3, DEPTH)), rng.standard_normal((DEPTH, 4 * DEPTH))

    def loss(kernel, x):
        weights = ops.quantize_weights(kernel, gates=4)
        y = ops.lstm(x, weights, weights, seq_lengths=np.array([3, 1]), reverse=True)[1]
        head = ops.quantize_weights(kernel[:, :UNITS])
        return ops.dense_log_prob(ops.quantize(y), head, np.ones((2, 3), int)).sum()

    expected = jax.jit(jax.grad(loss))(kernel, x)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(jax.jit(jax.grad(loss))(kernel, x), expected)
