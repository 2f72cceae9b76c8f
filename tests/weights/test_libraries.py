"""Models in Equinox, Haiku and Keras, at default options, against their own float outputs."""

import importlib

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8

KEY = jax.random.key(0)
SHAPES = {"mlp": (32,), "convnet": (12, 12, 8), "lstm": (6, 16), "gru": (6, 16)}
SHAPES["transformer"] = (6, 32)


class Recurrent(eqx.Module):
    cell: eqx.Module

    def __call__(self, xs):
        def step(carry, x):
            carry = self.cell(x, carry)
            return carry, jax.tree.leaves(carry)[0]

        zeros = jnp.zeros(self.cell.hidden_size)
        is_lstm = isinstance(self.cell, eqx.nn.LSTMCell)
        return jax.lax.scan(step, (zeros, zeros) if is_lstm else zeros, xs)[1]


class Block(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __call__(self, x):
        x = jax.vmap(self.norm)(x + self.attention(x, x, x))
        return x + jax.vmap(self.mlp)(x)


def in_equinox(kind, x):
    nn, keys = eqx.nn, jax.random.split(KEY, 3)
    if kind == "mlp":
        model = nn.MLP(32, 16, 48, 2, use_bias=False, key=KEY)
    elif kind == "convnet":
        model = nn.Sequential(
            [
                nn.Lambda(lambda x: x.transpose(2, 0, 1)),
                *(nn.Conv2d(8, 16, 3, padding=1, key=keys[0]), nn.Lambda(jax.nn.relu)),
                *(nn.MaxPool2d(2, 2), nn.Conv2d(16, 16, 3, key=keys[1]), nn.Lambda(jnp.ravel)),
                nn.Linear(256, 10, key=keys[2]),
            ]
        )
    elif kind == "transformer":
        attention = nn.MultiheadAttention(4, 32, use_output_bias=True, key=keys[0])
        model = Block(attention, nn.LayerNorm(32), nn.MLP(32, 32, 64, 1, jax.nn.gelu, key=keys[1]))
    else:
        model = Recurrent((nn.LSTMCell if kind == "lstm" else nn.GRUCell)(16, 32, key=KEY))
    return lambda model, x: jax.vmap(model)(x), model


def in_haiku(kind, x):
    def forward(x):
        if kind == "mlp":
            return hk.nets.MLP([48, 48, 16])(x)
        if kind == "convnet":
            x = hk.max_pool(jax.nn.relu(hk.Conv2D(16, 3)(x)), (2, 2, 1), (2, 2, 1), "VALID")
            return hk.Linear(10)(hk.Flatten()(hk.Conv2D(16, 3, padding="VALID")(x)))
        if kind == "transformer":
            attention = hk.MultiHeadAttention(4, 8, w_init=hk.initializers.VarianceScaling())
            x = hk.LayerNorm(-1, True, True)(x + attention(x, x, x))
            return x + hk.nets.MLP([64, 32], activation=jax.nn.gelu)(x)
        cell = (hk.LSTM if kind == "lstm" else hk.GRU)(32)
        return hk.dynamic_unroll(cell, x, cell.initial_state(len(x)), time_major=False)[0]

    model = hk.without_apply_rng(hk.transform(forward))
    return model.apply, jax.jit(model.init)(KEY, x)


def in_keras(kind, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        keras = importlib.import_module("keras")
    keras.utils.set_random_seed(0)
    layers, inputs = keras.layers, keras.Input(x.shape[1:])
    if kind == "mlp":
        y = layers.Dense(16)(layers.Dense(48, "relu")(layers.Dense(48, "relu")(inputs)))
    elif kind == "convnet":
        y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(inputs)))
        y = layers.Dense(10)(layers.Flatten()(layers.Conv2D(16, 3)(layers.MaxPooling2D()(y))))
    elif kind == "transformer":
        y = layers.LayerNormalization()(inputs + layers.MultiHeadAttention(4, 8)(inputs, inputs))
        y += layers.Dense(32)(layers.Dense(64, "gelu")(y))
    else:
        y = (layers.LSTM if kind == "lstm" else layers.GRU)(32, return_sequences=True)(inputs)
    model = keras.Model(inputs, y)
    params = [
        [v.value for v in own] for own in (model.trainable_variables, model.non_trainable_variables)
    ]
    return lambda params, x: model.stateless_call(*params, x)[0], params


LIBRARIES = {"equinox": in_equinox, "haiku": in_haiku, "keras": in_keras}
FUSED = {
    "mlp": {"program": 1},
    "convnet": {"program": 1},
    "transformer": {"attention": 1, "program": 2},
}


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_model(quantize, normal, needs_the_kernels, library, kind):
    batches = list(normal(4, 16, *SHAPES[kind]))
    function, params = LIBRARIES[library](kind, batches[0])
    q = quantize(function, params, data=batches, tolerance=0.1, remedies=True)
    assert not [row for row in q.rows.values() if row.multiply_adds and row.mode == "float"]
    assert q.largest_float <= 512
    unseen = normal(3, *SHAPES[kind])
    assert 0 < q.error(unseen) < 0.04
    calls = q.calls(unseen)
    assert not calls.keys() & {"dot", "convolution"}
    assert FUSED.get(kind, {kind: 1}).items() <= calls.items()


@pytest.mark.parametrize("kind", ["convnet", "lstm", "transformer"])
@pytest.mark.slow
def test_an_equinox_model_alone_is_fused_as_well_under_vmap(
    from_shapes, int8_calls, normal, relative_error, needs_the_kernels, kind
):
    x = normal(4, *SHAPES[kind])
    forward, net = in_equinox(kind, x)
    shapes = jax.ShapeDtypeStruct(x.shape, x.dtype)
    qnet = jaxint8.quantize(net, data=[shapes], method=forward, tolerance=None)
    function, params = from_shapes(forward, net, (x,))
    assert int8_calls(forward, qnet, x) == int8_calls(lambda x: function(params, x), x)
    assert jaxint8.report(qnet).fused == jaxint8.report(function).fused
    assert 0 < relative_error(jax.jit(forward)(qnet, x), forward(net, x)) < 0.04


def test_equinox_saves_its_evaluation_mode(quantize, normal, tmp_path):
    def make():
        layers = [eqx.nn.MLP(32, 16, 48, 1, key=KEY), eqx.nn.Dropout(0.5)]
        return eqx.nn.Sequential(layers)

    x, path = normal(64, 32), tmp_path / "model"
    q = quantize(lambda model, x: jax.vmap(model)(x), eqx.nn.inference_mode(make()), x)
    jaxint8.save(path, q.function, q.params)
    with pytest.raises(TypeError, match="like=params"):
        jaxint8.load(path, q.original)
    function, params = jaxint8.load(path, q.original, like=eqx.filter_eval_shape(make))
    np.testing.assert_array_equal(eqx.filter_jit(function)(params, x), q(x))
    with pytest.raises(ValueError, match=r"another model.*absent"):
        jaxint8.load(path, q.original, like=make().layers[0])


def test_an_equinox_model_called_by_itself_is_right_and_says_it_is_slow(
    quantize, normal, relative_error
):
    function, model = in_equinox("mlp", None)
    x = normal(8, 32)
    q = quantize(function, model, x)
    with pytest.warns(jaxint8.QuantizationWarning, match="outside the quantized model's calls"):
        assert relative_error(q.params(x[0]), model(x[0])) < 0.04


def test_an_equinox_model_may_be_flattened_once_or_closed_over(quantize, normal):
    x, model = normal(8, 32), eqx.nn.MLP(32, 16, 48, 1, key=KEY)
    q = quantize(lambda model, x: jax.vmap(model)(x), model, x)
    expected = eqx.filter_jit(q.function)(q.params, x)
    np.testing.assert_allclose(jax.jit(lambda x: q.function(q.params, x))(x), expected, atol=1e-6)

    arrays, static = eqx.partition(q.params, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    run = jax.jit(lambda leaves, x: q.function(eqx.combine(structure.unflatten(leaves), static), x))
    np.testing.assert_allclose(run(leaves, x), expected, atol=1e-6)
    shifted = eqx.tree_at(lambda net: net.layers[-1].bias, arrays, replace_fn=lambda bias: bias + 1)
    np.testing.assert_allclose(run(jax.tree.leaves(shifted), x), expected + 1, atol=1e-6)


def test_a_haiku_transform_in_place_of_a_function_gets_the_remedy(normal):
    with pytest.raises(TypeError, match="apply of a Haiku"):
        jaxint8.quantize(hk.transform(lambda x: x), {}, data=normal(32))


def test_the_package_imports_none_of_them(run_python):
    libraries = {"equinox", "haiku", "keras", "transformers"}
    code = f"import sys, jaxint8; print({libraries} & set(sys.modules))"
    assert run_python(code) == "set()\n"
