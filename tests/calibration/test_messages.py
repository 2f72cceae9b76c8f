"""What is asked for and not done, or done for no gain, is said."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxint8
from jaxint8 import QuantizationWarning, Rule
from jaxint8.linen import QuantDense

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([Rule("embed", activations="static")], "'embed' has no effect.*is dynamic"),
        (
            [Rule("*", remedies=False), Rule("head", skip=True)],
            "'head' has no effect.*earlier rule",
        ),
    ],
)
def test_a_rule_that_cannot_be_obeyed(rng, rules, message):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids):
            return nn.Dense(16, name="head")(nn.Embed(50, 16, name="embed")(ids))

    ids = rng.integers(0, 50, 64)
    with pytest.warns(QuantizationWarning, match=message):
        jaxint8.quantize(Net(), Net().init(KEY, ids), data=ids, rules=rules, tolerance=None)


def test_auto_ignores_no_range_in_silence(mlp):
    model, variables, batches = mlp
    options = {"tolerance": None}
    with pytest.warns(QuantizationWarning, match="observer's ranges are not used"):
        jaxint8.quantize(
            *mlp[:2], data=batches, observer=jaxint8.observers.Percentile(99), **options
        )
    calibration = jaxint8.calibrate(model, variables, data=batches)
    calibration["dense1:input"] = (0, 9)
    qmodel, _ = jaxint8.quantize(model, variables, calibration=calibration, **options)
    assert [row.range for row in jaxint8.report(qmodel).layers] == [None, (0, 9)]


def test_a_tiny_head_is_left_alone(rng):
    x = rng.standard_normal((32, 8, 8, 16), np.float32)
    body = nn.Conv(32, (3, 3), promote_dtype=lambda *arrays, **_: arrays)  # It stays in float.
    model = nn.Sequential([body, lambda x: x.mean((1, 2)), nn.Dense(10)])
    variables = model.init(KEY, x)
    with pytest.warns(QuantizationWarning, match="100% .* stay in float"):
        qmodel, qvariables = jaxint8.quantize(model, variables, data=x)
    assert "too small a part" in jaxint8.report(qmodel).layers[0].reason
    np.testing.assert_allclose(qmodel.apply(qvariables, x), model.apply(variables, x), atol=1e-6)


def test_a_drop_in_that_did_not_run_is_reported_as_it_runs(mlp):
    class Net(nn.Module):
        def setup(self):
            self.used, self.spare = nn.Dense(16), [QuantDense(16)]

        def __call__(self, x):
            return self.used(x)

        def both(self, x):
            return self.used(x), self.spare[0](x)

    variables = Net().init(KEY, mlp[2][0], method="both")
    qmodel, _ = jaxint8.quantize(Net(), variables, data=mlp[2], tolerance=None)
    row = jaxint8.report(qmodel).layers[1]
    assert (row.name, row.mode) == ("spare_0", "dynamic") and "on every call" in row.reason


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train=False, drop=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(16)(x))
        return nn.Dropout(0.5)(x, deterministic=not drop)


@pytest.mark.parametrize(
    ("batch", "collections", "hint"),
    [
        (lambda x: {"x": x, "drop": True}, ["params", "batch_stats"], '"rngs"'),
        (lambda x: {"x": x, "train": True}, ["params", "batch_stats"], '"mutable"'),
        (lambda x: x, ["params"], "all the model's variables"),
        (lambda x: {"pixels": x}, ["params", "batch_stats"], r"wrap each batch.*\(batch,\)"),
        (lambda x: (x, False, False, x), ["params", "batch_stats"], "Leave labels out"),
    ],
)
def test_a_hint_names_the_real_cause(mlp, batch, collections, hint):
    x = mlp[2][0]
    variables = {name: Normed().init(KEY, x)[name] for name in collections}
    with pytest.raises(ValueError, match=hint) as caught:
        jaxint8.quantize(Normed(), variables, data=[batch(x)])
    assert ("labels" in str(caught.value)) == ("labels" in hint)


def test_linen_training_mode_is_named(mlp):
    x = mlp[2][0]
    batch = {"x": x, "drop": True, "rngs": {"dropout": KEY}}
    with pytest.warns(QuantizationWarning, match="'Dropout_0' ran in training mode"):
        jaxint8.calibrate(Normed(), Normed().init(KEY, x), data=[batch])


def test_names_that_collide_are_refused(mlp):
    class Inner(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(16, name="b")(x)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(16, name="a/b")(x) + Inner(name="a")(x)

    with pytest.raises(ValueError, match="both written 'a/b'"):
        jaxint8.quantize(Net(), Net().init(KEY, mlp[2][0]), data=mlp[2])


@pytest.mark.parametrize(
    "ours", ["_models.linen_survey.read_variables", "_running.runner.multiply_adds"]
)
def test_a_fault_of_ours_is_not_blamed_on_the_batch(mlp, monkeypatch, ours):
    monkeypatch.setattr(f"jaxint8.{ours}", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        jaxint8.calibrate(*mlp[:2], data=mlp[2])
    assert "your data did not cause this" in "".join(caught.value.__notes__)


def test_a_fault_of_ours_is_not_blamed_on_the_file(mlp, monkeypatch, tmp_path):
    shapes = jax.ShapeDtypeStruct(mlp[2][0].shape, np.float32)
    jaxint8.save(tmp_path / "model", *jaxint8.quantize(*mlp[:2], data=shapes, tolerance=None))
    monkeypatch.setattr("jaxint8._models.linen_survey.read_variables", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxint8.load(tmp_path / "model", mlp[0])


def test_huge_options(mlp):
    model, variables, batches = mlp
    shapes = jax.ShapeDtypeStruct((2**40, 2**40, batches[0].shape[1]), np.float32)
    with pytest.raises(ValueError, match="too large for any machine"):
        jaxint8.quantize(model, variables, data=shapes)
    with pytest.raises(ValueError, match="tolerance is too large"):
        jaxint8.quantize(model, variables, data=batches, tolerance=10**400)
    calibration = jaxint8.calibrate(model, variables, data=iter(batches), max_batches=10**400)
    with pytest.raises(ValueError, match="bins must be at most"):
        calibration.histogram("dense0:input", 2**40)
