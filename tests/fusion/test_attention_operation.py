import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8 import ops


def in_numpy(q, k, v, bias=0.0, allowed=True, scale=None):
    k, v = (np.repeat(x, q.shape[-2] // k.shape[-2], -2).astype(np.float64) for x in (k, v))
    scores = np.einsum("...thd,...shd->...hts", q, k) * (scale or q.shape[-1] ** -0.5) + bias
    scores = np.where(allowed, scores, -1e300)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("...hts,...shd->...thd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_options(seed, calls):
    rng = np.random.default_rng(seed)
    batch = tuple(rng.integers(1, 3, seed % 3))
    queries, keys = rng.choice([1, 2, 7, 16, 33, 49, 65, 130]), rng.choice([2, 5, 95, 97, 200])
    groups, repeats = rng.integers(1, 4, 2)
    depth, value_depth = rng.choice([2, 3, 8, 20, 64], 2)
    q = rng.standard_normal((*batch, queries, groups * repeats, depth), np.float32)
    k, v = (
        rng.standard_normal((*batch, keys, groups, n), np.float32) for n in (depth, value_depth)
    )

    def some_shape():
        whole = (*batch, groups * repeats, queries, keys)
        return tuple(size if rng.random() < 0.6 else 1 for size in whole)

    options, allowed = {}, np.True_
    if rng.random() < 0.5:
        options["bias"] = rng.standard_normal(some_shape(), np.float32)
    if rng.random() < 0.5:
        allowed = options["mask"] = rng.random(some_shape()) < 0.7
    if is_causal := rng.random() < 0.5:
        allowed = allowed & np.tri(queries, keys, dtype=bool)
    if rng.random() < 0.5:
        lengths = options["key_value_seq_lengths"] = np.asarray(rng.integers(0, keys + 1, batch))
        allowed = allowed & (np.arange(keys) < lengths[..., None, None, None])

    def attend(q, k, v, options):
        return ops.attention(q, k, v, is_causal=is_causal, **options)

    expected = in_numpy(q, k, v, options.get("bias", 0), allowed)
    np.testing.assert_allclose(attend(q, k, v, options), expected, atol=1e-5)
    assert calls(attend, q, k, v, options) == {"attention": 1}


def test_query_lengths_and_a_traced_scale(normal, backend):
    q, k, v = normal(3, 2, 9, 2, 8)
    y = jax.jit(ops.attention)(q, k, v, scale=-0.7, query_seq_lengths=np.array([9, 4]))
    expected = in_numpy(q, k, v, scale=-0.7)
    expected[1, 4:] = 0
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_row_does_not_depend_on_its_batch(normal):
    q, k, v = normal(3, 6, 150, 4, 16)
    whole = ops.attention(q, k, v, is_causal=True)
    np.testing.assert_array_equal(whole[2:3], ops.attention(q[2:3], k[2:3], v[2:3], is_causal=True))


def test_transformations(normal, calls):
    q, k, v = normal(3, 2, 9, 2, 8)
    mapped = jax.vmap(ops.attention, (0, None, None))
    np.testing.assert_allclose(mapped(q, k[0], v[0]), in_numpy(q, k[:1], v[:1]), atol=1e-5)
    assert calls(mapped, q, k[0], v[0]) == {"attention": 1}
    ours, stock = (
        jax.grad(lambda qkv, f=f: jnp.sin(f(*qkv, is_causal=True)).sum())((q, k, v))
        for f in (ops.attention, jax.nn.dot_product_attention)
    )
    np.testing.assert_allclose(np.array(ours), np.array(stock), atol=1e-5)


def test_no_queries(normal):
    assert ops.attention(normal(2, 0, 2, 8), *normal(2, 2, 5, 2, 8)).shape == (2, 0, 2, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": np.ones((2, 5, 4, 7))}, "must be"),
        ({"key": np.ones((2, 5, 3, 8)), "value": np.ones((2, 5, 3, 8))}, "must divide"),
        ({"query": np.ones((2, 5, 4, 8), int)}, "floating point"),
        ({"mask": np.ones((5, 5))}, "additive one as bias"),
        ({"bias": np.ones((5, 6))}, r"broadcast to \(2, 4, 5, 5\)"),
        ({"key_value_seq_lengths": np.ones(3, int)}, "batch's shape"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = dict.fromkeys(["query", "key", "value"], np.ones((2, 5, 4, 8)))
    with pytest.raises((ValueError, TypeError), match=message):
        ops.attention(**arguments | changes)
