"""checkify sees a quantized model as it sees the float one, and Refs are updated alike."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify

import jaxint8


def mlp(params, x):
    return jax.nn.relu(x @ params["up"]) @ params["down"]


@pytest.fixture
def params(weights):
    return weights(up=(8, 16), down=(16, 8))


def failure(function, errors, *args):
    return jax.jit(checkify.checkify(function, errors))(*args)[0].get()


def asserting(check):
    def function(params, x):
        y = mlp(params, x)
        check((x != 0).all(), "a zero")
        return y

    return function


CHECKS = {
    "check": (asserting(checkify.check), checkify.user_checks, 0, "a zero"),
    "debug_check": (asserting(checkify.debug_check), checkify.user_checks, 0, "a zero"),
    "division": (lambda p, x: mlp(p, x) / x, checkify.div_checks, 0, "division by zero"),
    "NaN": (lambda p, x: x @ p["up"] @ p["down"], checkify.nan_checks, np.nan, "nan generated"),
}


@pytest.mark.parametrize("case", CHECKS)
def test_checkify(case, params, normal, from_shapes):
    (function, errors, bad, message), x = CHECKS[case], normal(4, 8)
    q, qparams = from_shapes(function, params, [x])
    checked = jax.jit(checkify.checkify(q, errors))
    assert checked(qparams, x)[0].get() is None
    x[1, 2] = bad
    assert message in checked(qparams, x)[0].get()


def test_a_checked_model_is_still_fused(params, normal, from_shapes, int8_calls, needs_the_kernels):
    x = normal(4, 8)
    q, qparams = from_shapes(asserting(checkify.check), params, [x])
    assert int8_calls(checkify.checkify(q), qparams, x) == ["program"]


class Embedding(nn.Module):
    @nn.compact
    def __call__(self, ids, more):
        table = self.param("table", nn.initializers.normal(), (300, 64))
        return nn.Embed(300, 64)(ids) + table[more]


def test_checkify_finds_an_id_beyond_a_table(from_shapes):
    good = np.int32([0, -300, 299])
    variables = Embedding().init(jax.random.key(0), good, good)
    qmodel, qvariables = from_shapes(Embedding(), variables, [good, good])
    assert [row.mode != "float" for row in jaxint8.report(qmodel).layers] == [True, True]
    checked = jax.jit(checkify.checkify(qmodel.apply, checkify.index_checks))
    assert checked(qvariables, good, good)[0].get() is None
    for bad in (good + 1, good - 1):
        for args in ((bad, good), (good, bad)):
            assert "out-of-bounds" in checked(qvariables, *args)[0].get()


def test_refs(params, normal, from_shapes, int8_calls, relative_error, needs_the_kernels):
    calls = jax.new_ref(0)

    def doubled(x):
        own = jax.new_ref(x)
        own[0] *= 2
        return jax.freeze(own)

    def function(params, x, history=None):
        def step(x, at):
            calls[...] += 1
            y = mlp(params, jax.jit(doubled)(x))
            if history is not None:
                history[at] = jax.lax.stop_gradient(y)
            return y, None

        return jax.lax.scan(step, doubled(x), jnp.arange(2))[0]

    x, histories = normal(4, 8), [jax.new_ref(jnp.zeros((2, 4, 8))) for _ in range(3)]
    q, qparams = from_shapes(function, params, [x])
    assert int8_calls(q, qparams, x, histories[0]) == ["program"]
    expected = jax.jit(function)(params, x, histories[0])
    for call, history in zip((q, jax.jit(q)), histories[1:], strict=True):
        assert relative_error(call(qparams, x, history), expected) < 0.05
        assert relative_error(history[...], histories[0][...]) < 0.05
    assert calls[...] == 6


def test_high_level_primitives_are_fused(
    params, normal, from_shapes, int8_calls, needs_the_kernels
):
    def function(params, x):
        return mlp(params, x), jnp.searchsorted(jnp.arange(-2.0, 2), x)

    x = normal(4, 8)
    q, qparams = from_shapes(function, params, [x])
    assert int8_calls(q, qparams, x) == ["program"]
    np.testing.assert_array_equal(jax.jit(q)(qparams, x)[1], np.searchsorted(np.arange(-2, 2), x))


class Counting(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(8, 16, rngs=nnx.Rngs(0))
        self.raw = nnx.Param(jax.random.normal(jax.random.key(0), (16, 8)))
        self.calls = nnx.Cache(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        return nnx.relu(self.layer(x)) @ self.raw[...]


def test_nnx_variables_that_hold_refs(normal, int8_calls, relative_error, tmp_path):
    with nnx.var_defaults(ref=True):
        model, x = Counting(), normal(4, 8)
    qmodel = jaxint8.quantize(model, data=x, tolerance=None, remedies=False)
    assert [row.mode != "float" for row in jaxint8.report(qmodel).layers] == [True, True]
    assert model.calls[...] == qmodel.calls[...] == 0
    jaxint8.save(tmp_path / "model", qmodel)
    loaded, expected = jaxint8.load(tmp_path / "model", model), model(x)
    for own in (qmodel, loaded):
        assert relative_error(jax.jit(lambda m, x: m(x))(own, x), expected) < 0.05
        assert relative_error(own(x), expected) < 0.05
        assert own.calls[...] == 2
    assert model.calls[...] == 1


def test_a_model_with_checks_can_be_calibrated(params, normal):
    x = normal(32, 8)
    q, qparams = jaxint8.quantize(asserting(checkify.check), params, data=x, tolerance=None)
    assert 0 < jaxint8.report(q).output_error < 0.05
    assert "a zero" in failure(q, checkify.user_checks, qparams, 0 * x)


def test_a_ref_among_the_parameters(params, normal, tmp_path):
    def function(params, x):
        params["total"][...] += x
        return mlp(params, x)

    x, params = normal(4, 8), params | {"total": jax.new_ref(jnp.zeros((4, 8)))}
    quantized = jaxint8.quantize(function, params, data=x, tolerance=None, remedies=False)
    jaxint8.save(tmp_path / "model", *quantized)
    for q, qparams in (quantized, jaxint8.load(tmp_path / "model", function, like=params)):
        jax.jit(q)(qparams, x)
        np.testing.assert_array_equal(qparams["total"][...], x)
    assert not params["total"][...].any()


def test_a_ref_in_a_calibration_batch(params, normal):
    def function(params, x, total):
        total[...] += x
        return mlp(params, total[...])

    x, total = normal(32, 8), jax.new_ref(jnp.zeros((32, 8)))
    q, _ = jaxint8.quantize(function, params, data=[(x, total)], tolerance=None)
    assert 0 < jaxint8.report(q).output_error < 0.05
    assert not total[...].any()
