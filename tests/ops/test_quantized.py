import jax
import numpy as np
import pytest

from jaxint8 import ops

from .. import oracle


@pytest.mark.parametrize("value_range", [None, (-1, 2), (0.5, 3), (-2, -1)])
def test_uint8(rng, value_range):
    x = oracle.clear_of_ties(rng, (2, 3, 50), value_range)
    q = ops.quantize(x, value_range, dtype="uint8")
    assert (q.values.dtype, q.scale.shape, q.zero_point.shape) == (np.uint8, (2, 3, 1), (2, 3, 1))
    np.testing.assert_allclose(ops.dequantize(q), oracle.rounded(x, value_range), rtol=1e-6)


def test_int8_is_symmetric():
    x = np.array([-9, -1.27, 0, 0.014, 0.5, 2])
    q = ops.quantize(x, (-1.27, 0.6), dtype=np.int8)
    assert (q.values.tolist(), q.zero_point.tolist()) == ([-127, -127, 0, 1, 50, 127], [0])
    assert ops.quantize(x, dtype="int8").values.tolist() == [-127, -18, 0, 0, 7, 28]


@pytest.mark.parametrize(
    ("value_range", "dtype"), [((-1, 1), np.int8), ((0, 1), np.uint8), (None, np.uint8)]
)
def test_auto(value_range, dtype):
    assert ops.quantize(np.ones(3), value_range).values.dtype == dtype


def test_quantized_input_passes_through():
    q = ops.quantize(np.ones(3))
    assert ops.quantize(q, (0, 5)) is q
    assert ops.dequantize(ops.quantize(np.array([-128, 5], np.int8))).tolist() == [-128, 5]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_special_rows(dtype):
    x = np.array([[0, 0], [1e38, -1e38], [1e-30, 0], [np.nan, 1], [1, -np.inf]], np.float32)
    y = np.asarray(ops.dequantize(ops.quantize(x, dtype=dtype)))
    np.testing.assert_allclose(y[:3], x[:3], rtol=0.005)
    assert np.isnan(y[3:]).all()


def test_a_traced_range_is_an_operand_and_a_bad_one_gives_nan():
    round_trip = jax.jit(lambda bounds: ops.dequantize(ops.quantize(np.array([1.0, 9]), bounds)))
    np.testing.assert_allclose(round_trip((0.0, 2.55)), [1, 2.55], rtol=1e-6)
    np.testing.assert_allclose(round_trip((0.0, 5.1)), [1, 5.1], rtol=1e-6)
    assert np.isnan(round_trip((2.0, 1.0))).all()


def test_gradient_passes_straight_through_except_where_clipped():
    gradient = jax.grad(lambda x: ops.dequantize(ops.quantize(x, (-1, 1))).sum())
    assert gradient(np.array([-3, -0.3, 0.9, 2])).tolist() == [0, 1, 1, 0]
