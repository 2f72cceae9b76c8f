"""Mixtures of experts, which gather their weights or use a ragged product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float|not measured)")
IDS = np.int32([[0, 3], [2, 0], [3, 3], [-1, 9], [0, -7]])
RAGGED = jax.lax.RaggedDotDimensionNumbers


def by_token(w, x, ids):
    return jax.vmap(lambda x, ids: jax.vmap(lambda e: x @ w[e])(ids))(x, ids)


def halves(w, x, ids):
    a, b = jnp.split(w[ids].astype(jnp.bfloat16), 2, -1)
    return jnp.einsum("td,tkdf->tkf", x, a) - jnp.einsum("td,tkdf->tkf", x, b)


def in_a_scan(w, x, ids):
    def layer(x, w):
        return x + jnp.einsum("td,tkdf,tk->tf", x, w[ids], jnp.tanh(x[:, :2])) / 16, None

    return jax.lax.scan(jax.checkpoint(layer), x, jnp.moveaxis(w, 1, 0))[0]


def top(spelling, gather=lambda w, ids: w[ids]):
    return lambda w, x, ids: jnp.einsum(spelling, x, gather(w, ids))


def ragged(sizes):
    return lambda w, x, ids: jax.lax.ragged_dot(x, w, jnp.int32(sizes) + ids[0, 0])


# The shape of the weights, the model, and its number of calls.
SPELLINGS = {
    "index": ((4, 16, 8), top("td,tkdf->tkf"), 1),
    "take": ((4, 16, 8), top("td,tkdf->fkt", lambda w, ids: jnp.take(w, ids, 0)), 1),
    "fill": (
        (16, 4, 8),
        top("td,dtkf->tkf", lambda w, ids: jnp.take(w, ids, 1, fill_value=2.0)),
        1,
    ),
    "bytes": ((4, 8, 16), top("td,tkfd->ktf", lambda w, ids: w[ids.astype(np.uint8)]), 1),
    "vmap": ((4, 16, 8), by_token, 1),
    "halves": ((4, 16, 16), halves, 2),
    "gate and up": ((4, 2, 16, 8), top("td,tkcdf->ctkf"), 1),
    "columns": ((4, 16, 16), top("td,tkdf->tkf", lambda w, ids: w[ids, :, 8:]), 1),
    "one choice": ((4, 16, 8), top("td,tdf->tf", lambda w, ids: w[ids][::-1, 1]), 1),
    "shared ids": ((4, 16, 8), top("td,kdf->tkf", lambda w, ids: w[ids[1]]), 1),
    "two indices": ((3, 4, 16, 8), top("td,tdf->tf", lambda w, i: w[i[:, 0], i[:, 1]]), 1),
    "mapped weights": ((5, 4, 16, 8), top("td,tkdf->tkf", jax.vmap(lambda w, i: w[i])), 1),
    "heads": (
        (4, 2, 8, 8),
        lambda w, x, ids: jnp.einsum("thd,tkhdf->tkhf", x.reshape(5, 2, 8), w[ids]),
        1,
    ),
    "merged": (
        (4, 8, 8),
        lambda w, x, ids: w[ids].reshape(5, 16, 8).swapaxes(1, 2) @ x[..., None],
        1,
    ),
    "scan": ((4, 3, 16, 16), in_a_scan, 1),
    "ragged": ((4, 16, 8), ragged([2, 0, 1, 2]), 1),
    "rows left over": ((4, 16, 8), ragged([0, 1, 2, 0]), 1),
    "too few rows": ((4, 16, 8), ragged([1, 3, 4, 2]), 1),
    "ragged general": (
        (8, 16, 4),
        lambda w, x, ids: jax.lax.ragged_dot_general(
            x.T, w, ids[:4, 0] % 3, RAGGED((([0], [1]), ([], [])), [1], [2])
        ),
        1,
    ),
    "ragged batches": (
        (2, 4, 8, 8),
        lambda w, x, ids: jax.vmap(jax.lax.ragged_dot)(x.reshape(2, 5, 8), w, ids[:4].T % 2),
        1,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, from_shapes, int8_calls, normal):
    (shape, model, calls), x = SPELLINGS[name], normal(5, 16)
    w = normal(*shape)
    qmodel, qw = from_shapes(model, w, (x, IDS))
    expected, y = jax.jit(model)(w, x, IDS), jax.jit(qmodel)(qw, x, IDS)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(y, expected, atol=0.03 * np.nanmax(np.abs(expected)))
    np.testing.assert_array_equal(y == 0, expected == 0)
    assert "only the expert" in jaxint8.report(qmodel).layers[0].reason
    if jaxint8.info().backend != "xla":
        assert int8_calls(qmodel, qw, x, IDS).count("experts") == calls


def test_rows_that_negative_sizes_give_to_two_groups_are_nan(from_shapes, normal):
    w, x, model = normal(3, 16, 8), normal(5, 16), ragged([3, -1, 2])
    qmodel, qw = from_shapes(model, w, (x, IDS))
    y = jax.jit(qmodel)(qw, x, IDS)
    np.testing.assert_allclose(y, [*x[:2] @ w[0], [np.nan] * 8, x[3] @ w[2], [0] * 8], atol=0.3)


def routed(w, x, ids):
    return jnp.einsum("td,tdf->tf", x, w[ids])


def test_each_expert_is_calibrated_and_an_idle_one_takes_any_units(normal, relative_error):
    units = 10 ** np.linspace(-3, 3, 16, dtype=np.float32)
    w, ids = normal(3, 16, 8), np.arange(12, dtype=np.int32) % 2
    w[2] /= units[:, None]
    x = normal(12, 16) * (1 + 9 * ids[:, None]).astype(np.float32)
    calibration = jaxint8.calibrate(routed, w, data=[(x, ids)])
    assert dict(calibration) == {
        f"(model):input[{at}]": (x[ids == at].min(), x[ids == at].max()) for at in range(2)
    }
    qmodel, qw = jaxint8.quantize(routed, w, calibration=calibration, tolerance=None)
    assert jaxint8.report(qmodel).layers[0].multiply_adds == 12 * 16 * 8
    x = normal(12, 16) * units
    assert relative_error(jax.jit(qmodel)(qw, x, ids * 0 + 2), x @ w[2]) < 0.03


@pytest.mark.slow
def test_the_guard_spares_one_expert(normal, relative_error, tmp_path):
    w, ids, x = normal(4, 32, 64), np.arange(256, dtype=np.int32) % 4, normal(256, 32)
    w[:, 0] = 0  # A spike in this channel does nothing but take the whole range.
    x[ids == 2, 0] = 1e4
    qmodel, qw = jaxint8.quantize(routed, w, data=[(x, ids)], remedies=False)
    report, y = jaxint8.report(qmodel), jax.jit(qmodel)(qw, x, ids)
    assert report.int8_share == 0.75 and "slice [2]" in report.layers[0].reason
    assert relative_error(y, routed(w, x, ids)) < 0.03
    jaxint8.save(tmp_path / "model", qmodel, qw)
    loaded, weights = jaxint8.load(tmp_path / "model", routed)
    np.testing.assert_array_equal(jax.jit(loaded)(weights, x, ids), y)


def test_a_file_that_holds_the_experts_as_a_table_opens(from_shapes, normal, tmp_path, monkeypatch):
    w, x, ids = normal(4, 16, 8), normal(5, 16), IDS[:, 0]
    with monkeypatch.context() as patch:  # As earlier releases read the gather.
        patch.setattr("jaxint8._weights.experts._SMALLEST_SIDE", 9)
        qmodel, qw = from_shapes(routed, w, (x, ids))
        jaxint8.save(tmp_path / "model", qmodel, qw)
    loaded, weights = jaxint8.load(tmp_path / "model", routed)
    assert jaxint8.report(loaded).layers[0].kind == "embed"
    np.testing.assert_allclose(jax.jit(loaded)(weights, x, ids), routed(w, x, ids), atol=0.2)


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((4, 16, 8), {}, "each call unpacks the matrices that 'mul' reads"),
        ((2, 512, 256), {}, "it is read by 'mul' after a gather"),
        ((4, 16, 8), {"rules": [jaxint8.Rule("w", skip=True)]}, "XLA copies an expert"),
    ],
)
def test_the_report_says_what_is_slow(normal, shape, options, reason):
    def model(params, x, ids):
        w = params["w"][ids] if options else params["w"][ids] * x[..., None]
        return jnp.einsum("td,tdf->tf", x, w) @ params["out"]

    params = {"w": normal(*shape), "out": normal(shape[2], 8)}
    data = [(jax.ShapeDtypeStruct((5, shape[1]), "f4"), jax.ShapeDtypeStruct((5,), "i4"))]
    qmodel, _ = jaxint8.quantize(model, params, data=data, tolerance=None, **options)
    assert reason in next(row.reason for row in jaxint8.report(qmodel).layers if row.name == "w")


@pytest.mark.parametrize(
    "product", [routed, lambda w, x, ids: jax.lax.ragged_dot(x, w, ids[:4] % 3)]
)
def test_folded_experts_outside_jit(product, from_shapes, normal, relative_error):
    def model(w, x, ids):
        return product(w * 2, x, ids)

    w, x, ids = jnp.asarray(normal(4, 16, 8)), normal(5, 16), IDS[:, 0]
    qmodel, qw = from_shapes(model, w, (x, ids))
    assert 0 < relative_error(qmodel(qw, x, ids), model(w, x, ids)) < 0.03  # And nothing warns.
