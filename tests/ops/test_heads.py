import numpy as np
import pytest

from jaxint8 import ops

from .. import oracle
from .operations import assert_close, assert_equal


def head(rng, rows, depth, columns):
    """An input, weights, a bias and the logits."""
    weights = ops.quantize_weights(rng.standard_normal((depth, columns), np.float32))
    x, bias = oracle.clear_of_ties(rng, (rows, depth)), rng.standard_normal(columns, np.float32)
    return x, weights, bias, oracle.dense(x, oracle.matrix(*ops.unpack(weights)), bias)


@pytest.mark.parametrize("shape", [(1, 5, 1), (7, 33, 257), (100, 64, 3000)])
def test_log_prob(backend, rng, shape):
    x, weights, bias, logits = head(rng, *shape)
    targets = rng.integers(0, shape[2], shape[0])
    targets[:1], targets[1:2] = shape[2] - 1, 0
    assert_close(ops.dense_log_prob(x, weights, targets, bias), oracle.log_prob(logits, targets))


def test_log_prob_with_masked_and_huge_logits(backend, rng):
    x, weights, bias, logits = head(rng, 4, 8, 700)
    mask = np.where((np.arange(700) < 300) | (np.arange(700) % 3 == 0), -np.inf, 0)
    targets = np.array([0, 301, 302, 698])
    y = ops.dense_log_prob(x, weights, targets, bias + mask + 1000)
    assert_close(y, oracle.log_prob(logits + mask, targets), 2e-4)
    assert np.isnan(ops.dense_log_prob(x, weights, targets, np.full(700, -np.inf))).all()


def test_target_out_of_range_gives_nan(route, rng):
    x, weights, _, _ = head(rng, 6, 8, 10)
    y = ops.dense_log_prob(x, weights, np.array([-1, 10, 2**31 - 1, 2**32, -(2**32), 9]))
    assert np.isnan(y).tolist() == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("shape", "k"),
    [((1, 5, 1), 1), ((7, 33, 257), 257), ((100, 64, 3000), 5), ((3, 64, 3000), 700)],
)
def test_top_k(backend, rng, shape, k):
    x, weights, bias, logits = head(rng, *shape)
    values, indices = ops.dense_top_k(x, weights, k, bias)
    assert indices.dtype == np.int32
    assert_close(values, oracle.top_k(logits, k)[0])
    assert_close(values, np.take_along_axis(logits, np.asarray(indices), 1))
    assert all(len(set(row)) == k for row in indices.tolist())


def test_top_k_breaks_ties_by_index_even_at_minus_infinity(backend, rng):
    x, weights = np.ones((60, 128)), ops.quantize_weights(np.zeros((128, 2000)))
    for bias in (rng.integers(1, 4, 2000), np.where(np.arange(2000) % 700 == 699, 1, -np.inf)):
        values, indices = oracle.top_k(np.tile(bias.astype(np.float32), (60, 1)), 9)
        result = ops.dense_top_k(x, weights, 9, bias.astype(np.float32))
        assert_equal(result, (values, indices.astype(np.int32)))


def test_several_passes(tuned, rng):
    """The partial results of these rows exceed the 4 MiB that one pass may hold."""
    x, weights, bias, logits = head(rng, 600, 8, 1000)
    assert_close(ops.dense_top_k(x, weights, 1000, bias)[0], oracle.top_k(logits, 1000)[0])

    x, weights, bias, logits = head(rng, 11, 8, 300)
    targets = rng.integers(0, 300, 11)
    y = ops.dense_log_prob(np.tile(x, (25_000, 1)), weights, np.tile(targets, 25_000), bias)
    assert_close(y, np.tile(oracle.log_prob(logits, targets), 25_000))


def test_quantized_input_with_batch_axes(route, rng):
    x, weights, bias, logits = head(rng, 6, 8, 30)
    q, logits = ops.quantize(x.reshape(2, 3, 8)), logits.reshape(2, 3, 30)
    targets = rng.integers(0, 30, (2, 3))
    assert_close(ops.dense_log_prob(q, weights, targets, bias), oracle.log_prob(logits, targets))
    assert_close(ops.dense_top_k(q, weights, 2, bias), oracle.top_k(logits, 2))
