import jax
import numpy as np
import pytest

from jaxint8 import ops

from .. import oracle


def pack(values):
    return ops.pack(values, np.ones(values.shape[1], np.float32))


def check(a, values):
    sums = ops.matmul(a, pack(values))
    assert sums.dtype == np.int32
    np.testing.assert_array_equal(sums, oracle.matmul(a, values))


def operand(rng, shape, dtype):
    """Random rows, after one of the largest value and one of the smallest."""
    limits = np.iinfo(dtype)
    a = rng.integers(limits.min, limits.max + 1, shape, dtype)
    a[:1], a[1:2] = limits.max, limits.min
    return a


def test_int16_does_not_saturate(backend):
    sums = ops.matmul(np.full((1, 64), 255, np.uint8), pack(np.full((64, 16), 127, np.int8)))
    assert (np.asarray(sums) == 2_072_640).all()


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [
        (1, 1, 1, np.uint8),
        (2, 3, 65, np.int8),
        (7, 67, 17, np.uint8),
        (13, 130, 200, np.int8),
        (101, 515, 333, np.uint8),
    ],
)
def test_awkward_shapes_with_and_without_headroom(backend, rng, rows, depth, columns, dtype):
    a = operand(rng, (rows, depth), dtype)
    check(a, operand(rng, (columns, depth), np.int8).T)
    kernel = rng.standard_normal((depth, columns))
    kernel[:, :1], kernel[:, 1:2] = 1, -1
    check(a, np.asarray(ops.unpack(ops.quantize_weights(kernel))[0]))


def test_either_side_of_the_headroom_bound(backend, rng):
    a = operand(rng, (8, 64), np.uint8)
    for group in [
        (64, 64, 0, 0),
        (64, 65, 0, 0),
        (32, 32, 32, 33),
        (-128, 0, 0, -1),
        (0, 0, 2, 127),
    ]:
        values = np.tile(np.array(group, np.int8)[:, None], (16, 16))
        check(a, values)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_largest_depth_gives_sums_that_float32_cannot_hold(backend, rng, dtype):
    a = operand(rng, (3, 65536), dtype)
    full_range = operand(rng, (4, 65536), np.int8).T
    full_range[:, 2] = rng.integers(100, 128, 65536)
    with_headroom = rng.integers(25, 33, (65536, 4), np.int8)
    for values in (full_range, with_headroom):
        exact = oracle.matmul(a, values)
        assert (exact != exact.astype(np.float32)).any()
        check(a, values)


def test_batch_axes(backend, rng):
    values = operand(rng, (9, 5), np.int8)
    for shape in [(9,), (2, 3, 9), (2, 0, 9)]:
        check(rng.integers(0, 256, shape, np.uint8), values)


def test_packing_under_jit(backend, rng):
    a, values = operand(rng, (3, 70), np.uint8), operand(rng, (70, 70), np.int8)
    sums = jax.jit(lambda a, values: ops.matmul(a, pack(values)))(a, values)
    np.testing.assert_array_equal(sums, oracle.matmul(a, values))
