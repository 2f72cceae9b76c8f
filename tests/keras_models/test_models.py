"""Keras models in and out, against their own float outputs."""

import gc
import weakref

import jax
import keras
import numpy as np
import pytest
from keras import layers

import jaxint8

X = np.random.default_rng(0).standard_normal((32, 48), np.float32)
IDS = np.array([[3, 1, 4, 0, 0], [2, 7, 1, 8, 2]], np.int32)


def sequential(**options):
    return keras.Sequential(
        [
            keras.Input((48,)),
            layers.Dense(64, "relu", kernel_regularizer="l2", name="up", **options),
            layers.BatchNormalization(name="norm", **options),
            layers.Dropout(0.5, **options),
            layers.Dense(16, activity_regularizer="l2", name="down", **options),
        ],
        name="net",
    )


class Autoencoder(keras.Model):
    """It has no config, and ties its decoder through `weights`."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def decode(self, code):
        return code @ keras.ops.transpose(self.encoder.weights[0])

    def call(self, x):
        return self.decode(self.encoder(x))


def names(qnet):
    return [row.name for row in jaxint8.report(qnet).layers if row.weights != "float"]


def test_every_way_to_call_is_one_fused_program(from_shapes, compiled, relative_error):
    net = sequential()
    net.compile("adam", "mse", metrics=["mae"])
    qnet, expected = from_shapes(net, X), net(X)
    assert isinstance(qnet, keras.Sequential)
    assert names(qnet) == ["net/up/kernel", "net/down/kernel"]
    eager = qnet(X)
    assert 1e-4 < relative_error(eager, expected) < 0.03
    assert relative_error(jax.jit(qnet)(X), eager) < 1e-3
    assert relative_error(qnet.predict(X, verbose=0), eager) < 1e-3
    scores = qnet.evaluate(X, X[:, :16], verbose=0)
    programs = [*compiled, jax.jit(qnet).lower(X).compile().as_text()]
    assert [(own.count("jaxint8_program_v"), own.count(" dot(")) for own in programs] == [
        (1, 0)
    ] * 3
    np.testing.assert_allclose(scores, net.evaluate(X, X[:, :16], verbose=0), rtol=0.01)


def test_the_original_is_unchanged_and_can_be_freed(relative_error):
    net = sequential()
    net.compile("adam", "mse")
    net.optimizer.build(net.trainable_variables)
    expected, classes = net.predict(X, verbose=0), list(map(type, net._flatten_layers()))
    qnet = jaxint8.quantize(net, data=[(X, np.zeros(32))], remedies=False)
    qnet(X, training=True)
    qnet.set_weights(qnet.get_weights())
    assert list(map(type, net._flatten_layers())) == classes
    np.testing.assert_array_equal(net.predict(X, verbose=0), expected)
    gone = [weakref.ref(own.value) for own in net.weights + net.optimizer.variables]
    del net
    gc.collect()
    assert [own() for own in gone] == [None] * len(gone)
    assert relative_error(qnet.predict(X, verbose=0), expected) < 0.05


def test_training_mode_updates_state_as_in_float(from_shapes, relative_error):
    net = sequential()
    qnet = from_shapes(net, X)
    for _ in range(2):  # The second mask shows that the seed moved on.
        assert relative_error(qnet(X, training=True), net(X, training=True)) < 0.05
    means = (own.get_layer("norm").moving_mean.numpy() for own in (qnet, net))
    assert relative_error(*means) < 0.02
    np.testing.assert_allclose(sum(qnet.losses), sum(net.losses), rtol=0.02)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16", "mixed_float16"])
def test_dtype_policies_are_kept(policy, from_shapes, relative_error):
    net = sequential(dtype=policy)
    qnet, expected = from_shapes(net, X), net(X)
    actual = qnet.predict(X, verbose=0)
    assert len(names(qnet)) == 2 and actual.dtype == expected.dtype
    assert relative_error(actual, np.asarray(expected, np.float32)) < 0.04


@pytest.mark.parametrize("kind", ["embedding", "masking"])
def test_masks_pass_through_it_in_a_larger_model(kind, from_shapes, relative_error):
    first, x = layers.Embedding(10, 48, mask_zero=True), IDS
    if kind == "masking":
        first, x = layers.Masking(), X[IDS] * (IDS > 0)[..., None]
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    net = keras.Sequential([inputs, first, layers.Dense(32, bias_initializer="ones")])
    qnet = from_shapes(net, x)
    np.testing.assert_array_equal(qnet(x)._keras_mask, IDS > 0)
    larger = keras.Model(inputs, layers.GlobalAveragePooling1D()(qnet(inputs)))
    expected = np.mean(net(x), 1, where=(IDS > 0)[..., None])
    assert relative_error(larger.predict(x, verbose=0), expected) < 0.02


def test_its_parts_give_right_values(from_shapes, relative_error):
    net = sequential()
    qnet, up = from_shapes(net, X), net.get_layer("up")
    qup = qnet.get_layer("up")
    features = keras.Model(qnet.inputs[0], qup.output)
    for actual in (qup(X), features.predict(X, verbose=0)):
        assert 1e-4 < relative_error(actual, up(X)) < 0.02
    assert relative_error(qup.get_weights()[0], up.kernel.numpy()) < 0.02
    with pytest.warns(jaxint8.QuantizationWarning, match="unpacked"):
        assert relative_error(X @ keras.ops.convert_to_tensor(qup.kernel), X @ up.kernel) < 0.02
    lines = []
    qnet.summary(print_fn=lambda line, **_: lines.append(line))
    assert f"{net.count_params():,}" in "".join(lines)


def test_a_subclass_with_tied_weights_and_its_own_method(from_shapes, relative_error):
    net = Autoencoder(layers.Dense(32))
    expected, qnet = net(X), from_shapes(net, X)
    assert isinstance(qnet, Autoencoder) and len(names(qnet)) == 2
    assert relative_error(qnet(X), expected) < 0.03
    assert relative_error(jax.jit(qnet.decode)(X[:, :32]), net.decode(X[:, :32])) < 0.02


def test_a_head_trains_on_top_of_it(from_shapes):
    qnet = from_shapes(sequential(), X)
    qnet.trainable = False
    larger, before = keras.Sequential([keras.Input((48,)), qnet, layers.Dense(1)]), qnet(X)
    larger.compile(keras.optimizers.SGD(0.05), "mse")
    losses = larger.fit(X, np.full(32, 5.0), epochs=8, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    np.testing.assert_array_equal(qnet(X), before)


def test_rules_and_four_bits(from_shapes, relative_error):
    net = sequential()
    qnet = from_shapes(net, X, weights="int4", rules=[jaxint8.Rule("net/down", skip=True)])
    assert [row.weights for row in jaxint8.report(qnet).layers] == ["int4", "float"]
    assert 0.02 < relative_error(qnet.predict(X, verbose=0), net(X)) < 0.2


def test_equal_paths_are_told_apart_and_a_shared_layer_is_one(from_shapes, relative_error):
    def tower(name):
        x = keras.Input((48,))
        return keras.Model(x, layers.Dense(48, name="dense")(x), name=name)

    x, shared = keras.Input((48,)), layers.Dense(48, name="shared")
    net = keras.Model(x, shared(tower("left")(x)) + shared(tower("right")(x)))
    qnet = from_shapes(net, X)
    assert sorted(names(qnet)) == ["left/dense/kernel", "right/dense/kernel", "shared/kernel"]
    assert relative_error(qnet(X), net(X)) < 0.03


def test_a_closure_follows_the_copy_and_another_reference_is_refused(from_shapes, relative_error):
    table = layers.Embedding(40, 48)

    def model(head):
        ids = keras.Input((5,), dtype="int32")
        return keras.Model(ids, layers.Lambda(head, output_shape=(5, 40))(table(ids)))

    net = model(lambda x: x @ table.embeddings.value.T)
    qnet, expected = from_shapes(net, IDS), net(IDS)
    table.embeddings.assign(np.zeros((40, 48)))
    assert relative_error(qnet(IDS), expected) < 0.02
    outside = type("Outside", (), {"table": table})
    with pytest.raises(ValueError, match="would still read the original"):
        from_shapes(model(lambda x: x @ outside.table.embeddings.value.T), IDS)


class Pairs(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.x, np.array(["cat"] * 32)


class Sum(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(32, name="dense")

    def call(self, inputs):
        return self.dense(inputs[0] + 2 * inputs[1])


A, B = np.full((32, 48), 1, np.float32), np.full((32, 48), 2, np.float32)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("dict", {"a": A, "b": B}),
        ("dict", Pairs({"a": A, "b": B})),
        ("list", [[A, B]]),
        ("list", [(A, B)]),
        ("list", [([A, B], A, A[:, 0])]),
        ("subclass", [(A, B)]),
        ("subclass", [((A, B), A)]),
        ("array", [[A + 2 * B, A]]),
        ("array", [{"inputs": A + 2 * B, "training": False}]),
    ],
)
def test_batches_are_read_as_keras_reads_them(kind, data):
    a, b = keras.Input((48,), name="a"), keras.Input((48,), name="b")
    dense = layers.Dense(32)
    if kind == "subclass":
        (net := Sum())((a, b))
    elif kind == "array":
        net = keras.Model(a, dense(a))
    else:
        y = dense(a + 2 * b)
        net = (
            keras.Model({"a": a, "b": b}, {"y": y}) if kind == "dict" else keras.Model([a, b], [y])
        )
    ((_, high),) = jaxint8.calibrate(net, data=data).values()
    assert high == 5


def test_a_failed_predict_leaves_it_whole(from_shapes):
    qnet = from_shapes(sequential(), X)
    before = qnet(X)
    for data in (X[:, :5], ((own,) for own in (X, X, X, X[:, :5]))):
        with pytest.raises(ValueError, match="incompatible"):
            qnet.predict(data, verbose=0)
        np.testing.assert_array_equal(qnet(X), before)


def test_models_that_cannot_be_quantized_say_why(monkeypatch):
    def refused(model, message):
        with pytest.raises(ValueError, match=message):
            jaxint8.quantize(model, data=X)

    refused(keras.Sequential([layers.Dense(8)]), "not built. Call it on a batch")
    (partly := Autoencoder(layers.Dense(8))).built = True
    refused(partly, "not built. Call it on a batch")
    (theirs := sequential()).get_layer("up").quantize("int8")
    refused(theirs, "'up' was already quantized to int8 by Keras")
    net = sequential()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    refused(net, "KERAS_BACKEND=jax")
    monkeypatch.setattr(keras, "__version__", "3.8.0")
    refused(net, "needs Keras 3.12 or newer")
