"""Quantized Keras models in our files, and kept out of Keras's."""

import copy
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import jaxint8

X = np.random.default_rng(0).normal(3, 2, (32, 48)).astype(np.float32)


def unnamed(width=64, last=layers.Dense):
    """Its first two kernels have one shape, so only their order tells them apart."""
    hidden = [layers.Dense(48, "tanh"), layers.Dense(48, "tanh"), last(width)]
    return keras.Sequential([keras.Input((48,)), layers.Normalization(), *hidden])


@pytest.fixture
def saved(from_shapes, tmp_path):
    net = unnamed()
    net.layers[0].adapt(X)
    qnet = from_shapes(net, X, rules=[jaxint8.Rule(f"*/{net.layers[-1].name}", skip=True)])
    jaxint8.save(tmp_path / "net.safetensors", qnet)
    return net, qnet, tmp_path / "net.safetensors"


def test_a_file_loads_into_a_definition_with_other_automatic_names(saved):
    net, qnet, path = saved
    with keras.StatelessScope(initialize_variables=False):  # Its weights take no memory.
        definition = unnamed()
    assert definition.layers[1].name != net.layers[1].name
    loaded = jaxint8.load(path, definition)
    np.testing.assert_array_equal(loaded(X), qnet(X))
    assert jaxint8.report(loaded).layers == jaxint8.report(qnet).layers
    jaxint8.save(path, loaded)
    np.testing.assert_array_equal(jaxint8.load(path, unnamed())(X), qnet(X))


def test_compare_takes_another_instance_of_the_float_model(saved, relative_error):
    net, qnet, _ = saved
    twin = unnamed()
    twin.set_weights(net.get_weights())
    twin.layers[0].finalize_state()
    comparison = jaxint8.compare(twin, qnet, data=[(X, X)])
    assert relative_error(qnet(X), net(X)) / 2 < comparison.output_error < 0.05
    assert comparison.bytes < comparison.float_bytes
    assert comparison.layers[0].name == net.layers[1].kernel.path


def test_another_definition_is_refused(saved):
    class Other(layers.Dense):
        pass

    shorter = keras.Sequential([keras.Input((48,)), layers.Dense(48)])
    for definition, message in (
        (unnamed(32), r"is \(64,\) in the file and \(32,\) in the model"),
        (unnamed(last=Other), "where the model has .*other"),
        (shorter, "it has 9 weights, and the model has 2"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxint8.load(saved[2], definition)


def test_what_keras_cannot_do_with_it_is_refused_before_a_file_is_written(saved, tmp_path):
    _, qnet, path = saved
    for attempt in (
        lambda: qnet.save(tmp_path / "net.keras"),
        lambda: qnet.save_weights(tmp_path / "net.weights.h5"),
        lambda: qnet.load_weights(tmp_path / "net.weights.h5"),
        lambda: qnet.export(tmp_path / "exported"),
        lambda: pickle.dumps(qnet),
        lambda: copy.deepcopy(qnet),
        lambda: pickle.dumps(keras.Model(qnet.inputs[0], qnet.layers[1].output)),
    ):
        with pytest.raises(TypeError, match=r"Use jaxint8\.save"):
            attempt()
    assert list(tmp_path.iterdir()) == [path]
    for attempt in (lambda: qnet.fit(X, X), lambda: qnet.quantize("int8")):
        with pytest.raises(TypeError, match="float model"):
            attempt()
    with pytest.raises(ValueError, match="cannot be assigned"):
        qnet.layers[1].kernel.assign(np.zeros((48, 48)))


def stored_definition():
    reads = layers.Bidirectional(layers.GRU(8, reset_after=False))
    inputs = keras.Input((6,), dtype="int32")
    return keras.Sequential(
        [inputs, layers.Embedding(12, 16, mask_zero=True), reads, layers.Dense(8)]
    )


def test_a_stored_file_opens():
    folder = Path(__file__).parents[1] / "files" / "version3"
    loaded = jaxint8.load(folder / "keras.safetensors", stored_definition())
    outputs = loaded(np.arange(24).reshape(4, 6) % 11)
    np.testing.assert_allclose(outputs, np.load(folder / "keras_outputs.npy"), atol=2e-3)
