import pickle

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxint8


def test_every_form_of_batch_gives_the_same_ranges(mlp):
    model, variables, batches = mlp
    whole = np.concatenate(batches)
    for data in (
        whole,
        {"x": whole},
        (batch.astype(np.float64) for batch in batches),
        [(whole[:5],), [whole[5:].reshape(11, 17, 40)], whole[:0]],
    ):
        calibration = jaxint8.calibrate(model, variables, data=data)
        assert calibration["dense0:input"] == (whole.min(), whole.max())


def test_pytorch_data_loader(mlp):
    torch = pytest.importorskip("torch")
    model, variables, batches = mlp
    whole = np.concatenate(batches)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(whole))
    calibration = jaxint8.calibrate(model, variables, data=torch.utils.data.DataLoader(dataset, 96))
    assert calibration["dense0:input"] == (whole.min(), whole.max())


def test_max_batches_reads_no_further(mlp):
    model, variables, batches = mlp
    stream = iter(batches)
    calibration = jaxint8.calibrate(model, variables, data=stream, max_batches=3)
    assert calibration.to_dict()["dense0:input"]["rows"] == 3 * 48
    assert len(list(stream)) == 1


def test_python_values_are_static(rng):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, double):
            return nn.Dense(8, name="d")(2 * x if double else x)

    x = rng.standard_normal((4, 8), np.float32)
    variables = Net().init(jax.random.key(0), x, False)
    calibration = jaxint8.calibrate(Net(), variables, data=[(x, False), {"x": x, "double": True}])
    assert calibration["d:input"] == (2 * x.min(), 2 * x.max())


def test_what_is_kept_does_not_grow_with_the_data(mlp, rng):
    def size(count):
        data = (rng.uniform(1, 2, (300 + i % 2, 40)) for i in range(count))
        return len(pickle.dumps(jaxint8.calibrate(*mlp[:2], data=data)))

    assert size(200) < 1.1 * size(20)


def test_the_order_of_batches_does_not_change_the_model(mlp):
    model, variables, batches = mlp
    first, second = (
        jaxint8.quantize(model, variables, data=data, tolerance=None)
        for data in (batches, batches[::-1])
    )
    outputs = [qmodel.apply(qvariables, batches[0]) for qmodel, qvariables in (first, second)]
    np.testing.assert_allclose(*outputs, atol=0.02)
    modes = [[layer.mode for layer in jaxint8.report(q).layers] for q, _ in (first, second)]
    assert modes[0] == modes[1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_data_names_the_batch_and_the_layer(mlp, bad):
    model, variables, batches = mlp
    batches[2][3, 4] = bad
    with pytest.raises(ValueError, match=r"index 2 .* layer 'dense0'"):
        jaxint8.quantize(model, variables, data=batches)


def test_bad_weights_name_the_layer(mlp):
    model, variables, batches = mlp
    layer = variables["params"]["dense1"]
    layer["kernel"] = layer["kernel"].at[0, 0].set(np.inf)
    with pytest.raises(ValueError, match="dense1/kernel"):
        jaxint8.quantize(model, variables, data=batches)


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("misfit", [np.ones((2, 7)), (np.ones((2, 40)), np.ones(2)), {"y": 1}])
def test_a_batch_that_does_not_fit_is_named(mlp, position, misfit):
    model, variables, batches = mlp
    batches[position] = misfit
    with pytest.raises(ValueError, match=f"index {position} .* does not fit"):
        jaxint8.quantize(model, variables, data=batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": []}, "no batches"),
        ({"data": [np.ones((0, 40))]}, "empty"),
        ({"data": None}, "needs data"),
        ({"data": 3}, "iterable of batches"),
        ({"max_batches": 0}, "max_batches"),
        ({"activations": "int4"}, "activations"),
        ({"tolerance": -1}, "tolerance"),
        ({"max_drop": 0.1}, "go together"),
        ({"observer": jaxint8.observers.MinMax}, "observer"),
        ({"method": "decode"}, "no method 'decode'"),
        ({"rules": ["dense0"]}, "jaxint8.Rule"),
        ({"rules": [jaxint8.Rule("dens0", skip=True)]}, "'dens0' matches no layer.*dense0, dense1"),
        ({"rules": [jaxint8.Rule("*", skip=True)]}, "nothing to quantize"),
    ],
)
def test_bad_options(mlp, options, message):
    model, variables, batches = mlp
    with pytest.raises((ValueError, TypeError), match=message):
        jaxint8.quantize(model, variables, **{"data": batches} | options)


def test_nothing_to_quantize_names_the_weights():
    x = np.ones((2, 9, 4), np.float32)
    model = nn.Sequential([nn.Dense(8, promote_dtype=lambda *arrays, **_: arrays)])
    with pytest.raises(ValueError, match=r"(?s)nothing to quantize.*layers_0/kernel"):
        jaxint8.quantize(model, model.init(jax.random.key(0), x), data=x)


def test_progress_bar(mlp, capsys):
    jaxint8.calibrate(*mlp[:2], data=mlp[2])
    assert capsys.readouterr().err == ""
    jaxint8.calibrate(*mlp[:2], data=mlp[2], progress=True)
    assert "Calibrating" in capsys.readouterr().err


def test_batches_may_take_different_branches(rng):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, deep):
            x = nn.Dense(8, name="always")(x)
            return nn.Dense(8, name="sometimes")(x) if deep else x

    batches = [(x, i == 0) for i, x in enumerate(rng.standard_normal((12, 4, 8), np.float32))]
    variables = Net().init(jax.random.key(0), *batches[0])
    qmodel, _ = jaxint8.quantize(Net(), variables, data=batches, tolerance=None)
    assert [row.name for row in jaxint8.report(qmodel).layers if row.kernel] == [
        "always",
        "sometimes",
    ]


@pytest.mark.slow
def test_sharded_batches_and_parameters(run_python, tmp_path):
    code = f"""
        import jax, numpy as np, jaxint8
        from jax.sharding import NamedSharding, PartitionSpec as P

        mesh, path = jax.make_mesh((2,), ("d",)), {str(tmp_path / "model")!r}
        w, x = np.random.default_rng(0).standard_normal((2, 36, 36), np.float32)
        sharded = jax.device_put(x, NamedSharding(mesh, P("d")))
        function, params = lambda w, x: x @ w, jax.device_put(w, NamedSharding(mesh, P()))
        quantized = jaxint8.quantize(function, params, data=[sharded, x[::-1]], tolerance=None)
        jaxint8.save(path, *quantized)
        qfunction, qparams = jaxint8.load(path, function)
        error = np.linalg.norm(qfunction(qparams, sharded) - x @ w) / np.linalg.norm(x @ w)
        print(error < 0.03, jaxint8.report(qfunction).held_out_rows > 0)
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES="2").split() == ["True", "True"]
