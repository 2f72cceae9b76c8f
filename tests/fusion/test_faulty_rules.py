"""A rule that fails or disagrees is left out, and the report says only what really runs."""

import logging
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8
from jaxint8 import ops
from jaxint8._fusion import transposes
from jaxint8._fusion.program import rule as program_rule

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(so small|stay in float|too little data|not be faster)"
)


@pytest.fixture
def lenient(strict_fusion):
    """As outside the tests."""
    logging.getLogger("jaxint8").removeHandler(strict_fusion)


def fail(*_):
    raise IndexError("a slip")


def spoil_programs(monkeypatch, spoil):
    call = program_rule._call

    def spoilt(*arguments):
        node = call(*arguments)
        run = node.run
        node.run = lambda *arrays: [spoil(y) for y in run(*arrays)]
        return node

    monkeypatch.setattr(program_rule, "_call", spoilt)


def attending(params, x):
    y = jnp.tanh(params["w"] @ x.T).T
    return jax.nn.softmax(y @ y.T) @ y


FAULTS = {
    "matching": ("program", lambda patch: patch.setattr(program_rule, "_call", fail)),
    "calling": ("program", lambda patch: spoil_programs(patch, fail)),
    "shape": ("program", lambda patch: spoil_programs(patch, jnp.ravel)),
    "transposes": ("transposes", lambda patch: patch.setattr(transposes, "_step", fail)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_rule_that_raises_costs_only_itself(lenient, monkeypatch, normal, check, caplog, name):
    rule, spoil = FAULTS[name]
    spoil(monkeypatch)
    x = normal(8, 16)
    function, params = jaxint8.quantize(
        attending, {"w": normal(16, 16) / 4}, data=jax.eval_shape(lambda: x)
    )
    report = jaxint8.report(function)
    assert list(report.fusion_left_out) == [rule] and report.fused == {"attention": 1}
    assert f"The fusion rule '{rule}' is left out: it raised" in str(report)
    assert check(function, params, x) == {"dense": 1, "attention": 1}
    caplog.clear()
    weights = ops.quantize_weights(normal(16, 16))
    check(lambda x: jnp.tanh(ops.dense(x, weights)), x)  # No `quantize` has seen this one.
    assert ("'program' is left out" in caplog.text) == (rule == "program")


def test_the_tests_themselves_are_strict(monkeypatch, normal, calls):
    monkeypatch.setattr(program_rule, "_call", fail)
    weights = ops.quantize_weights(normal(16, 16))
    with pytest.raises(pytest.fail.Exception, match="a slip"):
        calls(jaxint8.fuse(lambda x: jnp.tanh(ops.dense(x, weights))), normal(8, 16))


def in_a_scan(params, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0]


def models(api, x, normal):
    """The arguments of `quantize`."""
    if api == "nnx":
        return (nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), jnp.tanh),)
    if api == "function":
        return in_a_scan, normal(2, 16, 16) / 4
    model = nn.Sequential([nn.Dense(16), jnp.tanh])
    return model, model.init(jax.random.key(0), x)


@pytest.mark.parametrize("api", ["linen", "nnx", "function"])
def test_a_wrong_rule_stays_out(lenient, monkeypatch, normal, check, tmp_path, api):
    spoil_programs(monkeypatch, lambda y: y[::-1])
    original = models(api, x := normal(64, 16), normal)
    quantized = jaxint8.quantize(*original, data=x, remedies=False)
    quantized = (quantized,) if api == "nnx" else quantized
    jaxint8.save(tmp_path / "model", *quantized)
    loaded = jaxint8.load(tmp_path / "model", original[0])
    model, *variables = (loaded,) if api == "nnx" else loaded
    report = jaxint8.report(model)
    assert report.fused == {} and "changed a result" in report.fusion_left_out["program"]
    assert report.int8_share == 1 and report.output_error < 0.05
    call = model.apply if api == "linen" else lambda *args: model(*args)
    assert check(call, *variables, x) == {"dense": 1}
    if api == "linen":
        assert jaxint8.compare(*original, *loaded, data=x).output_error < 0.05


def test_a_kernel_that_fails_when_it_runs_is_left_out(lenient, monkeypatch, normal):
    spoil_programs(monkeypatch, lambda y: jax.pure_callback(fail, jax.typeof(y), y))
    original = models("linen", x := normal(64, 16), normal)
    report = jaxint8.report(jaxint8.quantize(*original, data=x, remedies=False)[0])
    assert "it raised" in report.fusion_left_out["program"] and report.output_error < 0.05


@pytest.mark.slow
def test_rounding_in_a_deep_and_chaotic_model_is_no_fault(normal):
    def deep(weights, x):
        for w in weights:
            x = jnp.tanh(3 * jax.nn.standardize(x @ w))
        return x

    weights, x = list(normal(16, 32, 32)), normal(2048, 32)
    function, params = jaxint8.quantize(
        deep, weights, data=np.split(x, 4), tolerance=None, remedies=False
    )
    assert jaxint8.report(function).fused["product"] == 16
    # Whole outputs could not have told rounding from a fault.
    assert np.abs(jax.jit(function)(params, x) - function(params, x)).max() > 0.2


class Noting(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(16, 16, rngs=nnx.Rngs(0))

    def __call__(self, x, options=None, notes=False):
        y = jnp.sqrt(1 + jnp.tanh(self.layer(x)))
        if notes:
            self.noted = nnx.Intermediate(y)
        return y


@pytest.mark.parametrize(
    "options", [{}, {"notes": True}, {"options": types.SimpleNamespace(depth=1)}], ids=str
)
def test_the_report_counts_what_the_users_call_fuses(normal, options):
    x = normal(8, 16)
    model = jaxint8.quantize(Noting(), data=[{"x": x, **options}], tolerance=None, remedies=False)
    call = nnx.jit(lambda model, x: model(x, **options))
    with pytest.warns() if options else jax.named_scope("quiet"):
        is_fused = "jaxint8_program" in call.lower(model, x).as_text()
    expected = {"chain": 1, "product": 1, "activation": 1} if is_fused else {}
    assert jaxint8.report(model).fused == expected


@pytest.mark.parametrize("setting", [("JAXINT8_FUSION", "0"), ("JAXINT8_BACKEND", "xla")])
def test_the_report_claims_nothing_where_fusion_is_off(monkeypatch, normal, setting):
    shapes = jax.eval_shape(lambda: normal(8, 16))
    earlier = jaxint8.quantize(Noting(), data=shapes)
    assert jaxint8.report(earlier).fused
    monkeypatch.setenv(*setting)
    for model in (earlier, jaxint8.quantize(Noting(), data=shapes)):
        assert "Fused: nothing" in str(jaxint8.report(model))
