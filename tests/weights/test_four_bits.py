"""`weights="int4"` on whole models.

Four bits lose enough to hide a mistake, so each model is also compared with the float model on
the weights that the nibbles stand for.
"""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxint8
from jaxint8 import Rule, ops
from jaxint8._weights.quantized import map_quantized

from .conftest import run
from .test_libraries import LIBRARIES

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(be faster|stay in float|not measured|outside the quantized)"
)
IDS = np.int32([[0, 3], [2, 0], [3, 3], [1, 2], [0, 1]])


def scanned(w, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w / 2), None), x, w)[0]


# The shape of the weights, and the model. No side is a multiple of the group.
SPELLINGS = {
    "gated": ((3, 41, 70), lambda w, x: (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2].T),
    "einsum": ((3, 41, 7), lambda w, x: jnp.einsum("td,hdk->thk", x, w)),
    "scan": ((2, 41, 41), scanned),
    "experts": ((4, 41, 9), lambda w, x: jnp.einsum("td,tkdf->tkf", x, w[IDS])),
    "table": ((99, 41), lambda w, x: w[jnp.asarray(IDS[:, 0]) + (x[:, 0] > 0)]),
    "tied": ((99, 41), lambda w, x: (w[jnp.asarray(IDS[:, 0])] + x) @ w.T),
    "top": ((41, 99), lambda w, x: jax.lax.top_k(x @ w, 3)[0]),
}


def assert_four_bits(q, x, relative_error):
    assert {row.weights for row in q.rows.values() if row.input} == {"int4"}
    y, rounded = np.float32(q(x)), map_quantized(jnp.asarray, q.params)
    assert relative_error(y, np.float32(run(q.original, rounded, x))) < 0.025
    assert 0.01 < q.error(x) < 0.3


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(quantize, weights, normal, relative_error, name):
    (shape, function), x = SPELLINGS[name], normal(5, 41)
    q = quantize(lambda own, x: function(own["w"], x), weights(w=shape), x, weights="int4")
    assert_four_bits(q, x, relative_error)
    assert jaxint8.info().backend == "xla" or "dot" not in q.calls(x)


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_other_libraries(quantize, normal, relative_error, library):
    x = normal(4, 6, 32)
    q = quantize(*LIBRARIES[library]("transformer", x), x, weights="int4")
    assert_four_bits(q, x, relative_error)


def test_bfloat16_from_shapes_alone_under_transformations(weights, normal, relative_error):
    function, x = SPELLINGS["gated"][1], jnp.bfloat16(normal(5, 41))
    params, shape = (
        jnp.bfloat16(weights(w=(3, 41, 70))["w"]),
        jax.ShapeDtypeStruct(x.shape, x.dtype),
    )
    q, qparams = jaxint8.quantize(function, params, data=shape, weights="int4", tolerance=None)
    y, rounded = jax.jit(q)(qparams, x), jnp.asarray(qparams)
    assert y.dtype == jnp.bfloat16
    assert relative_error(y, np.float32(jax.jit(function)(rounded, x))) < 0.03
    by_row = jax.jit(jax.vmap(q, (None, 0)))(qparams, x[:, None])
    np.testing.assert_array_equal(by_row[:, 0], y)

    def gradient(function, params):
        return np.float32(jax.jit(jax.grad(lambda x: function(params, x).sum()))(x))

    assert relative_error(gradient(q, qparams), gradient(function, rounded)) < 0.04
    exported = jax.export.export(jax.jit(q), disabled_checks=ops.export_checks())(qparams, x)
    np.testing.assert_array_equal(jax.export.deserialize(exported.serialize()).call(qparams, x), y)


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Conv(16, 3, name="conv")(nn.Embed(50, 40, name="embed")(ids))
        x = nn.Dense(48, name="up")(nn.RNN(nn.GRUCell(16, name="gru"))(x))
        return nn.Dense(8, name="head")(nn.Dense(24, name="down")(x))


def test_rules_and_what_stays_in_eight_bits():
    ids = jax.ShapeDtypeStruct((2, 5), np.int32)
    variables = jax.jit(Mixed().init)(jax.random.key(0), np.zeros((2, 5), np.int32))

    def report(*rules, **options):
        options |= {"data": ids, "rules": rules, "tolerance": None}
        return jaxint8.report(jaxint8.quantize(Mixed(), variables, **options)[0])

    found = report(Rule("head", weights="int8"), Rule("down", skip=True), weights="int4")
    assert {row.name: row.weights for row in found.layers} == {
        **{"embed": "int4", "conv": "int8", "gru": "int8"},
        **{"up": "int4", "down": "float", "head": "int8"},
    }
    told = {row.name for row in found.layers if "no int4 form" in (row.reason or "")}
    assert told == {"conv", "gru"} and "int4" in str(found)
    with pytest.warns(jaxint8.QuantizationWarning, match="'conv' has no effect.*no int4 form"):
        found = report(Rule("up", weights="int4"), Rule("conv", weights="int4"))
    assert [row.name for row in found.layers if row.weights != "int8"] == ["up"]


@pytest.mark.parametrize("wrong", ["int3", "INT4", 4, jnp.int4, "float"])
def test_an_unknown_format_is_refused(mlp, wrong):
    with pytest.raises(ValueError, match="weights must be one of"):
        Rule("head", weights=wrong)
    with pytest.raises(ValueError, match="skip=True" if wrong == "float" else "'int8', 'int4'"):
        jaxint8.quantize(*mlp[:2], data=mlp[2], weights=wrong)


def test_sizes_and_every_way_of_storing(normal, tmp_path, relative_error):
    def make():
        return nnx.Linear(1024, 256, use_bias=False, rngs=nnx.Rngs(0))

    def outputs(model):
        return nnx.jit(lambda model, x: model(x))(model, x)

    x, count = normal(4, 1024), 1024 * 256
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    qmodel = jaxint8.quantize(make(), data=shape, weights="int4", tolerance=None)
    report, y = jaxint8.report(qmodel), outputs(qmodel)
    assert relative_error(y, outputs(make())) < 0.1
    assert report.bits_per_weight == 8 * report.bytes / count == pytest.approx(4.32, abs=0.01)
    assert "4.32 bits a weight" in str(report)
    jaxint8.save(tmp_path / "model", qmodel)
    assert 8 * (tmp_path / "model").stat().st_size / count < 4.4

    graph, state = nnx.split(qmodel)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
        checkpointer.wait_until_finished()
        from_orbax = nnx.merge(graph, checkpointer.restore(tmp_path / "orbax", state))
    from_pickle = nnx.merge(graph, pickle.loads(pickle.dumps(state)))
    for restored in (jaxint8.load(tmp_path / "model", make()), from_orbax, from_pickle):
        np.testing.assert_array_equal(outputs(restored), y)
        assert jaxint8.report(restored) == report
