"""A weight that is computed from parameters and constants is computed once, and quantized."""

import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxint8

CHECKERED = np.indices((16, 24)).sum(0) % 2 == 0


def normalized(p):
    return p["g"] * p["v"] / jnp.linalg.norm(p["v"], axis=0)


def dense(p, x):
    return x @ normalized(p)


def standardized(p, x):
    w = p["v"]
    w = (w - w.mean((1, 2), keepdims=True)) * lax.rsqrt(w.var((1, 2), keepdims=True) + 1e-5)
    return lax.conv(x, w * jax.nn.softplus(p["g"])[:, None, None], (1,), "SAME")


def spectral(p, x):
    def iterate(_, u):
        u = p["v"].T @ (p["v"] @ u)
        return u / jnp.linalg.norm(u)

    return x @ (p["v"] / jnp.linalg.norm(p["v"] @ lax.fori_loop(0, 5, iterate, p["u"])))


def stacked(p, x):
    layer = jax.checkpoint(lambda x, own: (x + jnp.tanh(x @ (own[0] * own[1] * p["s"])), None))
    return lax.scan(layer, x, (p["v"], p["g"]))[0]


def unrolled(p, x):
    return jnp.tanh(x @ (p["v"][0] * p["g"][0])) @ (p["v"][1] * p["g"][1])


def in_halves(p, x):
    weight = p["v"].astype(jnp.bfloat16) * p["g"].astype(jnp.bfloat16)
    return x.astype(jnp.bfloat16) @ weight


VG = {"v": (16, 24), "g": (24,)}
# The parameters' shapes, and the function of them and [B, 6, 16] rows.
CASES = {
    "weight norm": (VG, dense),
    "inside jit": (VG, jax.jit(dense)),
    "transposed": (VG, lambda p, x: jnp.einsum("nk,btk->btn", normalized(p).T, x)),
    "bfloat16": (VG, in_halves),
    "scaled by a number": ({"v": (16, 24)}, lambda p, x: x @ (p["v"] / np.sqrt(16))),
    "masked": ({"v": (16, 24), "m": (16, 24)}, lambda p, x: x @ ((p["m"][0] > 0) * p["v"])),
    "constant mask": ({"v": (16, 24)}, lambda p, x: x @ jnp.where(CHECKERED, p["v"], 0)),
    "traced mask": ({"v": (16, 24)}, lambda p, x: x @ (p["v"] * jnp.tril(jnp.ones((16, 24))))),
    "concatenated": (
        dict.fromkeys("vwz", (16, 8)),
        lambda p, x: jnp.split(x @ jnp.concatenate([p["v"], p["w"], p["z"]], 1), 3, -1),
    ),
    "low rank": (
        {"v": (16, 24), "a": (16, 2), "b": (2, 24)},
        lambda p, x: x @ (p["v"] + 0.5 * p["a"] @ p["b"]),
    ),
    "standardized": ({"v": (8, 6, 3), "g": (8,)}, standardized),
    "spectral norm": ({"v": (16, 24), "u": (24,)}, spectral),
    "in a scan": ({"v": (3, 16, 16), "g": (3, 16), "s": ()}, stacked),
    "before a scan": (
        {"v": (3, 16, 16), "g": (3, 1, 16)},
        lambda p, x: lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["v"] * p["g"])[0],
    ),
    "unrolled": ({"v": (2, 16, 16), "g": (2, 16)}, unrolled),
}


@pytest.mark.parametrize("case", CASES)
def test_folded(from_shapes, weights, normal, relative_error, case):
    shapes, function = CASES[case]
    params, x = weights(**shapes), normal(3, 6, 16)
    q, qparams = from_shapes(function, params, [normal(4, 6, 16)])
    rows = jaxint8.report(q).layers
    assert [row.name for row in rows] == (["v/0", "v/1"] if case == "unrolled" else ["v"])
    assert all(row.mode != "float" and "folded once from v" in row.reason for row in rows)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(qparams)} == {"int8"}
    expected = np.asarray(jax.jit(function)(params, x), np.float32)
    for call in (jax.jit(q), q):
        assert 0 < relative_error(np.asarray(call(qparams, x), np.float32), expected) < 0.04


@pytest.fixture
def folded(from_shapes, weights, normal):
    params, x = weights(**VG), normal(8, 16)
    return params, x, *from_shapes(dense, params, [x])


def test_nothing_is_left_to_compute(folded, int8_calls, needs_the_kernels):
    _, x, q, qparams = folded
    assert len(int8_calls(q, qparams, x)) == 1
    text = jax.jit(q).lower(qparams, x).as_text()
    assert not re.search(r"stablehlo\.(multiply|divide|sqrt|reduce|dot)", text)


def test_it_is_saved_pickled_and_compared(folded, tmp_path):
    params, x, q, qparams = folded
    jaxint8.save(tmp_path / "model", q, qparams)
    shapes = jax.eval_shape(lambda: params)
    for other, own in (
        jaxint8.load(tmp_path / "model", dense),
        jaxint8.load(tmp_path / "model", dense, like=shapes),
        pickle.loads(pickle.dumps((q, qparams))),
    ):
        np.testing.assert_array_equal(other(own, x), q(qparams, x))
    assert 0 < jaxint8.compare(dense, params, other, own, data=x).output_error < 0.03


def test_a_file_knows_the_arithmetic_and_not_its_spelling(folded, tmp_path):
    _, x, q, qparams = folded
    jaxint8.save(tmp_path / "model", q, qparams)

    def respelt(power):
        return lambda p, x: x @ (p["v"] * (p["g"] * jnp.square(p["v"]).sum(0) ** power))

    loaded, own = jaxint8.load(tmp_path / "model", respelt(-0.5))
    np.testing.assert_array_equal(loaded(own, x), q(qparams, x))
    with pytest.raises(ValueError, match="computes with 'g' in another way"):
        jaxint8.load(tmp_path / "model", respelt(-0.51))


def test_the_signature_is_the_one_that_stored_files_have(folded):
    stored = [
        -0.0020213,
        0.0040803,
        0.0026688,
        -0.0075615,
        1.2188e-06,
        -0.19367,
        0.051001,
        0.46069,
        -0.19039,
        2.6525e-05,
    ]
    np.testing.assert_allclose(folded[3]["v"].folds[0].signature, stored, rtol=1e-3)


def test_a_replaced_ingredient_is_never_ignored(folded):
    params, x, q, qparams = folded
    for name, other in ("gv", "vg"):
        for call in (q, jax.jit(q)):
            with pytest.raises(ValueError, match=f"'{other}' was folded.*Rule\\('v', skip=True"):
                call(qparams | {name: 2 * params[name]}, x)
    with pytest.raises(TypeError, match="contracting dimensions"):
        q(qparams, x[:, :5])


def test_an_ingredient_that_is_read_elsewhere_is_kept_and_frozen(
    from_shapes, weights, normal, relative_error, tmp_path
):
    def function(p, x):
        return x @ (p["v"] * p["g"]) + p["b"] * p["g"]

    params, x = weights(**VG, b=(24,)), normal(8, 16)
    jaxint8.save(tmp_path / "model", *from_shapes(function, params, [x]))
    q, qparams = jaxint8.load(tmp_path / "model", function)
    np.testing.assert_array_equal(np.asarray(qparams["g"]), params["g"])
    assert 0 < relative_error(q(qparams, x), function(params, x)) < 0.03
    got, by_x = jax.grad(lambda *own: q(*own).sum(), (0, 1), allow_int=True)(qparams, x)
    assert relative_error(by_x, np.ones((8, 24)) @ (params["v"] * params["g"]).T) < 0.02
    np.testing.assert_allclose(got["b"], 8 * params["g"], rtol=1e-5)
    assert not jax.tree.leaves(got["g"])[0].any()


def test_a_rule_keeps_a_fold_in_float_by_any_of_its_names(quantize, weights, normal):
    def function(p, x):
        return x @ (p["v"] * p["g"] * p["s"]), x @ (p["w"] * p["s"])

    params, x = weights(**VG, w=(16, 24), s=()), normal(8, 16)
    q = quantize(function, params, x, rules=[jaxint8.Rule("g", skip=True)])
    assert list(q.int8) == ["w"]
    np.testing.assert_allclose(q(x)[0], function(params, x)[0], atol=1e-6)
    assert 0 < q.error(x) < 0.03


def counted(p, x):
    return x @ (p["v"] * p["g"]), {"g": 0.9 * p["g"]}


KEY = jax.random.PRNGKey(0)
# The function, then the arguments after the rows: those of calibration, and later ones.
VARYING = {
    "an array": (lambda p, x, s: x @ (p["v"] * s), [np.float32(2)], [np.float32(3)]),
    "a number": (lambda p, x, s: x @ (p["v"] * s), [2.0], [3.0]),
    "a flag": (lambda p, x, on: x @ (p["v"] * p["g"] if on else p["v"] + 1), [True], [False]),
    "a size": (lambda p, x: x @ (p["v"] / len(x)), [], []),
    "a key": (lambda p, x: x @ (p["v"] * jax.random.bernoulli(KEY, 0.5, (16, 24))), [], []),
    "returned state": (counted, [], []),
}


@pytest.mark.parametrize("case", VARYING)
def test_what_may_change_is_not_folded(weights, normal, case):
    inner, first, later = VARYING[case]

    def function(p, x, *rest):
        return inner(p, x, *rest), x @ p["w"]

    params, x = weights(**VG, w=(16, 8)), normal(5, 16)
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) if hasattr(a, "shape") else a for a in first]
    batch = (jax.ShapeDtypeStruct((8, 16), "float32"), *shapes)
    q, qparams = jaxint8.quantize(function, params, data=[batch], tolerance=None)
    assert [row.name for row in jaxint8.report(q).layers if row.mode != "float"] == ["w"]
    got, expected = q(qparams, x, *later)[0], inner(params, x, *later)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


def test_learned_queries_stay_activations(from_shapes, weights, normal):
    def function(p, x):
        return x @ (jnp.tanh(p["queries"]) @ p["w"]).T

    q, _ = from_shapes(function, weights(queries=(4, 16), w=(16, 16)), [normal(8, 16)])
    assert [row.name for row in jaxint8.report(q).layers if row.mode != "float"] == ["w"]


def test_a_normalized_cell_is_one_call(from_shapes, normal, relative_error, int8_calls):
    def function(p, x):
        cell = eqx.tree_at(lambda own: own.weight_hh, p[0], p[0].weight_hh * p[1])
        return lax.scan(lambda h, x: (cell(x, h),) * 2, jnp.zeros(8), x)[1]

    params, x = (eqx.nn.GRUCell(16, 8, key=KEY), normal(24, 1)), normal(6, 16)
    q, qparams = from_shapes(function, params, [x])
    assert "one call; folded once" in jaxint8.report(q).layers[0].reason
    assert 0 < relative_error(q(qparams, x), function(params, x)) < 0.03


def test_equinox_norms(from_shapes, normal, relative_error, tmp_path):
    def make():
        first = eqx.nn.WeightNorm(eqx.nn.Conv1d(6, 8, 3, key=KEY))
        second = eqx.nn.SpectralNorm(eqx.nn.Linear(112, 8, key=KEY), "weight", key=KEY)
        return eqx.nn.inference_mode((first, second))

    def forward(held, x):
        (first, second), state = held
        return jax.vmap(lambda x: second(first(x).ravel(), state)[0])(x)

    layers, x = make(), normal(4, 6, 16)
    held = layers, eqx.nn.State(layers)
    q, qheld = from_shapes(forward, held, [x])
    names = [row.name for row in jaxint8.report(q).layers if row.mode != "float"]
    assert names == ["0/0/layer/weight", "0/1/layer/weight"]
    y = eqx.filter_jit(q)(qheld, x)
    assert 0 < relative_error(y, forward(held, x)) < 0.04
    jaxint8.save(tmp_path / "model", q, qheld)
    loaded, own = jaxint8.load(tmp_path / "model", forward, like=held)
    np.testing.assert_array_equal(eqx.filter_jit(loaded)(own, x), y)
