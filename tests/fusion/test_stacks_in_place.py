"""Stacked weights and caches are read and updated where they lie, however the loop is written."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8
from jaxint8._fusion.rules import rewrite
from jaxint8._fusion.updates import in_place
from jaxint8._graph.graph import Graph

LAYERS, SLOTS, WIDTH = 4, 512, 64


def layer(w, x, cache, at, write):
    new = (x @ w["new"])[:, None]
    cache = write(cache, new, at)
    scores = jnp.where(jnp.arange(SLOTS) <= at, jnp.einsum("bd,bsd->bs", x, cache) / 8, -1e30)
    return x + jnp.einsum("bs,bsd->bd", jax.nn.softmax(scores), cache) @ w["out"], cache


def slice_write(cache, new, at):
    return jax.lax.dynamic_update_slice_in_dim(cache, new, at, 1)


def scatter_write(cache, new, at):
    return cache.at[:, at].set(new[:, 0])


def of_layer(weights, i):
    return jax.tree.map(lambda w: w[i], weights)


def scanned(step, weights, x, cache, **options):
    return jax.lax.scan(lambda x, own: step(own[0], x, own[1]), x, (weights, cache), **options)


def on_another_axis(step, weights, x, cache):
    x, cache = scanned(jax.checkpoint(step), weights, x, cache.swapaxes(0, 1))
    return x, cache.swapaxes(0, 1)


def nested(step, weights, x, cache):
    blocks, caches = jax.tree.map(lambda own: own.reshape(2, 2, *own.shape[1:]), (weights, cache))
    x, caches = scanned(functools.partial(scanned, step, reverse=True), blocks, x, caches)
    return x, caches.reshape(cache.shape)


def counted(step, weights, x, cache):
    def body(i, carry):
        x, own = step(of_layer(weights, i), carry[0], carry[1][i])
        return x, carry[1].at[i].set(own)

    return jax.lax.fori_loop(0, LAYERS, body, (x, cache))


def stacked_again(step, weights, x, cache):
    updated = []
    for i in range(LAYERS):
        x, own = step(of_layer(weights, i), x, cache[i])
        updated.append(own)
    return x, jnp.stack(updated)


LOOPS = {
    "scan": (scanned, slice_write),
    "reverse": (functools.partial(scanned, reverse=True, unroll=2), scatter_write),
    "axis 1": (on_another_axis, slice_write),
    "nested": (nested, slice_write),
    "fori_loop": (counted, slice_write),
    "stacked again": (stacked_again, scatter_write),
}


def temporaries(function, *args, donated=()):
    compiled = jax.jit(function, donate_argnums=donated).lower(*args).compile()
    return compiled, compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", LOOPS)
def test_a_decoder_copies_nothing(name, normal, monkeypatch):
    loop, write = LOOPS[name]

    def model(weights, x, cache, at):
        return loop(lambda w, x, own: layer(w, x, own, at, write), weights, x, cache)

    weights = {key: normal(LAYERS, WIDTH, WIDTH) / 8 for key in ("new", "out")}
    cache = normal(LAYERS, 2, SLOTS, WIDTH)
    args = normal(2, WIDTH), cache.swapaxes(0, 1) if name == "axis 1" else cache, np.int32(5)
    shapes = tuple(jax.ShapeDtypeStruct(own.shape, own.dtype) for own in args)
    function, params = jaxint8.quantize(model, weights, data=[shapes])
    compiled, size = temporaries(function, params, *args, donated=2)
    assert size < WIDTH * WIDTH  # The bytes of one layer's smallest matrix.
    assert jaxint8.report(function).left_to_xla == ()
    monkeypatch.setenv("JAXINT8_FUSION", "0")
    expected = jax.jit(lambda *args: function(*args))(params, *args)
    for actual, wanted in zip(compiled(params, *jax.device_put(args)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=0.02)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(256)(nn.gelu(nn.LayerNorm()(x))), None


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_flax_scans_copy_no_weights(library, normal):
    x, shapes = normal(1, 256), [jax.ShapeDtypeStruct((1, 256), np.float32)]
    if library == "linen":
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        model = nn.scan(nn.remat(Block), length=LAYERS, **axes)()
        variables = jax.jit(model.init)(jax.random.key(0), x, None)
        qmodel, state = jaxint8.quantize(model, variables, data=[(*shapes, None)])
        expected = model.apply(variables, x, None)[0]

        def call(state, x):
            return qmodel.apply(state, x, None)[0]
    else:

        class Stack(nnx.Module):
            def __init__(self):
                keys = jax.random.split(jax.random.key(0), LAYERS)
                self.layers = nnx.vmap(lambda k: nnx.Linear(256, 256, rngs=nnx.Rngs(k)))(keys)

            def __call__(self, x):
                step = nnx.scan(
                    lambda x, own: x + own(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
                )
                return step(x, self.layers)

        expected = (model := Stack())(x)
        graph, state = nnx.split(jaxint8.quantize(model, data=shapes))

        def call(state, x):
            return nnx.merge(graph, state)(x)

    compiled, size = temporaries(call, state, x)
    assert size < 256 * 256 // 4
    assert np.linalg.norm(compiled(state, x) - expected) < 0.05 * np.linalg.norm(expected)


def test_what_every_layer_shares_is_computed_before_the_scan(normal):
    def model(weights, x, angles):
        return jax.lax.scan(lambda x, w: ((x @ w) * jnp.cumsum(angles), None), x, weights)[0]

    shapes = jax.ShapeDtypeStruct((8, 64), np.float32), jax.ShapeDtypeStruct((64,), np.float32)
    function, params = jaxint8.quantize(model, normal(LAYERS, 64, 64), data=[shapes])
    text = jax.jit(function).lower(params, *shapes).compile().as_text()
    assert "reduce-window(" in text and "while/body/jit(cumsum)" not in text


def edited_program(rng):
    """Takes slices of a stack, updates and reads them in any order, and puts some of them back."""
    moves = rng.integers(0, 1000, (rng.integers(3, 12), 4))

    def program(stack, i, at):
        slices, seen = [(stack[n], n) for n in range(3)], 0.0
        for kind, which, how, number in moves:
            own, place = slices[which % len(slices)]
            new = jnp.full((1, 2), seen + number)
            if kind % 7 < 2:
                written = (
                    slice_write(own[None], new[None], at)[0] if how % 2 else own.at[at].set(new[0])
                )
                slices[which % len(slices)] = written, place
            elif kind % 7 == 2:
                seen += own.sum() / 100
            elif kind % 7 == 3:
                place = [0, 1, 2, i][how % 4]
                slices.append((stack[place], place))
            elif kind % 7 == 4:
                place = place if how % 5 else 1
                stack = stack.at[place].set(own)
            elif kind % 7 == 5:
                stack = jax.lax.dynamic_update_index_in_dim(stack, own, place, 0)
            else:
                order = [0, 1, 2] if how % 4 else [1, 0, 2]
                stack = jnp.concatenate([slices[n][0][None] for n in order])
        return stack, seen

    return program


def test_random_updates_keep_their_meaning(rng, normal):
    stack, changed = normal(3, 4, 2), 0
    for _ in range(40):
        program = edited_program(rng)
        edited = in_place(Graph(jax.make_jaxpr(program)(stack, 0, 0)), {})
        changed += any(edited.stacks.values())
        for i, at in [(1, 2), (-1, -1), (5, 9)] if edited.stacks else []:
            args = jnp.asarray(stack), jnp.int32(i), jnp.int32(at)
            for actual, expected in zip(edited.run(*args), program(*args), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert changed >= 3


def test_a_cache_whose_old_contents_are_read_stays_out_of_the_carry(normal):
    """In the carry, XLA would copy all the layers' caches in each step."""

    def model(x, cache):
        def step(x, own):
            return x + x @ own, own.at[0].set(x)

        return jax.lax.scan(step, x, cache)

    args = normal(4), normal(3, 4, 4)
    rewritten = rewrite(jax.make_jaxpr(model)(*args), jaxint8.info().backend)
    (scan,) = (node for node in rewritten.graph.nodes if node.name == "scan")
    assert [own.shape for own in scan.inner[0].results if own.shape] == [(4,), (4, 4)]
    for actual, expected in zip(rewritten.run(*args), model(*args), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_layers_share_equal_tables_of_angles(check, normal):
    def model(x, at):
        for base in (100.0, 100.0, 7.0):
            x = x * jnp.cos(at * base ** -jnp.linspace(0, 1, 8))
        return x

    assert check(model, normal(4, 8), np.float32(3)) == {"hold": 2}
