import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxint8
from jaxint8._running.runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore:.*may not be faster")


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        for index in range(2):
            x = nn.RNN(nn.OptimizedLSTMCell(32, name=f"lstm{index}"))(x)
        return nn.Dense(16, name="head")(x) + 1000


@pytest.fixture(scope="module")
def fragile():
    """One channel spans seven orders of magnitude. The others carry the signal."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 16, 12, 8), np.float32)
    x[..., 0] = 10 ** rng.uniform(-1, 6, x.shape[:-1])
    variables = jax.jit(Encoder().init)(jax.random.key(0), x[0])
    for gate in ("ii", "if", "ig", "io"):
        layer = variables["params"]["lstm0"][gate]
        layer["kernel"] = layer["kernel"].at[0, 2:].set(0)
    calibration = jaxint8.calibrate(Encoder(), variables, data=list(x[:2]))
    return Encoder(), variables, calibration, x[2]


def in_float(qmodel):
    return [(row.name, row.input) for row in jaxint8.report(qmodel).layers if row.mode == "float"]


def test_only_the_harmful_product_moves_to_float(fragile, relative_error, monkeypatch):
    model, variables, calibration, unseen = fragile
    expected = model.apply(variables, unseen) - 1000
    compiled, compile_ = [], Runner._compile
    monkeypatch.setattr(Runner, "_compile", lambda *args: compiled.append(1) or compile_(*args))
    qmodel, qvariables = jaxint8.quantize(model, variables, calibration=calibration)
    assert len(compiled) <= 4  # The float model, the first try, the search and the result.

    assert in_float(qmodel) == [("lstm0", "input")]
    assert "tolerance=0.1" in jaxint8.report(qmodel).layers[0].reason
    assert relative_error(qmodel.apply(qvariables, unseen) - 1000, expected) < 0.1
    if jaxint8.info().backend != "xla":
        program = jax.jit(qmodel.apply).lower(qvariables, unseen).as_text()
        assert "jaxint8_lstm" in program and "stablehlo.while" not in program


def test_without_a_tolerance_the_damage_is_still_reported(fragile):
    model, variables, calibration, _ = fragile
    qmodel, _ = jaxint8.quantize(model, variables, calibration=calibration, tolerance=None)
    assert not in_float(qmodel) and jaxint8.report(qmodel).output_error > 0.1


def test_a_metric_replaces_the_tolerance(fragile, relative_error):
    model, variables, calibration, unseen = fragile
    expected = model.apply(variables, unseen) - 1000

    def metric(predict):
        return -relative_error(predict(unseen) - 1000, expected)

    strict, lax = (
        jaxint8.quantize(model, variables, calibration=calibration, metric=metric, max_drop=drop)[0]
        for drop in (0.05, 5)
    )
    assert in_float(strict) == [("lstm0", "input")] and not in_float(lax)
    assert 0 < jaxint8.report(strict).float_score - jaxint8.report(strict).score <= 0.05


def test_a_bad_static_range_becomes_dynamic_before_float(mlp):
    model, variables, batches = mlp
    calibration = jaxint8.calibrate(model, variables, data=batches)
    calibration["dense1:input"] = (0, 0.1)
    qmodel, _ = jaxint8.quantize(model, variables, calibration=calibration, activations="static")
    assert [layer.mode for layer in jaxint8.report(qmodel).layers] == ["static", "dynamic"]


def test_an_unreachable_tolerance_gives_the_float_model_and_a_warning(mlp):
    model, variables, batches = mlp
    with pytest.warns(jaxint8.QuantizationWarning, match="100% .* stay in float"):
        qmodel, qvariables = jaxint8.quantize(model, variables, data=batches, tolerance=0)
    np.testing.assert_array_equal(
        qmodel.apply(qvariables, batches[0]), model.apply(variables, batches[0])
    )


def test_unsupported_work_counts_against_the_share():
    x = np.random.default_rng(0).standard_normal((4, 50, 64), np.float32)
    custom = nn.Conv(64, 3, promote_dtype=lambda *arrays, **_: arrays)
    model = nn.Sequential([custom, nn.Dense(64)])
    with pytest.warns(jaxint8.QuantizationWarning, match="75% .* stay in float"):
        qmodel, _ = jaxint8.quantize(model, model.init(jax.random.key(0), x), data=x)
    assert jaxint8.report(qmodel).int8_share == 0.25


def test_a_tiny_model_will_not_be_faster(mlp):
    model, variables, batches = mlp
    with pytest.warns(jaxint8.QuantizationWarning, match="not be faster"):
        jaxint8.quantize(model, variables, data=list(batches[0][:, None]))
