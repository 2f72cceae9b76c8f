"""Batches and parameters of custom classes, through files."""

import collections
import hashlib
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from flax.core import FrozenDict

import jaxint8
from jaxint8._files import trees

W, X = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)


class Pair(NamedTuple):
    left: Any
    right: Any

    def total(self):
        return self.left + self.right


@struct.dataclass
class Scaled:
    x: Any
    mask: Any = None
    times: int = struct.field(pytree_node=False, default=1)


@jax.tree_util.register_pytree_node_class
class Negated:
    def __init__(self, x, sign):
        self.x, self.sign = x, sign

    def tree_flatten(self):
        return (self.x,), self.sign

    @classmethod
    def tree_unflatten(cls, sign, children):
        return cls(*children, sign)


def mixed(w, pair, scaled, ordered, frozen, negated, key, nothing):
    assert nothing is None and isinstance(frozen, FrozenDict) and frozen["x"].dtype == jnp.bfloat16
    first, second = ordered.values()
    x = pair.total() + sum([scaled.x] * scaled.times) + first - second / 2 + frozen["x"]
    return (x + negated.x * negated.sign + jax.random.normal(key, (32,))[None]) @ w


def test_a_calibration_keeps_the_classes_of_its_batches(tmp_path):
    ordered = collections.OrderedDict(b=X, a=X[::-1])
    frozen = FrozenDict(x=X.astype(jnp.bfloat16))
    batch = Pair(X, X), Scaled(X, times=3), ordered, frozen, Negated(X, -1), jax.random.key(3), None
    calibration = jaxint8.calibrate(mixed, W, data=[batch])
    calibration.save(tmp_path / "calibration")
    direct, from_file = (
        jaxint8.quantize(mixed, W, calibration=own, tolerance=None)
        for own in (calibration, jaxint8.Calibration.load(tmp_path / "calibration"))
    )
    assert jaxint8.report(from_file[0]) == jaxint8.report(direct[0])
    jaxint8.save(tmp_path / "model", *from_file)
    function, params = jaxint8.load(tmp_path / "model", mixed)
    np.testing.assert_array_equal(function(params, *batch), direct[0](direct[1], *batch))


def _product(w, batch):
    return batch.x @ w


def _forget(path, old, new):
    """As if another process, without the class, opened the file."""

    blank = re.sub(rb'(?<="sha256":")\w{64}', b"0" * 64, path.read_bytes().replace(old, new))
    path.write_bytes(blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1))
    return path


def test_a_class_that_is_not_defined(tmp_path):
    calibration = jaxint8.calibrate(_product, W, data=[(Scaled(X),)])
    calibration.save(tmp_path / "calibration")
    with pytest.raises(ValueError, match=r"holds a .*Absent.*Import or define it"):
        jaxint8.Calibration.load(_forget(tmp_path / "calibration", b"Scaled", b"Absent"))
    quantized = jaxint8.quantize(_product, W, calibration=calibration, tolerance=None)
    jaxint8.save(tmp_path / "model", *quantized)
    function, params = jaxint8.load(_forget(tmp_path / "model", b"Scaled", b"Absent"), _product)
    np.testing.assert_array_equal(
        function(params, Scaled(X)), quantized[0](quantized[1], Scaled(X))
    )


def test_a_named_tuple_needs_no_class(tmp_path):
    batch = collections.namedtuple("Single", "x")(X)
    jaxint8.calibrate(_product, W, data=[(batch,)]).save(tmp_path / "calibration")
    calibration = jaxint8.Calibration.load(_forget(tmp_path / "calibration", b"Single", b"Absent"))
    function, params = jaxint8.quantize(_product, W, calibration=calibration, tolerance=None)
    np.testing.assert_allclose(function(params, batch), X @ W, atol=0.5)


def test_what_would_need_pickle_is_refused(tmp_path):
    calibration = jaxint8.calibrate(lambda w, x, f: f(x) @ w, W, data=[(X, jnp.tanh)])
    with pytest.raises(TypeError, match=r"Cannot save .*Close over"):
        calibration.save(tmp_path / "calibration")


def test_parameters_in_a_named_tuple(tmp_path):
    def function(params, x):
        return x @ params.left + params.right

    params = Pair(W, X[0])
    qfunction, qparams = jaxint8.quantize(function, params, data=X, tolerance=None)
    jaxint8.save(tmp_path / "model", qfunction, qparams)
    loaded = jaxint8.load(tmp_path / "model", function, like=params)
    np.testing.assert_array_equal(loaded[0](loaded[1], X), qfunction(qparams, X))


@pytest.mark.parametrize("axes", [[["a"]], [["a"], ["a"]], [[1], []], "a"])
def test_mesh_axes_that_no_array_could_have_are_refused(axes):
    with pytest.raises(ValueError, match="mesh_axes"):
        trees.decode({"shape": [2, 2], "dtype": "float32", "mesh_axes": axes}, {})
