"""The report names the operation and the line that make XLA copy an array or compute attention."""

import inspect

import jax
import numpy as np
import pytest

import jaxint8
from jaxint8._fusion.leftovers import leftovers_of
from jaxint8._fusion.rules import rewrite

pytestmark = pytest.mark.skipif(jaxint8.info().backend == "xla", reason="needs the tuned kernels")
RNG = np.random.default_rng(0)
WEIGHTS, X, CACHE = (
    RNG.standard_normal(shape, np.float32) / 8 for shape in [(128, 128), (4, 128), (2, 2, 32, 128)]
)


def layer(w, x, cache):
    cache = jax.lax.dynamic_update_slice_in_dim(cache, x @ w, 3, 0)
    return jax.nn.softmax(x @ cache.T) @ cache, cache


def returned_weights(w, x, cache):
    weights = jax.nn.softmax(x @ w @ cache[0, 0].T)
    return weights @ cache[0, 1], weights  # Here.


def never_stacked_again(w, x, cache):
    return layer(w, x, cache[0, 1])  # Here.


def read_before_the_update(w, x, cache):
    def step(x, own):
        y, updated = layer(w, x, own)
        return y + own[0], updated

    return jax.lax.scan(step, x, cache.reshape(4, 32, 128))  # Here.


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"test_left_to_xla.py:{first + ['# Here' in own for own in lines].index(True)}"


def quantized(function):
    shapes = tuple(jax.ShapeDtypeStruct(own.shape, own.dtype) for own in (X, CACHE))
    return jaxint8.quantize(function, WEIGHTS, data=[shapes])


@pytest.mark.parametrize(
    ("function", "count"), [(never_stacked_again, 1), (read_before_the_update, 4)]
)
def test_a_copied_cache(function, count):
    report = jaxint8.report(quantized(function)[0])
    (found,) = report.left_to_xla
    assert (found.line, found.count) == (marked_line(function), count)
    assert f"Slow at {found.operation} ({found.line})" in str(report)
    assert found.reason.startswith("a cache is copied")


def test_attention_is_named_after_loading_too(tmp_path):
    jaxint8.save(path := tmp_path / "model.safetensors", *quantized(returned_weights))
    (found,) = jaxint8.report(jaxint8.load(path, returned_weights)[0]).left_to_xla
    assert found.reason.startswith("attention is left to XLA") and "test_left_to_xla" in found.line


def test_compare_shows_a_call_that_was_not_calibrated():
    def model(w, x, cache, decodes=False):
        return never_stacked_again(w, x, cache)[0] if decodes else x @ w

    function, params = quantized(model)
    assert jaxint8.report(function).left_to_xla == ()
    batch = {"x": X, "cache": CACHE, "decodes": True}
    comparison = jaxint8.compare(model, WEIGHTS, function, params, data=[batch])
    assert [own.line for own in comparison.left_to_xla] == [marked_line(never_stacked_again)]
    assert "a cache is copied" in str(comparison)


def test_copied_weights():
    def model(w, x):
        return jax.lax.scan(lambda x, own: (x @ own, None), x, w)[0]

    stack = np.stack([WEIGHTS] * 3)
    function, params = jaxint8.quantize(model, stack, data=[jax.ShapeDtypeStruct(X.shape, X.dtype)])
    program = jax.make_jaxpr(function)(params, X)
    assert leftovers_of(rewrite(program, "auto").graph) == ()
    (found,) = leftovers_of(rewrite(program, "auto", left_out=["stacks"]).graph)
    assert (found.operation, found.count) == ("dynamic_slice", 3) and "weights" in found.reason
