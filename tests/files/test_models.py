import pickle
import warnings
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
from flax import nnx, serialization

import jaxint8

from .. import oracle

both_apis = pytest.mark.parametrize("api", ["linen", "nnx"])
VERSION_1 = Path(__file__).parent / "version1"


@both_apis
def test_round_trip_is_exact(api, nets, quantized, outputs, tmp_path):
    jaxint8.save(str(tmp_path / "model"), *quantized[api])
    definition = nets[api]() if api == "linen" else nnx.eval_shape(lambda: nets[api](seed=5))
    loaded = jaxint8.load(tmp_path / "model", definition)
    np.testing.assert_array_equal(outputs(loaded), outputs(quantized[api]))
    if api == "linen":
        assert jax.tree.structure(loaded[1]) == jax.tree.structure(quantized[api][1])
        assert loaded[1]["params"]["gain"].value.dtype == "bfloat16"
    else:
        assert loaded.again is loaded.layers[0]
    assert jaxint8.report(loaded[0] if api == "linen" else loaded) == jaxint8.report(
        quantized[api][0]
    )


@both_apis
def test_version_1_opens_on_every_backend(api, backend, nets, outputs):
    loaded = jaxint8.load(VERSION_1 / f"{api}.safetensors", nets[api]())
    # Float rounding can move an activation to the next of its 256 levels, but seldom does.
    differences = np.abs(outputs(loaded) - np.load(VERSION_1 / f"{api}_outputs.npy"))
    assert np.median(differences) < 1e-5 and differences.max() < 0.03
    report = jaxint8.report(loaded[0] if api == "linen" else loaded)
    assert report.int8_share > 0.5 and report.bits_per_weight is None
    assert all(row.weights == ("float" if row.mode == "float" else "int8") for row in report.layers)


def test_any_safetensors_reader_sees_plain_int8(mlp, tmp_path, relative_error):
    model, variables, batches = mlp
    quantized = jaxint8.quantize(model, variables, data=batches, remedies=False, tolerance=None)
    jaxint8.save(tmp_path / "model", *quantized)
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        values, scales = (file.get_tensor(f"layers/dense0/input/{n}") for n in ("values", "scales"))
        assert file.metadata()["format_version"] == "3"
    assert values.dtype == np.int8
    assert relative_error(values * scales, variables["params"]["dense0"]["kernel"]) < 0.02


@both_apis
def test_another_model_is_refused(api, nets, mlp):
    other_api = nets["nnx" if api == "linen" else "linen"]()
    unrelated = mlp[0] if api == "linen" else nnx.Linear(12, 12, rngs=nnx.Rngs(0))
    for model in (nets[api](width=16), unrelated, other_api):
        with pytest.raises(ValueError, match="for another model"):
            jaxint8.load(VERSION_1 / f"{api}.safetensors", model)


@pytest.mark.parametrize("widths", [(64,), (64, 32, 8), (64, 31)])
def test_a_model_with_other_layers_is_refused(mlp, tmp_path, widths):
    model, variables, batches = mlp
    jaxint8.save(tmp_path / "m", *jaxint8.quantize(model, variables, data=batches, tolerance=None))
    with pytest.raises(ValueError, match="for another model"):
        jaxint8.load(tmp_path / "m", model.clone(widths=widths))


def test_wrong_arguments_write_nothing(mlp, quantized, tmp_path):
    with pytest.raises(TypeError, match="not a quantized model"):
        jaxint8.save(tmp_path / "m", *mlp[:2])
    with pytest.raises(TypeError, match="variables"):
        jaxint8.save(tmp_path / "m", quantized["linen"][0])
    with pytest.raises(ValueError, match="no quantized weights"):
        jaxint8.save(tmp_path / "m", quantized["linen"][0], mlp[1])
    with pytest.raises(FileNotFoundError, match="create the folder"):
        jaxint8.save(tmp_path / "absent" / "m", *quantized["linen"])
    assert not list(tmp_path.iterdir())


def test_other_serialisers_work_on_the_same_machine(quantized, outputs, tmp_path):
    qmodel, qvariables = quantized["linen"]
    qvariables = nn.unbox(qvariables)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", qvariables)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "orbax", qvariables)
    from_flax = serialization.from_bytes(qvariables, serialization.to_bytes(qvariables))
    expected = outputs(quantized["linen"])
    for restored in (
        (qmodel, from_orbax),
        (qmodel, from_flax),
        pickle.loads(pickle.dumps((qmodel, qvariables))),
    ):
        np.testing.assert_array_equal(outputs(restored), expected)
    graph, state = nnx.split(quantized["nnx"][0])
    restored = nnx.merge(graph, pickle.loads(pickle.dumps(state)))
    np.testing.assert_array_equal(outputs(restored), outputs(quantized["nnx"]))


def test_variables_packed_for_another_backend_are_never_misread(mlp, backend, monkeypatch):
    model, variables, batches = mlp
    qmodel, qvariables = jaxint8.quantize(model, variables, data=batches, tolerance=None)
    expected, stored = qmodel.apply(qvariables, batches[0]), serialization.to_bytes(qvariables)
    monkeypatch.setenv("JAXINT8_BACKEND", "auto" if backend == "xla" else "xla")
    with warnings.catch_warnings(action="ignore", category=jaxint8.QuantizationWarning):
        actual = qmodel.apply(serialization.msgpack_restore(stored), batches[0])
    assert np.median(np.abs(actual - expected)) < 1e-5


def test_a_version_1_calibration_still_quantizes(nets, outputs):
    calibration = jaxint8.Calibration.load(VERSION_1 / "calibration.safetensors")
    qmodel = jaxint8.quantize(nets["nnx"](), calibration=calibration, tolerance=None)
    assert calibration["embed:input"] == (-3, 3)
    np.testing.assert_allclose(outputs(qmodel), outputs(nets["nnx"]()), atol=0.2)


@pytest.mark.parametrize("api", ["linen", "nnx", "conv", "function", "table"])
def test_version_2_opens(api, backend, later_nets):
    folder, x = VERSION_1.with_name("version2"), np.linspace(-2, 2, 128, dtype="f").reshape(8, 16)
    loaded = jaxint8.load(folder / f"{api}.safetensors", later_nets[api]())
    y = loaded(x) if api == "nnx" else getattr(loaded[0], "apply", loaded[0])(loaded[1], x)
    differences = np.abs(y - np.load(folder / f"{api}_outputs.npy"))
    # Some of the images do not suit their usual range, and get a range for each window.
    assert np.quantile(differences, 0.25 if api == "conv" else 0.5) < 1e-5
    assert differences.max() < 0.03


def test_version_3_opens(backend, later_nets):
    folder, x = VERSION_1.with_name("version3"), np.load(VERSION_1.with_name("version3") / "x.npy")
    qmodel, qvariables = jaxint8.load(folder / "images.safetensors", later_nets["images"]())
    differences = np.abs(qmodel.apply(qvariables, x) - np.load(folder / "images_outputs.npy"))
    assert np.median(differences, (1, 2, 3)).max() < 1e-5 and differences.max() < 0.03


def test_four_bits_open(backend, later_nets):
    folder, x = VERSION_1.with_name("version3"), np.linspace(-2, 2, 128, dtype="f").reshape(8, 16)
    function, params = jaxint8.load(folder / "four_bits.safetensors", later_nets["four_bits"]())
    differences = np.abs(jax.jit(function)(params, x) - np.load(folder / "four_bits_outputs.npy"))
    assert np.median(differences) < 1e-5 and differences.max() < 0.03
    rows = jaxint8.report(function).layers
    assert {row.weights for row in rows} == {"int4"}
    assert {"smoothing", "rotation"} <= {remedy for row in rows for remedy in row.remedies}


@pytest.mark.filterwarnings("ignore:These weights were packed for another CPU")
def test_four_bits_packed_for_another_backend_are_repacked(later_nets, monkeypatch):
    folder, x = VERSION_1.with_name("version3"), np.linspace(-2, 2, 128, dtype="f").reshape(8, 16)
    with monkeypatch.context() as patch:
        patch.setenv("JAXINT8_BACKEND", "xla")
        function, params = jaxint8.load(folder / "four_bits.safetensors", later_nets["four_bits"]())
    differences = np.abs(jax.jit(function)(params, x) - np.load(folder / "four_bits_outputs.npy"))
    assert np.median(differences) < 1e-5 and differences.max() < 0.03


def test_any_safetensors_reader_can_decode_nibbles(mlp, tmp_path, relative_error):
    model, variables, batches = mlp
    options = {"weights": "int4", "remedies": False, "tolerance": None}
    jaxint8.save(tmp_path / "model", *jaxint8.quantize(model, variables, data=batches, **options))
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        names = ("nibbles", "groups", "scales")
        tensors = {name: file.get_tensor(f"layers/dense0/input/{name}") for name in names}
    matrix = oracle.int4_values(tensors, 40) * tensors["scales"]
    assert relative_error(matrix, variables["params"]["dense0"]["kernel"]) < 0.1


def test_a_version_3_calibration_gives_usual_ranges(later_nets):
    calibration = jaxint8.Calibration.load(
        VERSION_1.with_name("version3") / "calibration.safetensors"
    )
    model = later_nets["images"]()
    variables = model.init(jax.random.key(0), np.ones(64, np.float32))
    qmodel, _ = jaxint8.quantize(model, variables, calibration=calibration, tolerance=None)
    assert [row.range for row in jaxint8.report(qmodel).layers] == list(calibration.values())


def test_a_version_2_calibration_opens(later_nets):
    calibration = jaxint8.Calibration.load(
        VERSION_1.with_name("version2") / "calibration.safetensors"
    )
    model = later_nets["nnx"]()
    model.eval()
    report = jaxint8.report(jaxint8.quantize(model, calibration=calibration, tolerance=None))
    assert (report.layers[0].range, report.held_out_rows) == ((-5, 5), 16)


@both_apis
def test_a_version_1_model_is_fused(api, nets, batch):
    if jaxint8.info().backend == "xla":
        pytest.skip("fusion needs the tuned kernels")
    loaded = jaxint8.load(VERSION_1 / f"{api}.safetensors", nets[api]())
    call = (lambda *args: loaded[0].apply(loaded[1], *args)) if api == "linen" else loaded
    assert "jaxint8_program" in jax.jit(call).lower(*batch).as_text()
