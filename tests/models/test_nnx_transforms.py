"""Layers inside NNX's transformations, and quantized models passed through them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        x = x + jnp.tanh(self.up(x))
        return x + self.down(x)


class Scanned(nnx.Module):
    def __init__(self, make):
        self.stack = nnx.vmap(lambda key: make(nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 3)
        )

    def __call__(self, x):
        step = nnx.remat(lambda x, layer: layer(x))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)


@pytest.mark.slow
def test_a_greedy_decoder(build, rngs, x, check_guarded):
    class Decoder(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(24, 16, rngs=rngs)
            self.cell, self.head = nnx.GRUCell(16, 16, rngs=rngs), nnx.Linear(16, 24, rngs=rngs)

        def __call__(self, h):
            @nnx.scan(in_axes=(None, nnx.Carry), length=4)
            def step(model, state):
                h, y = model.cell(state[0], model.embed(state[1]))
                logits = model.head(y)
                # A clear winner, so that rounding cannot change the path.
                return (h, (logits + 9 * jax.nn.one_hot(state[1] + 1, 24)).argmax(-1)), logits

            return step(self, (h, jnp.zeros(len(h), np.int32)))[1]

    model, h = build(Decoder()), np.tanh(x[0])
    calls = ["lookup in a loop", "recurrence in a loop", "dense in a loop"]
    check_guarded(model, model.check(h, int8=["embed", "cell", "head"], calls=calls), h)


def test_while_loop(build, rngs, x):
    class Model(Block):
        def __call__(self, x):
            def body(state):
                model, count, x = state
                return model, count + 1, jnp.tanh(model.up(x))

            return self.down(nnx.while_loop(lambda state: state[1] < 2, body, (self, 0, x))[2])

    build(Model(rngs)).check(x, int8=["up", "down"], calls=["dense in a loop", "dense"])


@pytest.mark.slow
def test_a_scan_over_rematerialized_layers(build, x, check_guarded):
    model = build(Scanned(Block))
    quantized = model.check(x, int8=["stack/up", "stack/down"], calls=["dense in a loop"] * 2)
    assert check_guarded(model, quantized, x).int8


def test_a_scan_over_rnns(build, x):
    model = build(Scanned(lambda rngs: nnx.RNN(nnx.GRUCell(16, 16, rngs=rngs), rngs=rngs)))
    model.check(x, int8=["stack/cell"], calls=["recurrence in a loop"])


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.slow
def test_a_vmap_over_layers(build, x, check_guarded, guarded):
    class Mapped(Scanned):
        def __call__(self, x):
            return nnx.vmap(lambda layer, x: layer(x))(self.stack, x)

    model = build(Mapped(Block))
    quantized = model.check(x, int8=["stack/up", "stack/down"], calls=["dense in a loop"] * 2)
    if guarded:
        check_guarded(model, quantized, x)


def test_partitioned_parameters(build, rngs, x):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    with jax.set_mesh(jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))):
        model = build(nnx.Linear(16, 16, kernel_init=init, rngs=rngs))
        model.check(x, int8=["(model)"], calls=["dense"])


def test_the_result_is_an_ordinary_nnx_model(build, rngs, x):
    rnn = nnx.Bidirectional(*(nnx.RNN(nnx.GRUCell(16, 8, rngs=rngs)) for _ in range(2)))
    quantized = build(nnx.Sequential(rnn, nnx.Linear(16, 16, rngs=rngs))).quantize(x)
    assert quantized.calls(x) == ["recurrence", "recurrence", "dense"]
    module, expected = quantized.module, quantized(x)
    graph, state = nnx.split(module)
    nnx.replace_by_pure_dict(state, nnx.to_pure_dict(state))
    module.eval()
    for got in (
        module(x),
        nnx.jit(lambda module, x: module(x))(module, x),
        jax.jit(lambda state, x: nnx.merge(graph, state)(x))(state, x),
        jax.jit(lambda x: module(x))(x),
        nnx.clone(module)(x),
    ):
        np.testing.assert_allclose(got, expected, atol=1e-6)
    assert "QuantDense" in repr(module)


def test_layers_that_share_a_kernel(build, rngs, x):
    block = Block(rngs)
    block.down.kernel = block.up.kernel
    build(block).check(x, int8=["up", "down"], calls=["dense"] * 2)
