import re

import jax
import keras
import pytest

import jaxint8


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture
def from_shapes():
    """Quantizes without running the model, which is quickest."""

    def quantize(model, batch, **options):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
        return jaxint8.quantize(model, data=[shapes], tolerance=None, **options)

    return quantize


@pytest.fixture
def compiled(monkeypatch):
    """Collects the optimized programs of Keras's predict, evaluate and generate."""
    programs, jit = [], jax.jit

    def recording(function, **options):
        jitted = jit(function, **options)

        def call(*args):
            programs.append(jitted.lower(*args).compile().as_text())
            return jitted(*args)

        name = getattr(function, "__name__", "")
        is_keras = re.fullmatch("predict_step|test_step|compiled_generate_function", name)
        return call if is_keras else jitted

    monkeypatch.setattr(jax, "jit", recording)
    monkeypatch.setattr("keras.src.backend.jax.trainer.jit", recording)
    return programs
