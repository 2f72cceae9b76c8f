"""Products whose smoothing goes on to rotate blocks of channels."""

import jax
import numpy as np
import pytest

from jaxint8 import ops
from jaxint8._numerics.rotation import rotate, signs
from jaxint8._ops.dense import apply_dense
from jaxint8._ops.experts import apply_experts
from jaxint8._ops.heads import apply_top_k
from jaxint8._ops.look_up import apply_look_up
from jaxint8._ops.product import Product, stamped, unsmoothed_matrix
from jaxint8._ops.recurrent import Recurrence, apply_recurrence

from .. import oracle

HADAMARD = np.array([[(-1) ** (i & j).bit_count() / 8 for i in range(64)] for j in range(64)])


def rotated(x):
    whole = x.shape[1] // 64 * 64
    blocks = x[:, :whole].reshape(len(x), -1, 64) @ HADAMARD
    return np.concatenate([blocks.reshape(len(x), whole), x[:, whole:]], 1)


def case(rng, depth, rotates=True):
    """A product, five rows and their results."""
    weights = ops.quantize_weights(rng.standard_normal((depth, 24), np.float32))
    factors = rng.uniform(0.5, 2, depth) * (signs(depth) if rotates else 1)
    smoothing = np.float32([rng.standard_normal(depth), factors])
    seen = oracle.clear_of_ties(rng, (5, depth))
    x = (rotated(seen) if rotates else seen) / smoothing[1] + smoothing[0]
    expected = oracle.dense(seen, oracle.matrix(*ops.unpack(weights)))
    return Product(weights, smoothing=smoothing), np.float32(x), expected


# No whole block, a rest, and more than the kernel keeps at once.
@pytest.mark.parametrize("depth", [40, 229, 8192 + 64])
def test_dense(route, rng, depth):
    product, x, expected = case(rng, depth)
    x[3, 7], x[4, -1], expected[3:] = np.inf, np.nan, np.nan
    y = jax.jit(apply_dense)(x, stamped(product, ["smoothing"]))
    np.testing.assert_allclose(y, expected, atol=2e-4)


def test_a_row_does_not_depend_on_its_batch(route, rng):
    product, x = case(rng, 128)[0], rng.standard_normal((300, 128), np.float32)
    dense = jax.jit(apply_dense)
    np.testing.assert_array_equal(dense(x, product), np.stack([dense(row, product) for row in x]))


def test_a_head(route, rng):
    product, x, expected = case(rng, 100)
    best, _ = jax.jit(apply_top_k, static_argnums=2)(x, product, 1)
    np.testing.assert_allclose(best[:, 0], expected.max(1), atol=1e-4)


def test_each_expert_has_its_own_choice(route, rng):
    products, xs, expected = zip(*(case(rng, 64, own) for own in (False, True)), strict=True)
    stack = jax.tree.map(lambda *own: np.stack(own), *products)
    y = jax.jit(apply_experts)(np.concatenate(xs), np.int32([0, 1]).repeat(5), stack)
    np.testing.assert_allclose(y, np.concatenate(expected), atol=1e-4)


def test_a_table_and_a_matrix_are_rotated_back(route, rng):
    product, ids = case(rng, 150)[0], np.int32([3, 0, 23])
    table = rotated(oracle.matrix(*ops.unpack(product.weights)).T) * product.smoothing[1]
    np.testing.assert_allclose(jax.jit(apply_look_up)(ids, product), table[ids], atol=1e-5)
    np.testing.assert_allclose(unsmoothed_matrix(product), table.T, atol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: apply_dense(x, product).sum()))(table[:1].astype("f4"))
    np.testing.assert_allclose(gradient[0], table.sum(0), atol=1e-4)


def test_both_products_of_an_lstm(tuned, rng, relative_error):
    kernels = [rng.standard_normal((depth, 256), np.float32) / 8 for depth in (70, 64)]
    x, rotating = rng.standard_normal((2, 5, 70), np.float32), []
    for kernel in kernels:
        factors = signs(len(kernel))
        weights = ops.quantize_weights(np.float32(rotated(kernel.T * factors).T), gates=4)
        rotating.append(Product(weights, smoothing=np.stack([0 * factors, factors])))
    _, y = apply_recurrence(Recurrence("lstm", False, False, False), x, tuple(rotating), None, None)
    _, plain = ops.lstm(x, *(ops.quantize_weights(own, gates=4) for own in kernels))
    assert relative_error(y, plain) < 0.05


def test_a_common_offset_stays_spread_out():
    np.testing.assert_array_equal(np.abs(rotate(signs(192)[None], 1)), 1)
