"""Layers inside linen's lifted transformations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

SHARED = {"variable_broadcast": "params", "split_rngs": {"params": False}}
STACKED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


def compact(function):
    """A module whose call is `function(module, *inputs)`."""
    return type("Model", (nn.Module,), {"__call__": nn.compact(function)})()


class Block(nn.Module):
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x, _=None):
        x = x + jnp.tanh(nn.Dense(16, kernel_init=self.kernel_init, name="up")(x))
        return x + nn.Dense(16, name="down")(x), None


@pytest.mark.slow
def test_a_greedy_decoder(build, x, check_guarded):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, state, _):
            carry, token = state
            carry, y = nn.LSTMCell(16, name="cell")(carry, nn.Embed(24, 16)(token))
            logits = nn.Dense(24, name="head")(y)
            # A clear winner, so that rounding cannot change the path.
            winner = (logits + 9 * jax.nn.one_hot(token + 1, 24)).argmax(-1)
            return (carry, winner), logits

    def decode(_, h):
        state = ((h, h), jnp.zeros(len(h), np.int32))
        return nn.scan(Step, length=4, **SHARED)(name="step")(state, None)[1]

    h = np.tanh(x[0])
    model = build(compact(decode), h)
    calls = ["lookup in a loop", "recurrence in a loop", "dense in a loop"]
    layers = ["step/Embed_0", "step/cell", "step/head"]
    check_guarded(model, model.check(h, int8=layers, calls=calls), h)


def test_a_scanned_cell_class(build, x):
    def run(_, x):
        return nn.scan(nn.GRUCell, in_axes=1, out_axes=1, **SHARED)(16, name="cell")(x[:, 0], x)

    build(compact(run), x).check(x, int8=["cell"], calls=["recurrence in a loop"])


def test_while_loop_and_cond(build, x):
    class Model(nn.Module):
        def setup(self):
            self.body, self.branch = nn.Dense(16), nn.Dense(16)

        def __call__(self, x):
            if self.is_initializing():
                return self.branch(self.body(x))
            _, x = nn.while_loop(
                lambda _, state: state[0] < 2,
                lambda module, state: (state[0] + 1, jnp.tanh(module.body(state[1]))),
                self,
                (0, x),
            )
            return nn.cond(x.max() > 0, lambda m, x: m.branch(x), lambda _, x: x, self, x)

    build(Model(), x).check(x, int8=["body", "branch"], calls=["dense in a loop", "dense"])


def test_a_scan_over_rematerialized_partitioned_layers(build, x, check_guarded):
    def run(_, x):
        metadata = {nn.PARTITION_NAME: "layers"}
        stack = nn.scan(nn.remat(Block), length=3, metadata_params=metadata, **STACKED)
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return stack(init, name="stack")(x, None)[0]

    model = build(compact(run), x)
    assert isinstance(model.variables["params"]["stack"]["up"]["kernel"], nn.Partitioned)
    quantized = model.check(x, int8=["stack/up", "stack/down"], calls=["dense in a loop"] * 2)
    assert check_guarded(model, quantized, x).int8


def test_nested_scans_over_layers(build, x):
    def run(_, x):
        return nn.remat_scan(nn.Dense, lengths=(2, 2))(16, name="stack")(x)

    build(compact(run), x).check(x, int8=["stack"], calls=["dense in a loop"])


def test_a_scan_over_rnns(build, x):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.RNN(nn.GRUCell(16, name="cell"))(x), None

    model = compact(lambda _, x: nn.scan(Layer, length=2, **STACKED)(name="stack")(x, None)[0])
    build(model, x).check(x, int8=["stack/cell"], calls=["recurrence in a loop"])


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.slow
def test_a_vmap_over_layers(build, x, check_guarded, guarded):
    model = build(compact(lambda _, x: nn.vmap(Block, **STACKED)(name="stack")(x)[0]), x)
    quantized = model.check(x, int8=["stack/up", "stack/down"], calls=["dense in a loop"] * 2)
    if guarded:
        check_guarded(model, quantized, x)


def test_a_vmap_around_a_scan_over_layers(build, x):
    stack = nn.vmap(nn.scan(Block, length=2, **STACKED), **STACKED)
    model = build(compact(lambda _, x: stack(name="stack")(x, None)[0]), x)
    model.check(x, int8=["stack/up", "stack/down"], calls=["dense in a loop"] * 2)


def test_a_vmap_over_inputs(build, x):
    shared = {"variable_axes": {"params": None}, "split_rngs": {"params": False}}
    model = compact(lambda _, x: nn.vmap(nn.Dense, **shared)(16, name="dense")(x))
    build(model, x).check(x, int8=["dense"], calls=["dense"])


def test_remat_of_the_layers_themselves(build, x, check_guarded):
    def run(_, x):
        x = nn.remat(nn.RNN)(nn.GRUCell(16, name="cell"))(x)
        return nn.remat(nn.Dense)(16, name="dense")(x)

    model = build(compact(run), x)
    quantized = model.check(x, int8=["cell", "dense"], calls=["recurrence", "dense"])
    check_guarded(model, quantized, x)


@pytest.mark.parametrize("traced_before", [True, False])
def test_nn_jit_keeps_the_float_and_int8_models_apart(build, x, traced_before):
    jitted = nn.jit(Block)
    model = build(compact(lambda _, x: jitted(name="block")(x)[0]), x)
    plain = build(compact(lambda _, x: Block(name="block")(x)[0]), x)
    plain.variables = model.variables
    if traced_before:
        assert model.error(plain, x) < 1e-6
    for _ in range(2):
        quantized = model.check(x, int8=["block/up", "block/down"], calls=["dense"] * 2)
    assert model.calls(x) == []
    assert model.error(plain, x) < 1e-6
    with pytest.raises(ValueError, match="no quantized weights"):
        quantized.module.apply(model.variables, x)
