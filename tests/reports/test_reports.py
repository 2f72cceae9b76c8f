import json
import pickle

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxint8


def size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def test_report_agrees_with_the_model(mlp, backend, relative_error):
    model, variables, batches = mlp
    qmodel, qvariables = jaxint8.quantize(model, variables, data=batches, tolerance=None)
    report, x = jaxint8.report(qmodel), np.concatenate(batches)
    assert [(row.name, row.kind, row.multiply_adds) for row in report.layers] == [
        ("dense0", "dense", 48 * 40 * 64),
        ("dense1", "dense", 48 * 64 * 32),
    ]
    assert all(row.kernel.startswith(backend) for row in report.layers)
    assert (report.float_bytes, report.bytes) == (size(variables), size(qvariables))
    assert sum(row.bytes for row in report.layers) == report.bytes
    plain = relative_error(qmodel.apply(qvariables, x), model.apply(variables, x))
    assert 0.99 * plain <= report.output_error < 2 * plain
    assert json.loads(json.dumps(report.to_dict()))["int8_share"] == 1


def test_a_pickle_finds_a_reports_rows_where_a_release_named_them():
    row = pickle.loads(b"cjaxint8._reports.report\nLayerReport\n.")
    assert row(name="a", kind="dense", mode="float", bytes=0, kernel="xla", reason=None).kernel


def test_names_stay_text(mlp):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(16, name="<b>x</b>\x1b[2J")(x)

    batches = mlp[2]
    variables = Net().init(jax.random.key(0), batches[0])
    calibration = jaxint8.calibrate(Net(), variables, data=batches)
    quantized = jaxint8.quantize(Net(), variables, calibration=calibration, tolerance=None)
    comparison = jaxint8.compare(Net(), variables, *quantized, data=batches)
    for table in (calibration, jaxint8.report(quantized[0]), comparison):
        assert "&lt;b&gt;x&lt;/b&gt;" in table._repr_html_() and "<b>" not in table._repr_html_()
        assert "<b>x</b>" in str(table) and "\x1b" not in str(table)


def test_compare_matches_numpy(mlp):
    model, variables, batches = mlp
    qmodel, qvariables = jaxint8.quantize(model, variables, data=batches[:2], tolerance=None)
    comparison = jaxint8.compare(model, variables, qmodel, qvariables, data=iter(batches[2:]))
    x = np.concatenate(batches[2:])
    a, b = np.float64(model.apply(variables, x)), np.float64(qmodel.apply(qvariables, x))
    cosine = np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
    assert comparison.cosine == pytest.approx(cosine, abs=1e-6)
    assert (comparison.float_bytes, comparison.bytes) == (size(variables), size(qvariables))
    assert [(row.name, row.calls) for row in comparison.layers[:2]] == [
        ("dense0", 1),
        ("dense1", 1),
    ]
    assert comparison.clipped == {}


def test_compare_gives_the_share_that_a_static_range_clips(mlp):
    model, variables, batches = mlp
    options = {"activations": "static", "remedies": False, "tolerance": None}
    quantized = jaxint8.quantize(model, variables, data=batches, **options)
    low, high = np.min(batches), np.max(batches)
    louder = [3 * batch for batch in batches]
    comparison = jaxint8.compare(model, variables, *quantized, data=louder)
    share = np.mean((np.array(louder) < low) | (np.array(louder) > high))
    assert comparison.clipped["dense0:input"] == pytest.approx(share, rel=0.03)
    assert f"{100 * comparison.clipped['dense0:input']:.3g}%" in str(comparison)
    assert set(jaxint8.compare(model, variables, *quantized, data=batches).clipped.values()) == {0}


def test_compare_counts_calls_in_a_scan_and_follows_the_calibrated_method(rng):
    class Net(nnx.Module):
        def __init__(self):
            self.cell = nnx.GRUCell(16, 16, rngs=nnx.Rngs(0))

        def run(self, xs):
            return jax.lax.scan(self.cell, xs[0] * 0, xs)[1]

    model, xs = Net(), rng.standard_normal((7, 4, 16), np.float32)
    qmodel = jaxint8.quantize(model, data=xs, method=Net.run, tolerance=None)
    comparison = jaxint8.compare(model, qmodel, data=xs)
    assert comparison.layers[0].calls == 7 and 0 < comparison.output_error < 0.05


def test_a_float_model_is_refused(mlp):
    model, variables, batches = mlp
    with pytest.raises(TypeError, match="not a quantized model"):
        jaxint8.report(model)
    with pytest.raises(TypeError, match="not a quantized model"):
        jaxint8.compare(model, variables, model, variables, data=batches)
    with pytest.raises(TypeError, match="compare takes"):
        jaxint8.compare(model, variables, data=batches)


class Encoder(nn.Module):
    depth: int = 1
    shows_weights: bool = False

    @nn.compact
    def __call__(self, x):
        for index in range(self.depth):
            attention = nn.MultiHeadDotProductAttention(2, name=f"attention{index}")
            x = nn.LayerNorm()(x + attention(x, sow_weights=self.shows_weights))
        return nn.Dense(2048, name="wide")(x)


def quantize_encoder(model, x, **options):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(lambda a: rng.standard_normal(a.shape, "f") / 4, shapes["params"])
    variables = {"params": params}  # Compiling `init` would take a third of the test.
    data = {"x": x} | options
    return variables, *jaxint8.quantize(model, variables, data=data, tolerance=None, remedies=False)


@pytest.fixture
def tuned():
    if jaxint8.info().backend == "xla":
        pytest.skip("needs the tuned kernels")


def test_the_report_says_what_was_fused_and_what_was_not(rng, tuned):
    x = rng.standard_normal((4, 12, 16), np.float32)
    fused = jaxint8.report(quantize_encoder(Encoder(), x)[1])
    assert fused.fused == {"attention": 1, "chain": 2, "product": 5, "residual": 1, "norm": 1}
    assert "Fused: 1 attention, 2 chains (5 products" in str(fused)
    assert {row.kind for row in fused.layers} == {"dense"}

    shown = quantize_encoder(Encoder(shows_weights=True), x, mutable="intermediates")[1]
    row = jaxint8.report(shown).layers[-1]
    assert (row.name, row.kind, row.mode) == ("attention0", "attention", "float")
    assert row.multiply_adds == 2 * 4 * 12 * 12 * 16 and "not fused" in row.reason


def test_the_profile_is_of_the_fused_program(rng, tuned):
    x = rng.standard_normal((4, 64, 16), np.float32)
    variables, *quantized = quantize_encoder(Encoder(), x)
    rows = jaxint8.compare(Encoder(), variables, *quantized, data=x).layers
    # Only calls that really ran have a time.
    assert [row.name for row in rows[:-1] if row.seconds > 0] == [
        *(f"attention0/{name}" for name in ("query", "key", "value", "out")),
        *("wide", "(fused attention)", "(fused norms and gates)"),
    ]


@pytest.mark.slow
def test_a_deep_model_fits_a_screen_with_its_totals_first(rng):
    x = rng.standard_normal((4, 4, 16), np.float32)
    variables, *quantized = quantize_encoder(Encoder(6), x)
    for table in (
        jaxint8.report(quantized[0]),
        jaxint8.compare(Encoder(6), variables, *quantized, data=x),
    ):
        text, page = str(table), table._repr_html_()
        assert len(text.splitlines()) < 22 and text.index("Size") < text.index(
            "attention*/key (x6)"
        )
        assert "attention5/key" not in text and "attention5/key" in page.split("<details>")[1]
