"""Pickles from the releases that wrote format versions 1 and 2. They name private classes."""

import lzma
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxint8

from . import pickled

# Their weights are in the layout of the CPU that made them.
pytestmark = pytest.mark.filterwarnings("ignore:These weights were packed for another CPU")


def unpickled(name):
    return pickle.loads(
        lzma.decompress((Path(__file__).parent / f"pickles/{name}.xz").read_bytes())
    )


@pytest.mark.parametrize("name", ["linen1", "nnx1", "linen2", "conv2", "function2"])
def test_a_model_gives_its_outputs_and_its_report(name):
    stored = unpickled(name)
    model, *variables = [stored["model"]] if "nnx" in name else stored["model"]
    y = jax.jit(lambda x: getattr(model, "apply", model)(*variables, x))(stored["x"])
    differences = np.abs(y - stored["y"])
    assert np.median(differences) < 1e-5 and differences.max() < 0.03
    report = stored["report"]
    assert report.to_dict()["fusion_left_out"] == {} and report.layers[0].name in str(report)
    assert report.output_error == jaxint8.report(model).output_error
    assert [row.weights for row in report.layers] == [
        "float" if row.mode == "float" else "int8" for row in report.layers
    ]


def test_a_rule_without_the_later_fields():
    stored = (
        b"\x80\x02cjaxint8._rounding.rules\nRule\n)\x81}(Vpattern\nVhead\nVskip\n\x89"
        b"Vactivations\nVstatic\nVremedies\nNub."
    )
    assert pickle.loads(stored) == jaxint8.Rule("head", activations="static")


def test_a_convolution_of_sequences_is_no_further_from_float(relative_error):
    """It had a range for each sequence, and now has one for each window."""
    stored = unpickled("nnx2")
    expected, y = (jax.jit(own.__call__)(stored["x"]) for own in (pickled.Mixed(), stored["model"]))
    assert 0 < relative_error(y, expected) <= relative_error(stored["y"], expected)


def test_a_comparison_prints():
    comparison = unpickled("comparison1")
    assert comparison.to_dict()["clipped"] == {} and comparison.layers[0].name in str(comparison)


@pytest.mark.filterwarnings("ignore:.*(held out|not be faster)")
@pytest.mark.parametrize(("version", "model"), [(1, pickled.Tagger()), (2, pickled.Pictures())])
def test_a_calibration_is_saved_and_quantizes(tmp_path, relative_error, version, model):
    calibration, x = unpickled(f"calibration{version}"), unpickled("conv2")["x"]
    calibration.save(tmp_path / "calibration")
    assert dict(jaxint8.Calibration.load(tmp_path / "calibration")) == dict(calibration)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    qmodel, qvariables = jaxint8.quantize(model, variables, calibration=calibration, tolerance=None)
    y, expected = jax.jit(qmodel.apply)(qvariables, x), jax.jit(model.apply)(variables, x)
    assert 0 < relative_error(y, expected) < 0.04
