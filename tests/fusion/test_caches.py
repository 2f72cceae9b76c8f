"""Decoding: attention reads a cache where it lies, however the user writes and keeps it."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8

S, G, D = 200, 2, 24
update = jax.lax.dynamic_update_slice_in_dim


def attend(q, k, v, at):
    seen = jnp.arange(k.shape[1]) <= at + jnp.arange(q.shape[1])[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=seen)


def plain(cache, q, new, at):
    cache = [update(old, new, at, 1) for old in cache]
    return attend(q, *cache, at), cache


def flat(cache, q, new, at):
    cache = [update(old, new.reshape(len(new), -1, G * D), at, 1) for old in cache]
    return attend(q, *(own.reshape(-1, S, G, D) for own in cache), at), cache


def heads_first(cache, q, new, at):
    cache = [update(old, new.swapaxes(1, 2), at, 2) for old in cache]
    k, v = (jnp.repeat(own, 2, 1) for own in cache)
    hidden = jnp.where(jnp.arange(S) <= at, 0, -1e9)
    return jax.nn.softmax(q.swapaxes(1, 2) @ k.swapaxes(2, 3) / 5 + hidden) @ v, cache


def stacked_and_cut(cache, q, new, at):
    cache = [old.at[1, :, at].set(new[:, 0]) for old in cache]
    return attend(q, *(own[1, :, :150] for own in cache), at), cache


def layers_in_a_loop(cache, q, new, at):
    def layer(number, carry):
        cache = [
            jax.lax.dynamic_update_slice(old, new[None], (number, 0, at, 0, 0)) for old in carry[1]
        ]
        return attend(carry[0], *(own[number] for own in cache), at), cache

    return jax.lax.fori_loop(0, 3, layer, (q, cache))


def each_row_at_its_own_place(cache, q, new, at):
    places = at - 70 * jnp.arange(len(q))
    cache = [old.at[jnp.arange(len(q)), places].set(new[:, 0]) for old in cache]
    return jax.nn.dot_product_attention(q, *cache, key_value_seq_lengths=places + 1), cache


STEPS = {
    plain: (1, S, G, D),
    flat: (2, S, G * D),
    heads_first: (1, G, S, D),
    stacked_and_cut: (3, 2, S, G, D),
    layers_in_a_loop: (3, 2, S, G, D),
    each_row_at_its_own_place: (2, S, G, D),
}


def copies(compiled, size):
    """The instructions that write so many floats anywhere but into their operand."""
    found = re.findall(r"%(\S+) = f32\[([\d,]+)\]\S* (?:copy|fusion)\(", compiled.as_text())
    large = (name for name, shape in found if math.prod(map(int, shape.split(","))) >= size)
    return [name for name in large if not re.search("update-slice|scatter", name)]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
def test_a_donated_cache_is_never_copied(check, normal, step):
    shape = STEPS[step]
    rows = shape[len(shape) == 5]
    args = list(normal(2, *shape)), normal(rows, 1, 2 * G, D), normal(rows, 1, G, D), 130
    assert check(step, *args) == {"attention": 1}
    compiled = jax.jit(jaxint8.fuse(step), donate_argnums=0).lower(*args).compile()
    assert copies(compiled, 150 * G * D) == []


@pytest.mark.parametrize("queries", [1, 5, 40])
def test_unused_slots_may_hold_anything(normal, queries):
    cache, q, new = normal(2, 1, S, G, D), normal(1, queries, 2 * G, D), normal(1, queries, G, D)
    # On a copy, since JAX may still be reading it when it is overwritten.
    expected = jax.jit(plain)(list(cache.copy()), q, new, 70)[0]
    cache[:, :, 70:] = np.nan
    actual = jax.jit(jaxint8.fuse(plain))(list(cache), q, new, 70)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_row_that_sees_nothing_gets_what_it_did(check, normal):
    args = list(normal(2, 2, S, G, D)), normal(2, 1, 2 * G, D), normal(2, 1, G, D), 69
    assert check(each_row_at_its_own_place, *args) == {"attention": 1}


def test_linen_decodes_inside_a_loop(normal):
    model, x = nn.MultiHeadDotProductAttention(G, decode=True), normal(1, S, G * D)
    whole = model.clone(decode=False)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    params = {"params": variables["params"]}
    qmodel, qparams = jaxint8.quantize(whole, params, data=jax.ShapeDtypeStruct(x.shape, x.dtype))

    def decode(cache, qparams):
        def step(carry):
            at, cache, ys = carry
            token = jax.lax.dynamic_slice_in_dim(x, at, 1, 1)
            y, cache = qmodel.clone(decode=True).apply(qparams | cache, token, mutable="cache")
            return at + 1, cache, update(ys, y, at, 1)

        return jax.lax.while_loop(lambda carry: carry[0] < 70, step, (0, cache, x[:, :70]))

    args = {"cache": variables["cache"]}, qparams
    compiled = jax.jit(decode, donate_argnums=0).lower(*args).compile()
    assert "jaxint8_attention" in compiled.as_text() and copies(compiled, S * G * D) == []
    expected = whole.apply(params, x[:, :70], mask=nn.make_causal_mask(x[:, :70, 0]))
    np.testing.assert_allclose(compiled(*args)[2], expected, atol=0.1)


def test_nnx_decodes_in_place(normal):
    model, x = nnx.MultiHeadAttention(G, G * D, decode=False, rngs=nnx.Rngs(0)), normal(1, S, G * D)
    qmodel = jaxint8.quantize(model, data=jax.ShapeDtypeStruct(x.shape, x.dtype))
    qmodel.init_cache(x.shape)
    graph, cache, rest = nnx.split(qmodel, nnx.Cache, ...)

    def step(cache, rest, token):
        own = nnx.merge(graph, cache, rest)
        return own(token, decode=True), nnx.state(own, nnx.Cache)

    compiled = jax.jit(step, donate_argnums=0).lower(cache, rest, x[:, :1]).compile()
    assert "jaxint8_attention" in compiled.as_text() and copies(compiled, S * G * D) == []
    expected = model(x[:, :3], mask=nnx.make_causal_mask(x[:, :3, 0]))
    for at in range(3):
        y, cache = compiled(cache, rest, x[:, at : at + 1])
        np.testing.assert_allclose(y[:, 0], expected[:, at], atol=0.1)


def test_repeated_angles_are_computed_once(check, normal):
    def rotate(x, angles):
        return x * jnp.cos(angles) + x[..., ::-1] * jnp.sin(angles), jnp.sin(x)

    assert check(rotate, normal(5, 3, 8), normal(5, 1, 8)) == {"hold": 2}
