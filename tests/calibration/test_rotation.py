"""When `quantize` rotates a product's input, and what that gains."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8._numerics.headroom import factors_before_rotation, quantize_columns
from jaxint8._numerics.rotation import rotate

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float)")
DEPTH = 128


def spiky(rng, rows):
    """Each row has an outlier in a channel of its own, which smoothing cannot help."""
    x = rng.standard_normal((rows, DEPTH), np.float32)
    x[np.arange(rows), rng.integers(0, DEPTH, rows)] = 12 * rng.choice([-1, 1], rows)
    return x


def heavy_tailed(rng, *shape):
    return rng.standard_t(3, shape).astype(np.float32) / 16


def quantized(kernel, data, **options):
    model, variables = nn.Dense(kernel.shape[1], use_bias=False), {"params": {"kernel": kernel}}
    qmodel, qvariables = jaxint8.quantize(model, variables, data=data, **options)
    return jaxint8.report(qmodel).layers[0].remedies, lambda x: qmodel.apply(qvariables, x)


def test_it_helps_with_outliers_in_any_channel_and_is_safe_on_other_data(rng, relative_error):
    kernel, data = heavy_tailed(rng, DEPTH, 1024), spiky(rng, 512)
    data[:, :4], data[:, 4:8] = 0, 4 * data[:, 4:8]
    (remedies, rotating), (_, plain) = (quantized(kernel, data, remedies=r) for r in (True, False))
    assert "rotation" in remedies

    def errors(x):
        return [relative_error(own(x.astype("f4")), x @ kernel) for own in (rotating, plain)]

    ours, theirs = errors(spiky(rng, 64))
    assert ours < 0.8 * theirs
    normal = rng.standard_normal((DEPTH, DEPTH))
    for unlike in (1e-4 * normal, 5 + normal, np.eye(DEPTH), normal * (np.arange(DEPTH) < 4)):
        ours, theirs = errors(unlike)
        assert ours < 2 * theirs


def test_feedback_does_little_harm_where_inputs_are_correlated_otherwise(rng, relative_error):
    kernel = heavy_tailed(rng, DEPTH, 1024)
    data, other = (spiky(rng, 512)[:, :32] @ heavy_tailed(rng, 32, DEPTH) for _ in range(2))
    (remedies, rotating), (_, plain) = (quantized(kernel, data, remedies=r) for r in (True, False))
    assert {"rotation", "error feedback"} <= set(remedies)
    ours, theirs = (relative_error(own(other), other @ kernel) for own in (rotating, plain))
    assert ours < 0.75 * theirs


def test_every_fourth_channel_makes_room_on_the_grid(rng):
    kernel = rng.standard_normal((512, 256), np.float32)

    def error(factors):
        folded = rotate(kernel / factors[:, None], 0)
        values, scales = quantize_columns(folded)
        return np.square(rotate(values * scales, 0) * factors[:, None] - kernel).sum()

    assert error(factors_before_rotation(512)) < 0.8 * error(np.ones(512, np.float32))


@pytest.mark.parametrize("why", ["no outliers", "narrow", "static"])
def test_it_is_left_out(rng, why):
    kernel, data = heavy_tailed(rng, DEPTH, 64 if why == "narrow" else 1024), spiky(rng, 512)
    if why == "no outliers":
        kernel, data = (rng.standard_normal(own.shape, np.float32) for own in (kernel, data))
    remedies, _ = quantized(kernel, data, activations="static" if why == "static" else "auto")
    assert "rotation" not in remedies


def test_a_tied_table_and_a_stack_in_a_file(rng, tmp_path, relative_error, monkeypatch):
    def model(params, ids):
        x = params["table"][ids]
        x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w[0]) @ w[1], None), x, params["stack"])
        return x @ params["table"].T

    stack = heavy_tailed(rng, 2, DEPTH, 768), heavy_tailed(rng, 2, 768, DEPTH) / 32
    params, ids = {"table": spiky(rng, 1024), "stack": stack}, rng.integers(0, 1024, (5, 128))
    qmodel, qparams = jaxint8.quantize(model, params, data=list(ids[:4]), tolerance=None)
    assert sum("rotation" in layer.remedies for layer in jaxint8.report(qmodel).layers) == 2
    y = jax.jit(qmodel)(qparams, ids[4])
    assert relative_error(y, model(params, ids[4])) < 0.03
    jaxint8.save(tmp_path / "model", qmodel, qparams)
    monkeypatch.setenv("JAXINT8_BACKEND", "xla")
    loaded, lparams = jaxint8.load(tmp_path / "model", model)
    assert relative_error(jax.jit(loaded)(lparams, ids[4]), y) < 1e-3
