"""Keras's and Haiku's recurrent layers take one call for each sequence, and keep their meaning."""

import importlib

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import Rule, ops
from jaxint8._graph.views import NoMatch
from jaxint8._weights import interpreter

from .conftest import lowered

pytestmark = pytest.mark.slow
# No padding, right and left padding, holes, and nothing but padding.
MASK = np.array(
    [[1] * 6, [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0] * 6], bool
)
SEQUENCES = {"return_sequences": True}
EVERYTHING = SEQUENCES | {"return_state": True}


@pytest.fixture
def keras():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        return importlib.import_module("keras")


@pytest.fixture
def layers(keras):
    return keras.layers


@pytest.fixture
def as_function(keras, normal):
    """Returns a Keras layer as a function, random weights and biases for it, and the arguments."""

    def convert(layer, *args):
        def function(weights, x, *others):
            with keras.StatelessScope(list(zip(layer.trainable_variables, weights, strict=True))):
                return layer(x, **dict(zip(("mask", "initial_state"), others, strict=False)))

        layer.build(args[0].shape)
        weights = [(normal(*v.shape) / 4).astype(v.dtype) for v in layer.trainable_variables]
        return function, weights, *args

    return convert


def check(q, calls, *args, bound=0.03):
    assert 0 < q.error(*args) < bound
    if jaxint8.info().backend != "xla":
        assert {name: n for name, n in q.calls(*args).items() if name != "transpose"} == calls
        assert "stablehlo.while" not in lowered(q.function, q.params, *args)[0].as_text()


def exported(q, args, axes):
    export = jax.export.export(jax.jit(q.function), disabled_checks=ops.export_checks())
    shapes = jax.export.symbolic_args_specs(args, [axes] * len(args))
    return export(q.params, *shapes).call(q.params, *args)


CELLS = {
    "gru": ("GRU", EVERYTHING),
    "gru backwards, last output": ("GRU", {"go_backwards": True, "use_bias": False}),
    "gru that resets first": ("GRU", EVERYTHING | {"reset_after": False, "go_backwards": True}),
    "gru with dropout": ("GRU", {"dropout": 0.3, "recurrent_dropout": 0.3} | EVERYTHING),
    "gru that resets first, with dropout": (
        "GRU",
        {"reset_after": False, "recurrent_dropout": 0.3},
    ),
    "lstm": ("LSTM", EVERYTHING | {"zero_output_for_mask": True}),
    "lstm backwards": ("LSTM", EVERYTHING | {"go_backwards": True, "use_bias": False}),
    "lstm with dropout": ("LSTM", {"dropout": 0.3, "recurrent_dropout": 0.3}),
    "bfloat16 gru": ("GRU", EVERYTHING | {"dtype": "bfloat16", "recurrent_initializer": "zeros"}),
    "mixed gru": ("GRU", EVERYTHING | {"dtype": "mixed_bfloat16", "reset_after": False}),
    "mixed lstm": ("LSTM", EVERYTHING | {"dtype": "mixed_bfloat16"}),
}


@pytest.mark.parametrize("case", CELLS)
def test_one_quantization_serves_with_and_without_a_mask(
    quantize, as_function, layers, normal, case
):
    name, options = CELLS[case]
    q = quantize(*as_function(getattr(layers, name)(20, **options), normal(5, 6, 12)))
    calls, start = {name.lower(): 1}, list(normal(1 + (name == "LSTM"), 5, 20) / 2)
    assert list(q.int8.values()) == [name.lower()] and jaxint8.report(q.function).int8_share == 1
    check(q, calls, normal(1, 4, 12))
    check(q, calls, normal(5, 6, 12), MASK, start)


@pytest.mark.parametrize("zeroes", [False, True])
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_masked_steps_change_nothing(quantize, as_function, layers, normal, name, zeroes):
    options = {"reset_after": False} if name == "GRU" else {}
    layer = getattr(layers, name)(20, zero_output_for_mask=zeroes, **EVERYTHING, **options)
    x, start = normal(5, 6, 12), list(normal(1 + (name == "LSTM"), 5, 20) / 2)
    function, params, _ = as_function(layer, x)
    results = []
    for fills in ((0, 0), (np.inf, np.nan)):
        seen, given = (np.where(MASK[..., None], x, np.float32(fill)) for fill in fills)
        q = quantize(function, params, seen, MASK, start, activations="static", remedies=True)
        results.append(q(given, MASK, start))
    jax.tree.map(np.testing.assert_array_equal, *results)
    y, *last = map(np.asarray, results[1])
    before = np.concatenate([start[0][:, None], y[:, :-1]], 1)
    np.testing.assert_array_equal(y[~MASK], 0 if zeroes else before[~MASK])
    np.testing.assert_array_equal(np.stack(last)[:, -1], np.stack(start)[:, -1])
    np.testing.assert_array_equal(last[0][1], y[1, 2])


@pytest.mark.parametrize("merge_mode", ["concat", "sum", "ave", "mul", None])
def test_bidirectional(quantize, as_function, layers, normal, merge_mode):
    name = "GRU" if merge_mode in ("sum", "mul") else "LSTM"
    layer = layers.Bidirectional(getattr(layers, name)(20, **EVERYTHING), merge_mode)
    q = quantize(*as_function(layer, normal(5, 6, 12), MASK))
    check(q, {name.lower(): 2}, normal(5, 6, 12), MASK)
    check(q, {name.lower(): 2}, normal(2, 3, 12))


@pytest.mark.parametrize("first", ["Embedding", "Masking"])
def test_a_stack_behind_a_layer_that_masks(
    quantize, as_function, keras, layers, normal, rng, first
):
    if first == "Embedding":
        head, x = layers.Embedding(50, 12, mask_zero=True), rng.integers(1, 50, (2, 5, 6)) * MASK
    else:  # A time series often has a single feature.
        head, x = layers.Masking(), normal(2, 5, 6, 1) * MASK[..., None]
    stack = [head, layers.Bidirectional(layers.LSTM(16, **SEQUENCES)), layers.GRU(20)]
    q = quantize(*as_function(keras.Sequential(stack), x[0]))
    check(q, {"lstm": 2, "gru": 1} | ({"look_up": 1} if first == "Embedding" else {}), x[1])


def test_stateful(quantize, as_function, keras, normal):
    layer, x = keras.layers.GRU(20, stateful=True), normal(5, 6, 12)
    weights = as_function(layer, x)[1]

    def function(params, x):
        variables = [*layer.trainable_variables, *layer.states]
        with keras.StatelessScope(list(zip(variables, params, strict=True))) as scope:
            return layer(x), scope.get_current_value(layer.states[0])

    q = quantize(function, [*weights, normal(5, 20) / 2], x)
    check(q, {"gru": 1}, x)
    whole = q(x)[0]
    q.params[-1] = q(x[:, :2])[1]
    np.testing.assert_allclose(q(x[:, 2:])[0], whole, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SimpleRNN", {}),
        ("GRU", {"activation": "relu"}),
        ("LSTM", {"recurrent_activation": "tanh"}),
    ],
)
def test_other_cells_run_step_by_step(quantize, as_function, layers, normal, name, options):
    q = quantize(*as_function(getattr(layers, name)(20, **EVERYTHING, **options), normal(5, 6, 12)))
    assert list(q.int8.values()) == ["dense", "dense"]
    assert 0 < q.error(normal(5, 6, 12)) < 0.05
    args = [normal(5, 6, 12), MASK]
    assert 0 < q.error(*args) < 0.05
    np.testing.assert_allclose(exported(q, args, "b, t, ...")[0], q(*args)[0], atol=1e-5)


def haiku_gru(normal, **options):
    def forward(x):
        start = jnp.full((x.shape[options["time_major"]], 20), 0.3)
        return hk.dynamic_unroll(hk.GRU(20), x, start, **options)

    model = hk.without_apply_rng(hk.transform(forward))
    shapes = jax.eval_shape(model.init, jax.random.key(0), normal(5, 6, 12))
    return model.apply, jax.tree.map(lambda own: normal(*own.shape) / 4, shapes), normal(5, 6, 12)


@pytest.mark.parametrize("time_major", [False, True])
def test_haiku(quantize, normal, time_major):
    q = quantize(*haiku_gru(normal, time_major=time_major, reverse=time_major))
    assert q.int8 == {"gru": "gru"}
    assert q.rows["gru"].reason == "the whole sequence is one call"
    for shape in [(7, 3, 12), (1, 1, 12)]:
        check(q, {"gru": 1}, normal(*shape))


@pytest.fixture(params=["haiku", "keras", "keras with a mask"])
def gru(request, as_function, layers, normal):
    """A function, its parameters, and its arguments."""
    if request.param == "haiku":
        return haiku_gru(normal, time_major=False)
    mask = [MASK] if "mask" in request.param else []
    layer = layers.GRU(20, zero_output_for_mask=True, **EVERYTHING)
    return as_function(layer, normal(5, 6, 12), *mask)


def test_transformations(quantize, gru, normal, tmp_path):
    function, params, *args = gru
    q = quantize(*gru)
    expected = q(*args)

    def assert_same(results):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), results, expected)

    assert_same(q.function(q.params, *args))
    mapped = jax.vmap(lambda *own: q.function(q.params, *own))
    results = jax.jit(mapped)(*(np.stack([own[::-1], own]) for own in args))
    assert_same(jax.tree.map(lambda y: y[1], results))

    # Haiku's own scan needs to know the length.
    assert_same(exported(q, args, "b, ..." if isinstance(params, dict) else "b, t, ..."))

    jaxint8.save(tmp_path / "model", q.function, q.params)
    loaded, loaded_params = jaxint8.load(tmp_path / "model", function)
    assert_same(jax.jit(loaded)(loaded_params, *args))

    got, wanted = (
        jax.jit(jax.grad(lambda x, f=f, p=p: jnp.square(f(p, x, *args[1:])[0]).sum()))(args[0])
        for f, p in ((q.function, q.params), (function, params))
    )
    assert np.linalg.norm(got - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize("reset_after", [False, True])
def test_a_sharded_batch(quantize, as_function, layers, normal, reset_after):
    """Without a mask, and with `reset_after`, Keras projects the inputs before the scan."""
    layer = layers.GRU(20, reset_after=reset_after, zero_output_for_mask=True, **EVERYTHING)
    args = normal(5, 6, 12), None if reset_after else MASK, normal(5, 20) / 2
    function, params, *_ = as_function(layer, *args)
    expected = quantize(function, params, *args)(*args)
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        args = jax.device_put(args, jax.P("data"))
        results = quantize(function, params, *args)(*args)
    jax.tree.map(np.testing.assert_array_equal, results, expected)


def test_matmuls_that_stay_in_float(quantize, gru):
    q = quantize(*gru, rules=[Rule("*:hidden", skip=True)])
    rows = jaxint8.report(q.function).layers
    assert [row.mode for row in rows if row.kind == "gru"] == ["dynamic", "float"]
    check(q, {"gru": 1}, *gru[2:])
    with pytest.warns(UserWarning):
        q = quantize(*gru, tolerance=1e-6)
    assert q.error(*gru[2:]) < 1e-5


def test_a_file_whose_gru_was_saved_as_dense_layers(quantize, gru, tmp_path, monkeypatch):
    def refuse(*_):
        raise NoMatch

    with monkeypatch.context() as patch:
        patch.setattr(interpreter, "recurrence_in", refuse)
        q = quantize(*gru)
        jaxint8.save(tmp_path / "model", q.function, q.params)
    q.function, q.params = jaxint8.load(tmp_path / "model", gru[0])
    assert set(q.int8.values()) == {"dense"}
    assert 0 < q.error(*gru[2:]) < 0.03
