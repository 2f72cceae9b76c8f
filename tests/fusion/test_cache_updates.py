"""Attention writes new keys and values into their cache itself, just where JAX would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8._fusion.rules import rewrite

B, T, S, G, D = 2, 3, 70, 2, 12
update = jax.lax.dynamic_update_slice
ROWS, TOKENS = np.arange(B)[:, None], np.arange(T)
INDICES = [5, 0, S - 2, S, -2, -S - 1, 2**31 - 1, -(2**31)]


def attend(q, k, v, seen):
    scores = jnp.einsum("btgrd,bsgd->bgrts", q, k.astype(np.float32))
    weights = jax.nn.softmax(jnp.where(seen, scores, -1e30))
    return jnp.einsum("bgrts,bsgd->btgrd", weights, v.astype(np.float32))


def causal(at):
    return jnp.arange(S) <= at + jnp.arange(T)[:, None]


def separate(write):
    def step(cache, q, new, at):
        cache = [write(old, own.astype(old.dtype), at) for old, own in zip(cache, new, strict=True)]
        return attend(q, *cache, causal(at)), cache

    return step, (B, S, G, D), 2


def heads_first(cache, q, new, at):
    pairs = zip(cache, new, strict=True)
    cache = [update(a, b.astype(a.dtype).transpose(0, 2, 3, 1), (0, 0, 0, at)) for a, b in pairs]
    return attend(q, *(own.transpose(0, 3, 1, 2) for own in cache), causal(at)), cache


def pairs_of_layers(cache, q, new, at):
    """Each layer's keys are read before its values are written."""
    (cache,), new = cache, new.astype(cache[0].dtype)[:, :, None, None]
    for layer in (0, at // 3):
        cache = update(cache, new[0], (0, layer, 0, at, 0, 0))
        k = cache[:, layer, 0]
        cache = update(cache, new[1], (0, layer, 1, at, 0, 0))
        q = attend(q, k, cache[:, layer, 1], causal(at))
    return q, [cache]


def scattered_into_a_stack(cache, q, new, at):
    pairs = zip(cache, new, strict=True)
    cache = [a.at[at % 3, ROWS, at + TOKENS].set(b.astype(a.dtype)) for a, b in pairs]
    return attend(q, *(own[at % 3] for own in cache), causal(at)), cache


STEPS = {
    "slice": separate(lambda a, b, at: update(a, b, (0, at, 0, 0))),
    "unsigned": separate(lambda a, b, at: update(a, b, np.uint32([0, 1, 0, 0]) * at.astype("u4"))),
    "ring": separate(lambda a, b, at: a.at[:, (at + TOKENS) % S].set(b)),
    "dropped": separate(lambda a, b, at: a.at[:, at + jnp.arange(T)].set(b)),
    "clipped": separate(lambda a, b, at: a.at[:, at].set(b[:, 0], mode="clip")),
    "by_row": separate(
        lambda a, b, at: a.at[jnp.arange(B)[:, None], at - 7 * ROWS + TOKENS].set(b)
    ),
    "mapped": separate(
        lambda a, b, at: jax.vmap(lambda a, b, i: update(a, b, (i, 0, 0)))(
            a, b, at - 9 * ROWS[:, 0]
        )
    ),
    "twice": separate(lambda a, b, at: a.at[:, 4:7].set(b).at[:, at, 1].set(b[:, 1, 0])),
    "heads_first": (heads_first, (B, G, D, S), 2),
    "pairs_of_layers": (pairs_of_layers, (B, 3, 2, S, G, D), 1),
    "scattered_into_a_stack": (scattered_into_a_stack, (3, B, S, G, D), 2),
}
DTYPES = [jnp.bfloat16, np.float32, np.float16]


def attentions(step, *args):
    """The attention nodes, and the names of the nodes that are left to XLA."""
    rewritten = rewrite(jax.make_jaxpr(step)(*args), "native")
    assert not rewritten.faults
    nodes = rewritten.graph.nodes
    return [n for n in nodes if n.fused], {n.name for n in nodes if not n.fused}


def compare(step, cache, *args, indices=INDICES):
    fused = jax.jit(jaxint8.fuse(step), donate_argnums=0).lower(cache, *args, 0).compile()
    plain = jax.jit(step)
    for at in indices:
        expected, wanted = plain(cache, *args, at)
        actual, found = fused(jax.tree.map(jnp.array, cache), *args, at)
        np.testing.assert_allclose(actual, expected, atol=2e-5, err_msg=f"at {at}")
        for a, b in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(a, b, f"at {at}", strict=True)
    return fused


@pytest.fixture
def inputs(normal):
    return normal(B, T, G, 2, D), normal(2, B, T, G, D)


@pytest.mark.parametrize("name", STEPS)
def test_an_update_is_done_in_place_as_jax_does_it(normal, inputs, name):
    (step, shape, count), dtype = STEPS[name], DTYPES[list(STEPS).index(name) % 3]
    cache = list(normal(count, *shape).astype(dtype))
    nodes, left = attentions(step, cache, *inputs, 0)
    assert not left & {"dynamic_update_slice", "scatter", "dynamic_slice", "dot_general"}
    assert not any(node.params["copies"] for node in nodes)
    temporaries = compare(step, cache, *inputs).memory_analysis().temp_size_in_bytes
    assert temporaries < B * S * G * D * 2


def test_a_ring_is_masked_by_the_positions_that_it_stores(normal, inputs):
    def step(cache, q, new, at):
        now = at + jnp.arange(T)
        given = *new, jnp.broadcast_to(now, (B, T))
        cache = [a.at[:, now % S].set(b.astype(a.dtype)) for a, b in zip(cache, given, strict=True)]
        stored = cache[2][:, None, None, None]
        seen = (stored <= now[:, None]) & (stored > now[:, None] - 8)
        return attend(q, *cache[:2], seen), cache

    positions = np.roll(np.arange(68, 68 + S, dtype=np.int32), 68) + np.zeros((B, 1), np.int32)
    cache = [*normal(2, B, S, G, D).astype(jnp.bfloat16), positions]
    assert not attentions(step, cache, *inputs, 0)[1] & {"scatter", "le", "gt"}
    compare(step, cache, *inputs, indices=[138, 100, 0])


def test_a_sliding_mask_is_counted_in_the_call(normal, inputs):
    def step(cache, q, new, at):
        cache = [update(a, b, (0, at, 0, 0)) for a, b in zip(cache, new, strict=True)]
        behind = at + jnp.arange(T)[:, None] - jnp.arange(S)
        return attend(q, *cache, (behind >= 0) & (behind < 8) & (-behind > -6)), cache

    cache = list(normal(2, B, S, G, D))
    assert not attentions(step, cache, *inputs, 0)[1] & {"iota", "add", "sub", "lt"}
    compare(step, cache, *inputs, indices=[0, 30, S - 2, S + 20, -9])


def test_other_readers_see_the_array_that_they_did(normal, inputs):
    def step(cache, q, new, at):
        first = update(cache[0], new[0], (0, at, 0, 0))
        early, k = first[:, :9] * 2, update(first, new[1], (0, 2, 0, 0))
        late = k[:, :9] + 1
        v = update(cache[0], cache[0][:, 6:9], (0, at, 0, 0))
        return attend(q, first, k, causal(at)) + attend(q, k, v, causal(at)), [k, v, early, late]

    compare(step, [normal(B, S, G, D)], *inputs, indices=[1, 7])


def test_a_cache_that_is_still_copied_has_a_reason(normal, inputs):
    def reasons(change_query, change_keys):
        def step(cache, q, new, at):
            k, v = (
                update(a, b.astype(a.dtype), (0, at, 0, 0)) for a, b in zip(cache, new, strict=True)
            )
            return attend(change_query(q, k), change_keys(k), v, causal(at)), [k, v]

        (node,), _ = attentions(step, list(normal(2, B, S, G, D).astype(jnp.bfloat16)), *inputs, 0)
        return [(own.name, reason) for own, reason in node.params["copies"]]

    ((name, reason),) = reasons(lambda q, k: q + k.sum(), lambda k: k)
    assert name == "dynamic_update_slice" and "reads it before attention" in reason
    ((name, reason),) = reasons(lambda q, k: q, jnp.tanh)
    assert name == "tanh" and "computed from the whole" in reason


def test_a_cache_that_is_computed_anew_has_a_reason(normal, inputs):
    step, shape, _ = separate(
        lambda a, b, at: jnp.where(jnp.arange(S)[:, None, None] == at, b[:, :1], a)
    )
    (node,), _ = attentions(step, list(normal(2, *shape)), *inputs, 0)
    assert [(own.name, ".at[].set" in why) for own, why in node.params["copies"]] == [
        ("select_n", True)
    ] * 2


@pytest.mark.parametrize("tokens", [T, 20])
def test_slots_that_a_given_bias_hides_are_not_read(normal, tokens):
    def step(cache, q, new, bias):
        k, v = (update(own, new, (0, 30, 0, 0)).astype(np.float32) for own in cache)
        return jax.nn.dot_product_attention(q, k, v, bias)

    cache, new = normal(2, B, S, G, D).astype(np.float16), normal(B, 9, G, D).astype(np.float16)
    q, bias = normal(B, tokens, G, D), normal(1, 1, 1, S).astype(np.float16)
    bias[..., :10] = bias[..., 39:] = np.finfo(np.float16).min
    expected = jax.jit(step)(list(cache.copy()), q, new, bias)
    cache[:, :, :10] = cache[:, :, 30:] = np.nan
    actual = jax.jit(jaxint8.fuse(step))(list(cache), q, new, bias)
    np.testing.assert_allclose(actual, expected, atol=2e-5)
