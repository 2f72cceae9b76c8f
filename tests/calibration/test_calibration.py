import jax
import numpy as np
import pytest

import jaxint8


@pytest.fixture
def calibration(mlp):
    return jaxint8.calibrate(*mlp[:2], data=mlp[2])


def test_an_edited_range_is_used(mlp, calibration, relative_error):
    model, variables, batches = mlp
    calibration["dense0:input"] = (-0.5, 0.5)
    options = {"activations": "static", "remedies": False, "tolerance": None}
    qmodel, qvariables = jaxint8.quantize(model, variables, calibration=calibration, **options)
    clipped = model.apply(variables, np.clip(batches[0], -0.5, 0.5))
    assert jaxint8.report(qmodel).layers[0].range == (-0.5, 0.5)
    assert relative_error(qmodel.apply(qvariables, batches[0]), clipped) < 0.05


def test_bad_edits(calibration):
    with pytest.raises(KeyError, match="dense0:input, dense1:input"):
        calibration["dense0"] = (0, 1)
    with pytest.raises(ValueError, match="low <= high"):
        calibration["dense0:input"] = (1, 0)


def test_a_saved_calibration_gives_the_same_model(mlp, calibration, tmp_path):
    calibration["dense1:input"] = (0, 9)
    calibration.save(tmp_path / "calibration")
    loaded = jaxint8.Calibration.load(str(tmp_path / "calibration"))
    assert loaded.to_dict() == calibration.to_dict()
    first, second = (
        jaxint8.quantize(*mlp[:2], calibration=c, tolerance=None)[1] for c in (calibration, loaded)
    )
    jax.tree.map(np.testing.assert_array_equal, first, second)
    with pytest.raises(ValueError, match="not a jaxint8 model file"):
        jaxint8.load(tmp_path / "calibration", mlp[0])


def test_another_models_calibration_is_refused(mlp, calibration):
    other = mlp[0].clone(widths=(48, 32))
    with pytest.raises(ValueError, match=r"another model.*dense1:input"):
        jaxint8.quantize(other, other.init(jax.random.key(0), mlp[2][0]), calibration=calibration)


def test_histogram_matches_numpy(mlp, calibration):
    counts, edges = calibration.histogram("dense0:input", bins=10)
    expected, expected_edges = np.histogram(np.concatenate(mlp[2]), 10)
    np.testing.assert_allclose(edges, expected_edges, atol=1e-6)
    np.testing.assert_allclose(counts, expected, atol=15)


def test_plot_marks_each_range(calibration):
    pytest.importorskip("matplotlib").use("agg")
    for axes, (name, bounds) in zip(calibration.plot().axes, calibration.items(), strict=True):
        assert axes.get_title() == name
        assert tuple(line.get_xdata()[0] for line in axes.lines) == bounds
