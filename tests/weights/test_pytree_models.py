"""Callable pytrees that go in and come out alone, against the float model."""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxint8

KEY = jax.random.key(0)
QUICK = {"tolerance": None, "remedies": False}
X = np.random.default_rng(0).standard_normal((24, 32), np.float32)


class Net(eqx.Module):
    body: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self):
        self.body = eqx.nn.MLP(32, 48, 64, 1, jax.nn.gelu, jax.nn.gelu, key=KEY)
        self.dropout, self.head = eqx.nn.Dropout(0.5), eqx.nn.Linear(48, 16, key=KEY)

    def encode(self, x):
        return self.dropout(self.body(x))

    def __call__(self, x):
        return self.head(self.encode(x))


def batched(net, x):
    return jax.vmap(net)(x)


@pytest.fixture(scope="module")
def net():
    return eqx.nn.inference_mode(Net())


@pytest.fixture(scope="module")
def qnet(net):
    return jaxint8.quantize(net, data=X, method=lambda net, x: jax.vmap(net)(x), **QUICK)


@pytest.fixture
def is_close(relative_error):
    return lambda got, expected, most=0.03: 0 < relative_error(got, expected) < most


def test_every_way_to_call_it(net, qnet, normal, is_close):
    x = normal(5, 32)
    for run in (jax.jit(batched), eqx.filter_jit(batched)):
        assert is_close(run(qnet, x), batched(net, x))
    for run in (jax.jit(qnet), eqx.filter_jit(qnet), qnet):
        assert is_close(run(x[0]), net(x[0]))


def test_it_is_one_node_of_arrays_and_one_fused_call(qnet, int8_calls, needs_the_kernels):
    leaves, structure = jax.tree.flatten(qnet)
    assert structure.num_nodes == len(leaves) + 1
    assert all(isinstance(leaf, jax.Array) for leaf in leaves)
    assert int8_calls(batched, qnet, X) == int8_calls(qnet, X[0]) == ["program"]


def test_methods_sub_modules_and_attributes(net, qnet, is_close):
    for part in (lambda m: m.encode, lambda m: m.body, lambda m: m.body.layers[0]):
        assert is_close(jax.jit(batched)(part(qnet), X), batched(part(net), X))
    assert (qnet.dropout.p, qnet.head.out_features, qnet.head.weight.shape) == (0.5, 16, (16, 48))
    assert not hasattr(qnet, "tail")
    with pytest.raises(AttributeError, match="immutable"):
        qnet.head = net.head


def test_copies_share_one_compiled_program(net, qnet, tmp_path):
    jaxint8.save(tmp_path / "net", qnet)
    traces = []
    run = jax.jit(lambda model: traces.append(1) or batched(model, X))
    expected = run(qnet)
    for copy in (pickle.loads(pickle.dumps(qnet)), jax.tree.map(np.asarray, qnet)):
        np.testing.assert_array_equal(run(jax.device_put(copy)), expected)
    assert len(traces) == 1
    # The second definition has dropout on, and the file turns it off.
    for definition in (net, eqx.filter_eval_shape(Net)):
        loaded = jaxint8.load(tmp_path / "net", definition)
        np.testing.assert_array_equal(run(loaded), expected)
        assert jaxint8.report(loaded).layers == jaxint8.report(qnet).layers
    with pytest.raises(ValueError, match=r"another model.*absent.*saved from a Net"):
        jaxint8.load(tmp_path / "net", net.body)


def test_models_that_differ_in_a_plain_leaf_do_not_share_a_program(from_shapes):
    @struct.dataclass
    class Scaled:
        w: jax.Array
        scale: float

        def project(self, x):
            return x @ self.w * self.scale

        __call__ = project

    run = jax.jit(lambda model: model.project(X))
    once, twice = (run(from_shapes(Scaled(X.T, scale), (X,))) for scale in (1.0, 2.0))
    np.testing.assert_allclose(twice, 2 * once, rtol=1e-6)


def test_gradients_and_edits(net, qnet, is_close):
    def loss(pair):
        return jnp.square(batched(*pair)).sum()

    gradient = eqx.filter_jit(eqx.filter_grad(loss))
    (got, got_x), (expected, expected_x) = gradient((qnet, X)), gradient((net, X))
    assert is_close(got_x, expected_x)
    assert is_close(got.body.layers[0].bias, expected.body.layers[0].bias)
    shifted = eqx.tree_at(lambda model: model.head.bias, qnet, replace_fn=lambda bias: bias + 1)
    run = jax.jit(batched)
    np.testing.assert_allclose(run(shifted, X), run(qnet, X) + 1, atol=1e-6)


def test_as_a_field_of_a_larger_model(net, qnet, is_close, tmp_path):
    whole, qwhole = (
        eqx.nn.Sequential([eqx.nn.Lambda(own), eqx.nn.Linear(16, 8, key=KEY)])
        for own in (net, qnet)
    )
    assert is_close(eqx.filter_jit(batched)(qwhole, X), batched(whole, X))
    for mixed in (qwhole, qnet.body):
        with pytest.raises(TypeError, match="only a part"):
            jaxint8.save(tmp_path / "net", mixed)


def test_calibration_rules_and_int4(net, is_close):
    calibration = jaxint8.calibrate(net, data=X, method=batched)
    rules = [jaxint8.Rule("body/layers/0/*", skip=True)]
    qnet = jaxint8.quantize(net, calibration=calibration, weights="int4", rules=rules, **QUICK)
    rows = {row.name: row for row in jaxint8.report(qnet).layers}
    assert rows["body/layers/0/weight"].mode == "float"
    assert rows["body/layers/1/weight"].weights == "int4"
    assert is_close(jax.jit(batched)(qnet, X), batched(net, X), 0.2)


@pytest.mark.parametrize("method", [lambda net: "encode", lambda net: net.encode])
def test_a_method_is_calibrated_and_saved_by_name(net, is_close, tmp_path, method):
    qnet = jaxint8.quantize(net, data=X[0], method=method(net), **QUICK)
    jaxint8.save(tmp_path / "net", qnet)
    loaded = jaxint8.load(tmp_path / "net", net)
    assert is_close(jax.jit(loaded.encode)(X[1]), net.encode(X[1]))
    np.testing.assert_array_equal(loaded.head.weight, net.head.weight)


@pytest.mark.slow
def test_compare_runs_the_function_that_was_calibrated(net, qnet, relative_error):
    error = relative_error(jax.jit(batched)(qnet, X), batched(net, X))
    assert 0.9 * error < jaxint8.compare(net, qnet, data=X).output_error < 0.03


def test_state(is_close, int8_calls):
    class Summing(eqx.Module):
        linear: eqx.nn.Linear
        total: eqx.nn.StateIndex

        def __call__(self, x, state):
            total = state.get(self.total) + self.linear(x)
            return total, state.set(self.total, total)

    def make():
        total = eqx.nn.StateIndex(jnp.zeros(16))
        return eqx.nn.make_with_state(Summing)(eqx.nn.Linear(32, 16, key=KEY), total)

    def twice(net, state):
        return net(X[1], net(X[0], state)[1])[0]

    net, state = make()
    qnet = jaxint8.quantize(net, data=[(x, state) for x in X[:3]], **QUICK)
    assert is_close(jax.jit(twice)(qnet, state), twice(*make()))
    assert is_close(twice(qnet, state), twice(*make()))
    assert len(int8_calls(qnet, X[0], make()[1])) == (jaxint8.info().backend != "xla")


def test_a_callable_pytree_that_is_given_parameters_is_a_function(is_close, tmp_path):
    function = jax.tree_util.Partial(lambda shift, w, x: x @ w + shift, jnp.ones(24))
    jaxint8.save(tmp_path / "f", *jaxint8.quantize(function, X.T, data=X, **QUICK))
    for like in (None, X.T):
        loaded, w = jaxint8.load(tmp_path / "f", function, like=like)
        assert is_close(jax.jit(loaded)(w, X), function(X.T, X))
    with pytest.raises(ValueError, match="method is for"):
        jaxint8.quantize(function, X.T, data=X, method=batched)


def test_mistakes(net, qnet):
    with pytest.raises(ValueError, match=r"method=lambda net, x: jax.vmap\(net\)\(x\)"):
        jaxint8.quantize(net, data=X)
    with pytest.raises(ValueError, match="already quantized"):
        jaxint8.quantize(qnet, data=X, method=batched)
    with pytest.raises(ValueError, match="has no method 'decode'"):
        jaxint8.quantize(net, data=X, method="decode")
    with pytest.raises(TypeError, match="not a quantized model"):
        jaxint8.report(net)
    with pytest.raises(TypeError, match="Pass those next"):
        jaxint8.quantize(lambda x: net(x), data=X)


def test_a_stored_file_opens():
    folder = Path(__file__).parents[1] / "files" / "version3"
    loaded = jaxint8.load(folder / "equinox.safetensors", eqx.nn.MLP(32, 8, 16, 1, key=KEY))
    outputs = batched(loaded, np.linspace(-2, 2, 128, dtype="f").reshape(4, 32))
    np.testing.assert_allclose(outputs, np.load(folder / "equinox_outputs.npy"), atol=2e-3)
