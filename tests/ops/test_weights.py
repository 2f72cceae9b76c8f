import dataclasses
import pickle

import jax
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops

from .. import oracle
from .operations import assert_close, assert_equal, each_operation


def test_headroom_bound_and_rounding_error(rng):
    for depth in (1, 3, 4, 66):
        kernel = rng.standard_t(2, (depth, 400)) * 10.0 ** rng.integers(-25, 25, 400)
        kernel[:, :100] = np.abs(kernel[:, :100])
        kernel[:, 0], kernel[:, 1] = 3e38, -1
        values, scales = map(np.asarray, ops.unpack(ops.quantize_weights(kernel)))
        groups = np.pad(values.astype(int), [(0, -depth % 4), (0, 0)]).reshape(-1, 4, 400)
        bound = np.maximum(groups.clip(min=0).sum(1), -groups.clip(max=0).sum(1)).max(0)
        assert bound.max() <= 128
        assert bound.min() >= 124  # No precision is given away.
        assert (np.abs(oracle.matrix(values, scales) - kernel) <= 0.5001 * scales).all()


def test_zero_column_gives_its_bias(backend, rng):
    kernel = rng.standard_normal((8, 3))
    kernel[:, 1] = 0
    y = ops.dense(rng.standard_normal((2, 8)), ops.quantize_weights(kernel), np.full(3, 0.5))
    assert y[:, 1].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("shape", "gates"), [((1, 1), 1), ((67, 130), 1), ((9, 51), 3), ((8, 4), 4)]
)
def test_unpack_returns_what_was_packed(backend, rng, shape, gates):
    parts = rng.integers(-128, 128, shape, np.int8), rng.standard_normal(shape[1], np.float32)
    weights = ops.pack(*parts, gates=gates)
    assert weights.shape == shape
    assert_equal(ops.unpack(weights), parts)
    assert_equal(ops.unpack(pickle.loads(pickle.dumps(weights))), parts)


def test_traced_and_eager_packing_agree(rng):
    kernel = rng.standard_normal((30, 60), np.float32)
    values, scales = jax.jit(lambda k: ops.unpack(ops.quantize_weights(k, gates=3)))(kernel)
    assert_close((values, scales), ops.unpack(ops.quantize_weights(kernel, gates=3)), 1e-6)


def test_weights_do_not_alias_their_source(rng):
    values, scales = np.ones((8, 8), np.int8), np.ones(8, np.float32)
    weights = ops.pack(values, scales)
    values[:], scales[:] = 0, 0
    assert (oracle.matrix(*ops.unpack(weights)) == 1).all()


def test_a_traced_kernel_with_nan_or_infinity_gives_no_finite_column(backend):
    kernel = np.ones((8, 3), np.float32)
    kernel[0, :2] = np.nan, np.inf
    y = jax.jit(lambda k: ops.dense(np.ones(8), ops.quantize_weights(k)))(kernel)
    assert np.isfinite(y).tolist() == [False, False, True]


@each_operation
def test_weights_packed_under_another_backend(tuned, op, rng, monkeypatch):
    x, kernels = op.input(rng, 4), op.kernels(rng)
    own = op.pack(kernels)
    with monkeypatch.context() as patch:
        patch.setenv("JAXINT8_BACKEND", "xla")
        foreign = op.pack(kernels)
        assert_equal(op(x, own), op(x, foreign))
    with pytest.warns(jaxint8.QuantizationWarning, match="another CPU or backend"):
        assert_equal(op(x, foreign), op(x, own))


def test_weights_of_another_layer_are_never_misread(backend):
    weights = ops.quantize_weights(np.ones((15, 9)))
    wrong = dataclasses.replace(weights, shape=(16, 8))
    with pytest.raises(ValueError, match="another layer"):
        ops.unpack(wrong)
    if backend == "xla":
        assert np.isnan(ops.dense(np.ones(16), wrong)).all()
    else:
        with pytest.raises(Exception, match=r"were packed as \[15"):
            ops.dense(np.ones(16), wrong).block_until_ready()
