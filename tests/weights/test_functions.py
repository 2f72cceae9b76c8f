"""A quantized function under the options, the reports, the files and JAX's transformations."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import Rule, ops

Pair = collections.namedtuple("Pair", ["first", "second"])


def mlp(params, x, scale=1.0):
    first, second = params["layers"]
    return scale * jax.nn.relu(x @ first["w"] + first["b"]) @ second["w"][:, :32]


@pytest.fixture
def params(weights):
    return {"layers": [weights(w=(32, 64), b=(64,)), weights(w=(64, 40))], "step": 3}


@pytest.fixture
def batches(normal):
    return list(normal(4, 32, 32))


@pytest.fixture
def q(quantize, params, batches):
    return quantize(mlp, params, data=batches, tolerance=0.1, remedies=True)


def test_it_is_fused_with_its_biases(q, batches, needs_the_kernels, monkeypatch, relative_error):
    assert q.calls(batches[0]) == {"program": 1}
    fused = q(batches[0])
    assert relative_error(q.function(q.params, batches[0]), fused) < 2e-3
    monkeypatch.setenv("JAXINT8_FUSION", "0")
    assert q.calls(batches[0]) == {"dense": 2}
    assert relative_error(q(batches[0]), fused) < 2e-3


def test_transformations(q, batches, relative_error):
    x = batches[0]
    y = q(x)
    by_row = jax.jit(jax.vmap(q.function, (None, 0)))(q.params, x)
    np.testing.assert_allclose(by_row, y, atol=1e-5)
    doubled = jax.jit(q.function, static_argnames="scale")(q.params, x, scale=2.0)
    np.testing.assert_allclose(doubled, 2 * y, atol=1e-4)

    def gradient(function, params):
        return jax.grad(lambda x: (function(params, x) ** 2).sum())(x)

    assert relative_error(gradient(q.function, q.params), gradient(mlp, q.float_params)) < 0.1
    shape = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), 32), np.float32)
    exported = jax.export.export(jax.jit(q.function), disabled_checks=ops.export_checks())
    np.testing.assert_allclose(exported(q.params, shape).call(q.params, x[:5]), y[:5], atol=1e-5)


def test_rules_and_a_saved_calibration(quantize, params, batches, tmp_path):
    calibration = jaxint8.calibrate(mlp, params, data=batches)
    assert list(calibration) == ["layers/0/w:input", "layers/1/w:input"]
    calibration.save(tmp_path / "calibration")
    q = quantize(
        mlp,
        params,
        data=None,
        calibration=jaxint8.Calibration.load(tmp_path / "calibration"),
        rules=[Rule("layers/0", skip=True), Rule("*/w", activations="static")],
    )
    assert [row.mode for row in q.rows.values()] == ["float", "static"]
    np.testing.assert_array_equal(q.params["layers"][0]["w"], params["layers"][0]["w"])
    comparison = jaxint8.compare(mlp, params, q.function, q.params, data=3 * batches[0])
    assert comparison.clipped["layers/1/w:input"] > 0.01
    assert comparison.output_error > 3 * jaxint8.report(q.function).output_error


@pytest.mark.filterwarnings("ignore:.*stay in float")
def test_the_guard_spares_one_use_of_a_weight(quantize, normal):
    def function(w, x):
        loud = x.at[:, 0].set(1e3)  # Its row of the weights is zero.
        return x @ w[0], loud @ w[1]

    w, x = normal(2, 32, 32), normal(256, 32)
    w[1, 0] = 0
    q = quantize(function, w, x, tolerance=0.05)
    assert {name: row.mode for name, row in q.rows.items()} == {"0": "dynamic", "1": "float"}
    assert 0 < q.error(x) < 0.05


def test_save_and_load(q, batches, tmp_path):
    path = tmp_path / "model"
    jaxint8.save(path, q.function, q.params)
    for like in (None, q.float_params):
        function, params = jaxint8.load(path, mlp, like=like)
        assert jax.tree.structure(params) == jax.tree.structure(q.params)
        jax.tree.map(np.testing.assert_array_equal, params, q.params)
        assert jaxint8.report(function) == jaxint8.report(q.function)
    with pytest.raises(ValueError, match="does not use the file's 'layers/0/b'"):
        jaxint8.load(path, lambda params, x: x @ params["layers"][0]["w"])
    with pytest.raises(ValueError, match="does not run on the file's"):
        jaxint8.load(path, lambda params, x: x @ params["w"])


def test_a_second_use_of_saved_weights_is_a_branch(q, batches, tmp_path, relative_error):
    def generate(params, steps, x):
        return jax.lax.fori_loop(0, steps, lambda _, x: mlp(params, x), x)

    def either(params, x, steps=0):
        return generate(params, steps, x) if steps else mlp(params, x)

    path, x = tmp_path / "model", batches[0]
    jaxint8.save(path, q.function, q.params)
    with pytest.raises(ValueError, match=r"was quantized, mlp\..*an argument that chooses"):
        jaxint8.load(path, generate)
    function, params = jaxint8.load(path, either)
    twice = jax.jit(function, static_argnames="steps")(params, x, steps=2)
    assert relative_error(twice, q(q(x))) < 1e-3


def test_a_named_tuple_needs_like(quantize, normal, tmp_path):
    pair, x = Pair(normal(16, 16), jnp.asarray(normal(16, 16), jnp.bfloat16)), normal(8, 16)
    q = quantize(lambda pair, x: x @ pair.first @ pair.second, pair, x)
    jaxint8.save(tmp_path / "model", q.function, q.params)
    function, params = jaxint8.load(
        tmp_path / "model", q.original, like=jax.eval_shape(lambda: pair)
    )
    np.testing.assert_array_equal(jax.jit(function)(params, x), q(x))


def test_pickle(q, batches):
    x = batches[0]
    function, params = pickle.loads(pickle.dumps((q.function, q.params)))
    np.testing.assert_array_equal(jax.jit(function)(params, x), q(x))


def test_mistakes(q, params, batches, tmp_path):
    with pytest.raises(ValueError, match="no quantized weights"):
        q.function(params, batches[0])
    with pytest.raises(ValueError, match="no quantized weights"):
        jaxint8.save(tmp_path / "model", q.function, params)
    with pytest.raises(ValueError, match="already quantized"):
        jaxint8.quantize(q.function, q.params, data=batches)
    with pytest.raises(ValueError, match="method is for Flax"):
        jaxint8.quantize(mlp, params, data=batches, method="encode")
    with pytest.raises(TypeError, match="contracting dimensions"):
        q.function(q.params, batches[0][:, :5])
    params["layers"][1]["w"][0, 0] = np.inf
    with pytest.raises(ValueError, match="'layers/1/w' hold NaN or infinity"):
        jaxint8.quantize(mlp, params, data=batches)
