"""How models are put together: methods, containers, sharing, subclasses and other collections."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict, freeze


class Coder:
    def encode(self, x):
        return self.named["last"](self.listed[1](jnp.tanh(self.listed[0](x))))

    def decode(self, x):
        return self.spare(self.listed[0](x))


class LinenCoder(nn.Module):
    def setup(self):
        self.listed, self.named = [nn.Dense(16), nn.Dense(16)], {"last": nn.Dense(16)}
        self.spare = nn.Dense(16)

    encode, decode = Coder.encode, Coder.decode

    def __call__(self, x):
        return self.decode(self.encode(x))


class NnxCoder(Coder, nnx.Module):
    def __init__(self, rngs):
        first, second, last, self.spare = (nnx.Linear(16, 16, rngs=rngs) for _ in range(4))
        self.listed, self.named = nnx.List([first, second]), nnx.Dict({"last": last})


def test_containers_and_a_method_that_calibration_did_not_run(api, build, rngs, x):
    model = build(LinenCoder() if api == "linen" else NnxCoder(rngs), x)
    joint = "_" if api == "linen" else "/"
    names = [f"listed{joint}0", f"listed{joint}1", f"named{joint}last"]
    quantized = model.check(x, method="encode", int8=names, calls=["dense"] * 3)
    (reason,) = quantized.reasons.values()
    assert "did not run it" in reason
    assert quantized.calls(x, method="decode") == ["dense"]
    assert 0 < quantized.error(model, x, method="decode") < 0.05


def test_linen_methods_can_be_named_in_every_way(build, x):
    model = build(LinenCoder(), x)
    quantized = model.quantize(x, method=LinenCoder.encode)
    module, variables = quantized.module, quantized.variables
    assert quantized.calls(x, method="encode") == ["dense"] * 3
    for got in (
        module.apply(variables, x, method=LinenCoder.encode),
        module.apply(variables, x, method=module.encode),
        module.apply(variables, x, method=lambda module, x: module.encode(x)),
        module.bind(variables).encode(x),
        jax.jit(lambda x: module.apply(variables, x, method="encode"))(x),
    ):
        np.testing.assert_allclose(got, quantized(x, method="encode"), atol=1e-6)
    # A bound model reaches its submodules and fields, as in Flax.
    bound = module.bind(variables)
    np.testing.assert_allclose(bound.spare(bound.listed[0](x)), bound.decode(x), atol=1e-6)
    assert bound.spare.features == 16


def test_shared_modules_stay_shared(api, build, rngs, x):
    if api == "linen":
        layer = nn.Dense(16)
        model, name = nn.Sequential([layer, jnp.tanh, layer]), "layers_0"
    else:
        layer = nnx.Linear(16, 16, rngs=rngs)
        model, name = nnx.Sequential(layer, jnp.tanh, layer), "layers/0"
    quantized = build(model, x).check(x, int8=[name], calls=["dense"] * 2)
    if api == "linen":
        assert list(quantized.variables["params"]) == [name]
    else:
        assert quantized.module.layers[0] is quantized.module.layers[2]


def test_a_subclass_keeps_its_own_methods(api, build, rngs, x):
    class Policy(nn.Dense if api == "linen" else nnx.Linear):
        def log_prob(self, x):  # QuantDense has a method of this name too.
            return jax.nn.log_softmax(self(x))

    model = build(Policy(16) if api == "linen" else Policy(16, 16, rngs=rngs), x)
    quantized = model.check(x, int8=["(model)"], calls=["dense"])
    assert 0 < quantized.error(model, x, method="log_prob") < 0.05


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_linen_batch_stats_dropout_and_frozen_dicts(build, x):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            x = nn.BatchNorm(not train, epsilon=1.0)(nn.Dense(16, name="dense")(x))
            self.sow("intermediates", "normalized", x)
            return nn.Dropout(0.5, deterministic=not train)(x)

    model = build(Model(), x)
    model.variables = freeze(model.variables)
    quantized = model.check(x, int8=["dense"], calls=["dense"])
    assert isinstance(quantized.variables, FrozenDict)
    training = {
        "train": True,
        "rngs": {"dropout": jax.random.key(1)},
        "mutable": ["batch_stats", "intermediates"],
    }
    assert 0 < quantized.error(model, x, **training) < 0.05
    assert 0 < model.quantize(data=[{"x": x} | training]).error(model, x, **training) < 0.05


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_nnx_batch_stats_and_dropout(build, rngs, x):
    layers = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
    model = build(nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs)))
    quantized = model.check(x, int8=["layers/0"], calls=["dense"])
    for module in (model.module, quantized.module):  # Calibration moved neither model's state.
        assert not module.layers[1].mean[...].any()
        assert module.layers[2].rngs.count[...] == 0
    nnx.jit(lambda module: module(x))(quantized.module)
    assert quantized.module.layers[1].mean[...].any()
    assert not model.module.layers[1].mean[...].any()


@pytest.fixture
def small(api, build, rngs, x):
    if api == "linen":
        return build(nn.Sequential([nn.RNN(nn.LSTMCell(16)), nn.Dense(16)]), x)
    rnn = nnx.RNN(nnx.LSTMCell(16, 16, rngs=rngs))
    return build(nnx.Sequential(rnn, nnx.Linear(16, 16, rngs=rngs)))


def test_the_original_is_unchanged_and_its_weights_are_dropped(small, x):
    structure, before = jax.tree.structure(small.state), small(x)
    quantized = small.quantize(x)
    assert quantized.calls(x) == ["recurrence", "dense"]
    assert jax.tree.structure(small.state) == structure
    assert small.calls(x) == []
    np.testing.assert_array_equal(small(x), before)
    assert all(leaf.dtype == np.int8 for leaf in jax.tree.leaves(quantized.state) if leaf.size > 64)
    with pytest.raises(ValueError, match="already quantized"):
        quantized.quantize(x)


@pytest.mark.slow
def test_vmap_and_input_gradients(small, x):
    quantized = small.quantize(x)
    assert quantized.calls(x) == ["recurrence", "dense"]
    np.testing.assert_allclose(jax.vmap(quantized)(x), quantized(x), atol=1e-6)
    got, expected = (jax.grad(lambda x, m=m: m(x).sum())(x) for m in (quantized, small))
    assert np.linalg.norm(got - expected) < 0.05 * np.linalg.norm(expected)


def test_the_wrong_input_width_is_a_clear_error(small, x):
    quantized = small.quantize(x)
    with pytest.raises(ValueError, match=r"[Ll]ayer 'layers.0/cell'.* 16 .*\(3, 5, 12\)"):
        quantized(x[..., :12])


def test_the_wrong_variables_are_a_clear_error(build, x):
    model = build(nn.Sequential([nn.Dense(16)]), x)
    quantized = model.quantize(x)
    other = build(nn.Sequential([nn.Dense(200)]), x).quantize(x)
    apply = quantized.module.apply
    with pytest.raises(ValueError, match=r"'layers_0'.*\(3, 5, 12\)"):
        apply(quantized.variables, x[..., :12])
    for variables in (model.variables, {"params": {}}, quantized.variables["params"]):
        with pytest.raises(ValueError, match="'layers_0' has no quantized weights"):
            apply(variables, x)
    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), quantized.variables)
    for variables in (other.variables, cast):
        with pytest.raises(ValueError, match=r"'layers_0'.*not a packed"):
            apply(variables, x)
