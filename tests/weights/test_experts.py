"""Mixtures of experts, which gather their weights or use a ragged product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float|not measured)")
IDS = np.int32([[0, 3], [2, 0], [3, 3], [-1, 9], [0, -7]])
RAGGED = jax.lax.RaggedDotDimensionNumbers


def by_token(w, x, ids):
    return jax.vmap(lambda x, ids: jax.vmap(lambda e: x @ w[e])(ids))(x, ids)


def halves(w, x, ids):
    a, b = jnp.split(w[ids].astype(jnp.bfloat16), 2, -1)
    return jnp.einsum("td,tkdf->tkf", x, a) - jnp.einsum("td,tkdf->tkf", x, b)


def in_a_scan(w, x, ids):
    def layer(x, w):
        return x + jnp.einsum("td,tkdf,tk->tf", x, w[ids], jnp.tanh(x[:, :2])) / 16, None

    return jax.lax.scan(jax.checkpoint(layer), x, jnp.moveaxis(w, 1, 0))[0]


def top(spelling, gather=lambda w, ids: w[ids]):
    return lambda w, x, ids: jnp.einsum(spelling, x, gather(w, ids))


def ragged(sizes):
    return lambda w, x, ids: jax.lax.ragged_dot(x, w, jnp.int32(sizes) + ids[0, 0])


# The shape of the weights, the model, and its number of calls.
SPELLINGS = {
    "index": ((4, 16, 8), top("td,tkdf->tkf"), 1),
    "take": ((4, 16, 8), top("td,tkdf->fkt", lambda w, ids: jnp.take(w, ids, 0)), 1),
    "fill": (
        (16, 4, 8),
        top("td,dtkf->tkf", lambda w, ids: jnp.take(w, ids, 1, fill_value=2.0)),
        1,
    ),
    "bytes": ((4, 8, 16), top("td,tkfd->ktf", lambda w, ids: w[ids.astype(np.uint8)]), 1),
    "vmap": ((4, 16, 8), by_token, 1),
    "halves": ((4, 16, 16), halves, 2),
    "gate and up": ((4, 2, 16, 8), top("td,tkcdf->ctkf"), 1),
    "columns": ((4, 16, 16), top("td,tkdf->tkf", lambda w, ids: w[ids, :, 8:]), 1),
    "one choice": ((4, 16, 8), top("td,tdf->tf", lambda w, ids: w[ids][::-1, 1]), 1),
    "shared ids": ((4, 16, 8), top("td,kdf->tkf", lambda w, ids: w[ids[1]]), 1),
    "two indices": ((3, 4, 16, 8), top("td,tdf->tf", lambda w, i: w[i[:, 0], i[:, 1]]), 1),
    "mapped weights": ((5, 4, 16, 8), top("td,tkdf->tkf", jax.vmap(lambda w, i: w[i])), 1),
    "heads": (
        (4, 2, 8, 8),
        lambda w, x, ids: jnp.einsum("thd,tkhdf->tkhf", x.reshape(5, 2, 8), w[ids]),
        1,
    ),
    "merged": (
        (4, 8, 8),
        lambda w, x, ids: w[ids].reshape(5, 16, 8).swapaxes(1, 2) @ x[..., None],
        1,
    ),
    "scan": ((4, 3, 16, 16), in_a_scan, 1),
    "ragged": ((4, 16, 8), ragged([2, 0, 1, 2]), 1),
    "rows left over": ((4, 16, 8), ragged([0, 1, 2, 0]), 1),
    "too few rows": ((4, 16, 8), ragged([1, 3, 4, 2]), 1),
    "ragged general": (
        (8, 16, 4),
        lambda w, x, ids: jax.lax.ragged_dot_general(
            x.T, w, ids[:4, 0] % 3, RAGGED((([0], [1]), ([], [])), [1], [2])
        ),
        1,
    ),
    "ragged batches": (
        (2, 4, 8, 8),
        lambda w, x, ids: jax.vmap(jax.lax.ragged_dot)(x.reshape(2, 5, 8), w, ids[:4].T % 2),
        1,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, from_shapes, int8_calls, normal):
    (shape, model, calls), x = SPELLINGS[name], normal(5, 16)
    w = normal(*shape)
    qmodel, qw = from_shapes(model, w, (x, IDS))
    expected, y = jax.jit(model)(w, x, IDS), jax.jit(qmodel)(qw, x, IDS)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(y, expected, atol=0.03 * np.nanmax(np.abs(expected)))
    np.testing.assert_array_equal(y == 0, expected == 0)
    assert "only the expert" in jaxint8.report(qmodel).layers[0].reason
    if jaxint8.info().backend != "xla":
        assert int8_calls(qmodel, qw, x, IDS).count("experts") == calls
