"""Four-bit weights, against an oracle that shares no code with their packing."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops
from jaxint8._numerics.formats import INT4
from jaxint8._numerics.layout import PANEL_WIDTHS, Layout
from jaxint8._ops.look_up import apply_look_up
from jaxint8._ops.product import Product, stamped, unbundled
from jaxint8._ops.weights import pack_tensors

from .. import oracle
from .operations import assert_close, assert_equal

SHAPES = [(1, 1), (31, 65), (33, 7), (128, 64), (161, 130)]
in_four_bits = functools.partial(ops.quantize_weights, weights="int4")


def any_tensors(rng, depth, columns):
    """Every step and zero point, with any code that is legal for them."""
    steps, zeros = rng.integers(0, 16, (2, -(-depth // 32), columns)) + np.c_[1, 0].T[..., None]
    step, zero = (own.repeat(32, 0)[:depth] for own in (steps, zeros))
    codes = rng.integers(0, 16, (depth, columns)).clip(zero - 128 // step, zero + 127 // step)
    even = np.pad(codes, [(0, depth % 2), (0, 0)])
    return {
        "nibbles": np.uint8(even[::2] + 16 * even[1::2]),
        "groups": np.uint8(steps - 1 + 16 * zeros),
        "scales": rng.uniform(0.5, 2, columns).astype(np.float32),
    }


@pytest.mark.parametrize("width", PANEL_WIDTHS)
def test_every_layout_unpacks_to_what_was_packed(rng, width):
    for depth, columns in [*SHAPES, (520, 2100)]:  # The last is packed in pieces.
        tensors, layout = any_tensors(rng, depth, columns), Layout(depth, columns, 1, width)
        packed, values = INT4.pack(tensors, layout), oracle.int4_values(tensors, depth)
        assert INT4.flaw(tensors, depth) is None
        assert_equal(INT4.unpack(packed, layout), tensors)
        np.testing.assert_array_equal(INT4.packed_values(packed, layout), values)
        np.testing.assert_array_equal(INT4.scales_and_sums(packed, layout)[1], values.sum(0))


@pytest.mark.parametrize("shape", SHAPES[::2])
def test_products_are_exact(backend, rng, shape):
    tensors = any_tensors(rng, *shape)
    weights, values = pack_tensors(INT4, tensors, shape), oracle.int4_values(tensors, shape[0])
    codes = rng.integers(0, 256, (5, shape[0]), np.uint8)
    codes[0] = 255
    np.testing.assert_array_equal(ops.matmul(codes, weights), oracle.matmul(codes, values))


def test_dense_and_its_gradients(route, rng):
    kernel, bias = rng.standard_normal((70, 33), np.float32), rng.standard_normal(33, np.float32)
    x, weights = oracle.clear_of_ties(rng, (4, 70)), in_four_bits(kernel)
    matrix = oracle.matrix(*ops.unpack(pickle.loads(pickle.dumps(weights))))

    def total(x, kernel):
        y = ops.dense(x, in_four_bits(kernel), bias)
        return y.sum(), y

    (by_x, by_kernel), y = jax.jit(jax.grad(total, (0, 1), has_aux=True))(x, kernel)
    assert_close(y, oracle.dense(x, matrix, bias), 1e-5)
    assert_close(by_x, np.tile(matrix.sum(1), (4, 1)), 1e-5)
    assert_close(by_kernel, np.tile(oracle.rounded(x).sum(0)[:, None], 33), 1e-5)


def test_plain_rounding_is_within_half_a_step(rng):
    for depth in (1, 32, 75):
        kernel = rng.standard_t(2, (depth, 400)) * 10.0 ** rng.integers(-25, 25, 400)
        kernel[:, :100], kernel[:, 100:200] = np.abs(kernel[:, :100]), -np.abs(kernel[:, 100:200])
        kernel[:, 0], kernel[:, 1], kernel[:, 2] = 3e38, -1, 0
        values, scales = map(np.asarray, ops.unpack(in_four_bits(kernel)))
        for first in range(0, depth, 32):
            group, found = kernel[first : first + 32], values[first : first + 32]
            step = (group.max(0).clip(min=0) - group.min(0).clip(max=0)) / 15 + scales
            assert (np.abs(oracle.matrix(found, scales) - group) <= 0.5001 * step).all()
            assert max(len(set(column)) for column in found.T) <= 16


def test_a_large_matrix_takes_a_little_over_four_bits(rng):
    weights = in_four_bits(rng.standard_normal((1024, 256)))
    assert 4.25 < 8 * weights.packed.nbytes / (1024 * 256) < 4.33


def test_a_traced_kernel_with_nan_or_infinity_gives_no_finite_column(route):
    kernel = np.ones((8, 3), np.float32)
    kernel[0, :2] = np.nan, np.inf
    y = jax.jit(lambda k: ops.dense(np.ones(8), in_four_bits(k)))(kernel)
    assert np.isfinite(y).tolist() == [False, False, True]


@pytest.mark.parametrize("by_column", [False, True])
def test_look_ups(route, rng, by_column):
    tensors, ids = any_tensors(rng, 161, 70), jnp.array([0, 69, -1, 64, 70])
    table = Product(pack_tensors(INT4, tensors, (161, 70), by_column=by_column))
    entries = oracle.matrix(oracle.int4_values(tensors, 161), tensors["scales"]).T
    found = np.asarray(apply_look_up(ids, table))
    assert_close(found[:4], entries[np.asarray(ids[:4])], 1e-6)
    assert np.isnan(found[4]).all()


def test_bundles_come_back(rng):
    bias, smoothing = rng.standard_normal(9, np.float32), rng.random((2, 40), np.float32)
    product = Product(in_four_bits(rng.standard_normal((40, 9))), bias, smoothing=smoothing)
    bundled = stamped(product, ("bias", "smoothing"))
    assert bundled.bias is bundled.smoothing is None
    assert_equal(unbundled(bundled)[1:], product[1:])


def test_weights_packed_for_another_cpu_are_repacked(tuned, rng, monkeypatch):
    kernel, codes = rng.standard_normal((161, 70)), rng.integers(0, 256, (3, 161), np.uint8)
    with monkeypatch.context() as patch:
        patch.setenv("JAXINT8_BACKEND", "xla")
        foreign = in_four_bits(kernel)
    with pytest.warns(jaxint8.QuantizationWarning, match="another CPU or backend"):
        sums = jax.jit(ops.matmul)(codes, foreign)
    np.testing.assert_array_equal(sums, oracle.matmul(codes, ops.unpack(foreign)[0]))


def test_one_format_is_never_read_as_another():
    for weights, dtype in ((in_four_bits, np.int8), (ops.quantize_weights, np.uint8)):
        weights = weights(np.ones((64, 8)))
        cast = dataclasses.replace(weights, packed=weights.packed.astype(dtype))
        with pytest.raises(ValueError, match=r"must not be cast|altered"):
            ops.unpack(cast)


def test_what_has_no_four_bit_form_is_refused():
    for shape, options in (((8, 8), {"gates": 4}), ((3, 8, 8), {})):
        with pytest.raises(ValueError, match="only dense products"):
            in_four_bits(np.ones(shape), **options)
    for wrong in ("int2", 4, None, jnp.int4, ["int4"]):
        with pytest.raises(ValueError, match=r"weights must be one of \('int8', 'int4'\)"):
            ops.quantize_weights(np.ones((8, 8)), weights=wrong)
