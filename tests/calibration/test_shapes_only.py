"""Quantizing with no data."""

import math

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxint8


def shapes_of(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


class Net(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Conv(32, 3, name="conv")(nn.Embed(200, 32, name="embed")(ids))
        x = nn.RNN(nn.GRUCell(32, name="gru"))(x)
        head = nn.Dense(40, name="head")
        each_step = nn.scan(
            lambda own, c, x: (c, own(x)), variable_broadcast="params", split_rngs={"params": False}
        )
        return each_step(head, (), x)[1]


def test_shapes_give_what_data_without_remedies_gives(rng, tmp_path):
    model, ids = Net(), rng.integers(0, 200, (8, 10), np.int32)
    variables = jax.jit(model.init)(jax.random.key(0), ids)
    blind = jaxint8.quantize(model, variables, data=[shapes_of(ids)])
    seeing = jaxint8.quantize(model, variables, data=ids, remedies=False, activations="dynamic")
    jax.tree.map(np.testing.assert_array_equal, blind[1], seeing[1])
    jaxint8.save(tmp_path / "model", *blind)
    report, measured = (
        jaxint8.report(jaxint8.load(tmp_path / "model", model)[0]),
        jaxint8.report(seeing[0]),
    )
    work = [
        {(row.name, row.input): row.multiply_adds for row in own.layers}
        for own in (report, measured)
    ]
    assert work[0] == work[1] and report.int8_share == 1
    assert "Output error: not measured" in str(report) and "not measured" in report.caveats[0]
    assert math.isnan(report.output_error) and report.tolerance is None
    assert {(row.mode, row.error, row.remedies) for row in report.layers} == {("dynamic", None, ())}


@pytest.mark.parametrize(
    "options",
    [
        {"activations": "static"},
        {"rules": [jaxint8.Rule("dense0", activations="static")]},
        {"observer": jaxint8.observers.MSE()},
        {"metric": lambda predict: 0, "max_drop": 1},
        {"tolerance": 0.01},
    ],
)
def test_what_needs_data_is_refused(mlp, options):
    with pytest.raises(ValueError, match="needs real batches"):
        jaxint8.quantize(*mlp[:2], data=shapes_of(mlp[2][0]), **options)


def test_shapes_and_values_do_not_mix(mlp):
    model, variables, (x, *_) = mlp
    for data in ([x, shapes_of(x)], [shapes_of(x), x]):
        with pytest.raises(ValueError, match="batch at index 1 holds"):
            jaxint8.quantize(model, variables, data=data)
    with pytest.raises(ValueError, match="Only quantize works from shapes"):
        jaxint8.calibrate(model, variables, data=shapes_of(x))
