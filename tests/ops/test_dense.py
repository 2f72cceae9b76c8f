import jax
import numpy as np
import pytest

from jaxint8 import ops

from .. import oracle
from .operations import assert_close


def layer(rng, depth, columns):
    """The weights, the matrix that they stand for, and a bias."""
    weights = ops.quantize_weights(rng.standard_normal((depth, columns)) / np.sqrt(depth))
    return weights, oracle.matrix(*ops.unpack(weights)), rng.standard_normal(columns, np.float32)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_activation_bias_and_residual(route, rng, activation):
    weights, matrix, bias = layer(rng, 37, 83)
    x = oracle.clear_of_ties(rng, (2, 4, 37))
    options = {"activation": activation, "residual": rng.standard_normal((2, 4, 83))}
    y = ops.dense(x, weights, bias, **options)
    assert y.dtype == np.float32
    assert_close(y, oracle.dense(x, matrix, bias, **options))


def test_static_range_clips_and_holds_zero(backend, rng):
    weights, matrix, _ = layer(rng, 37, 20)
    for bounds in [(-1, 2), (0, 1), (1, 2), (-3, -1), (0, 0)]:
        x = oracle.clear_of_ties(rng, (5, 37), bounds if any(bounds) else None)
        y = ops.dense(x, weights, input_range=bounds)
        assert_close(y, oracle.dense(x, matrix, input_range=bounds))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantized_input(route, rng, dtype):
    weights, matrix, bias = layer(rng, 37, 20)
    q = ops.quantize(rng.standard_normal((2, 3, 37)), dtype=dtype)
    floats = (np.asarray(q.values, np.float64) - np.asarray(q.zero_point)) * np.asarray(q.scale)
    assert_close(ops.dense(q, weights, bias), floats @ matrix + bias)
    by_hand = ops.Quantized(q.values, 0.01, 3)
    assert_close(ops.dense(by_hand, weights), (np.asarray(q.values) - 3.0) * 0.01 @ matrix)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "gelu", "silu"])
def test_activation_accuracy(backend, activation):
    tiny = np.logspace(-30, 30, 500)
    points = np.concatenate([np.linspace(-20, 20, 8001), tiny, -tiny]).astype(np.float32)
    weights = ops.quantize_weights(np.zeros((1, points.size)))
    y = ops.dense(np.zeros(1), weights, points, activation=activation)
    assert_close(y, oracle.ACTIVATIONS[activation](points.astype(np.float64)), 1e-6)


def test_rows_of_any_magnitude(backend, rng):
    weights, matrix, _ = layer(rng, 37, 20)
    sizes = 2.0 ** np.array([[-100], [-20], [0], [20], [120]])
    x = oracle.clear_of_ties(rng, (5, 37))
    assert_close(np.asarray(ops.dense(x * sizes, weights)) / sizes, oracle.dense(x, matrix))


def test_nan_survives_every_activation_and_a_bad_traced_range_gives_nan(route, rng):
    weights = layer(rng, 4, 3)[0]

    @jax.jit
    def each(x, bounds):
        return [ops.dense(x, weights, input_range=bounds, activation=a) for a in oracle.ACTIVATIONS]

    assert np.isnan(each(np.array([1, np.nan, 0, 0]), (0.0, 1.0))).all()
    for bounds in [(1.0, 0.0), (0.0, np.inf), (np.nan, 1.0)]:
        assert np.isnan(each(np.ones(4), bounds)).all()


@pytest.mark.parametrize("seed", range(5))
def test_random_shapes_and_options(backend, seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = (int(most ** rng.uniform(0.3, 1)) for most in (300, 900, 1500))
    weights, matrix, bias = layer(rng, depth, columns)
    options = {
        "bias": bias if rng.integers(2) else None,
        "input_range": tuple(rng.uniform([-4, 0], [0, 4])) if rng.integers(2) else None,
        "activation": rng.choice(list(oracle.ACTIVATIONS)),
        "residual": rng.standard_normal((rows, columns)) if rng.integers(2) else None,
    }
    x = oracle.clear_of_ties(rng, (rows, depth), options["input_range"])
    assert_close(ops.dense(x, weights, **options), oracle.dense(x, matrix, **options))
