"""The report names the operation that ends a fused call, and the line that wrote it."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8

pytestmark = pytest.mark.skipif(jaxint8.info().backend == "xla", reason="needs the tuned kernels")

STEPS = {
    ("cumsum", "no fused step computes it"): lambda x: jnp.cumsum(jnp.tanh(x), -1),
    ("transpose", "no fused step computes it"): lambda x: jnp.tanh(x.swapaxes(0, 2)),
    ("reduce_sum", "it does not work along the pixels or channels"): lambda x: x - x.mean(0),
    ("attention", "it runs as a separate call"): lambda x: jax.nn.softmax(x @ x.mT) @ x,
}


def quantized(step, layers=2):
    def model(weights, x):
        for w in weights[:-1]:
            x = step(x @ w)
        return jnp.sort(x @ weights[-1])  # After the last layer, an end costs nothing.

    weights = list(np.random.default_rng(0).standard_normal((layers, 16, 16), np.float32) / 4)
    shapes = [jax.ShapeDtypeStruct((16, 6, 16), np.float32)]
    return model, *jaxint8.quantize(model, weights, data=shapes, tolerance=None, remedies=False)


@pytest.mark.parametrize(("operation", "reason"), STEPS)
def test_the_operation_and_its_line(operation, reason):
    step = STEPS[operation, reason]
    report = jaxint8.report(quantized(step)[1])
    line = f"test_fusion_ends.py:{inspect.getsourcelines(step)[1]}"
    (end,) = report.fusion_ends
    assert (end.operation, end.line, end.count) == (operation, line, 1) and reason in end.reason
    assert f"A fused call ends at {operation} ({line}): {reason}" in str(report)


def test_ends_are_counted_and_kept_without_the_folder(tmp_path):
    model, function, params = quantized(lambda x: jnp.cumsum(x, -1), layers=4)
    report = jaxint8.report(function)
    assert [end.count for end in report.fusion_ends] == [3] and "3 fused calls end" in str(report)
    jaxint8.save(path := tmp_path / "model.safetensors", function, params)
    assert jaxint8.report(jaxint8.load(path, model)[0]).fusion_ends == report.fusion_ends
    assert (
        pickle.loads(pickle.dumps(report)).fusion_ends and b"tests/reports" not in path.read_bytes()
    )


def test_a_model_that_is_one_call_has_none():
    assert jaxint8.report(quantized(jax.nn.elu)[1]).fusion_ends == ()
