"""Flax's weight and spectral norms are folded, and what a model's state scales is not."""

import copy
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8

KEY = jax.random.key(0)


def int8(model):
    return [row.name for row in jaxint8.report(model).layers if row.mode != "float"]


def floats(tree):
    return [leaf.shape for leaf in jax.tree.leaves(tree) if leaf.dtype != np.int8]


class LinenNorms(nn.Module):
    @nn.compact
    def __call__(self, x, update_stats=False):
        conv = nn.Conv(16, 3, use_bias=False, name="conv")
        x = nn.WeightNorm(conv, scale_init=nn.initializers.uniform(2))(x)
        return nn.SpectralNorm(nn.Dense(8, name="dense"))(nn.relu(x), update_stats=update_stats)


class NnxNorms(nnx.Module):
    def __init__(self):
        rngs, scales = nnx.Rngs(0), lambda _, shape: jnp.linspace(0.5, 2, *shape)
        conv = nnx.Conv(16, 16, 3, use_bias=False, rngs=rngs)
        self.first = nnx.WeightNorm(conv, scale_init=scales, rngs=rngs)
        self.second = nnx.SpectralNorm(nnx.Conv(16, 8, 1, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return self.second(nnx.relu(self.first(x)))


def test_linen_norms(normal, relative_error, tmp_path):
    model, x = LinenNorms(), normal(64, 32, 16)
    variables = jax.jit(model.init)(KEY, x)
    qmodel, qvariables = jaxint8.quantize(model, variables, data=x, tolerance=None)
    assert int8(qmodel) == ["conv/kernel", "dense/kernel"]
    assert max(map(np.prod, floats(qvariables))) == 8
    y = jax.jit(qmodel.apply)(qvariables, x)
    assert 0 < relative_error(y, jax.jit(model.apply)(variables, x)) < 0.04
    assert relative_error(qmodel.bind(qvariables)(x), y) < 1e-3
    state = qmodel.apply(qvariables, x, mutable=["batch_stats"])[1]
    assert relative_error(qmodel.apply(qvariables | state, x), y) < 1e-3
    with pytest.raises(ValueError, match="was folded"):
        qmodel.apply(qvariables, x, True, mutable=["batch_stats"])
    jaxint8.save(tmp_path / "model", qmodel, qvariables)
    loaded, own = jaxint8.load(tmp_path / "model", LinenNorms())
    np.testing.assert_array_equal(jax.jit(loaded.apply)(own, x), y)


def test_nnx_norms(normal, from_shapes, relative_error, tmp_path):
    model, x = NnxNorms(), normal(4, 8, 16)
    assert int8(from_shapes(model, [x])) == ["first/layer_instance/kernel"]  # It updates `u`.
    model.eval()
    qmodel = from_shapes(model, [x])
    assert int8(qmodel) == ["first/layer_instance/kernel", "second/layer_instance/kernel"]
    call = nnx.jit(lambda model, x: model(x))
    y = call(qmodel, x)
    assert 0 < relative_error(y, call(model, x)) < 0.04
    assert relative_error(qmodel(x), y) < 1e-3
    assert relative_error(qmodel.first(x), model.first(x)) < 0.03
    assert sorted(floats(nnx.state(qmodel))) == [(), (8,)]  # The unread sigma, and a bias.
    jaxint8.save(tmp_path / "model", qmodel)
    loaded = jaxint8.load(tmp_path / "model", nnx.eval_shape(NnxNorms))
    for other in (loaded, copy.deepcopy(qmodel), qmodel):
        np.testing.assert_array_equal(call(other, x), y)
    np.testing.assert_array_equal(jax.jit(lambda x: qmodel(x))(x), y)


class Scaled(nnx.Module):
    def __init__(self, scale=nnx.Param, change=None):
        self.head = nnx.Linear(16, 8, rngs=nnx.Rngs(0))
        self.w, self.scale = nnx.Param(jax.random.normal(KEY, (16, 16))), scale(jnp.arange(16.0))
        self.change = change

    def __call__(self, x):
        if self.change == "decays":
            self.w[...] *= 0.5
        if self.change == "counts":
            self.scale[...] += 1
        if self.change == "records":
            self.seen = nnx.data(nnx.Intermediate(x))
        return self.head(x @ (self.w[...] * self.scale[...]))


@pytest.mark.parametrize(
    "options", [{"scale": nnx.BatchStat}, *({"change": c} for c in ("decays", "counts", "records"))]
)
def test_nnx_state_is_not_folded(normal, from_shapes, relative_error, options):
    model, x = Scaled(**options), normal(4, 16)
    qmodel = from_shapes(model, [x])
    assert int8(qmodel) == ["head"]
    for _ in range(2):
        assert relative_error(qmodel(x), model(x)) < 0.03


def test_a_folded_part_moves_into_a_larger_model(normal, from_shapes, tmp_path):
    x = normal(4, 16)
    part = pickle.loads(pickle.dumps(from_shapes(Scaled(), [x])))
    whole = from_shapes(nnx.Sequential(part, nnx.Linear(8, 8, rngs=nnx.Rngs(0))), [x])
    assert set(int8(whole)) == {"layers/0/w", "layers/0/head", "layers/1"}
    jaxint8.save(tmp_path / "model", whole)
    definition = nnx.Sequential(Scaled(), nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    np.testing.assert_array_equal(jaxint8.load(tmp_path / "model", definition)(x), whole(x))


def test_linen_state_is_not_folded(normal, from_shapes, relative_error):
    class Gained(nn.Module):
        @nn.compact
        def __call__(self, x):
            gain = self.variable("batch_stats", "gain", jnp.ones, 16).value
            return nn.Dense(8)(x @ (self.param("w", nn.initializers.normal(), (16, 16)) * gain))

    x = normal(4, 16)
    variables, later = Gained().init(KEY, x), {"batch_stats": {"gain": normal(16)}}
    qmodel, qvariables = from_shapes(Gained(), variables, [x])
    expected = Gained().apply(variables | later, x)
    assert relative_error(qmodel.apply(qvariables | later, x), expected) < 0.03
