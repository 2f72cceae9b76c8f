"""Attention is found however it is written, and whatever only looks like it is left alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8
from jaxint8._guard.attention import bfloat16_is_faster

ONE_CALL = {"attention": 1}
B, T, H, D = 2, 70, 4, 12


def heads_first(work=lambda scores: scores, weigh=jax.nn.softmax):
    def attend(q, k, v):
        q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
        return (weigh(work(q @ k.swapaxes(-1, -2))) @ v).transpose(0, 2, 1, 3).reshape(B, T, -1)

    return attend


def by_hand(scores):
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def repeated_keys(q, k, v):
    k, v = (jnp.repeat(x[:, :, :2], 2, axis=2) for x in (k, v))
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k)), v)


def keys_first(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bshd,bthd->sbth", k, q) / 3, axis=0)
    return jnp.einsum("sbth,bshd->dbth", weights, v)


def over_a_picture(q, k, v):
    q, k, v = (x.reshape(B, 7, 10, H, D) for x in (q, k, v))
    weights = jax.nn.softmax(jnp.einsum("bxyhd,buvhd->bhxyuv", q, k), axis=(-2, -1))
    return jnp.einsum("bhxyuv,bvuhd->bxyhd", weights, v.swapaxes(1, 2) * 2)


def merged_heads(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(B * H, T, D) for x in (q, k, v))
    scores = (q @ k.swapaxes(1, 2)).reshape(B, H, T, T) + BIAS[:1]
    return jax.nn.softmax(scores).reshape(B * H, T, T) @ v


AT = np.arange(T)
VALID = np.array([[50], [0]]) > AT  # The second sequence is masked whole.
BIAS = np.sin(np.arange(H * T * T, dtype=np.float32)).reshape(H, T, T)


def causal():
    return jnp.tril(jnp.ones((T, T), bool))


def flax_masks():
    valid = jnp.asarray(VALID)
    return nn.combine_masks(nn.make_attention_mask(valid, valid), nn.make_causal_mask(valid))


FOUND = {
    "linen": nn.dot_product_attention,
    "linen masks": lambda *qkv: nn.dot_product_attention(*qkv, bias=BIAS[None], mask=flax_masks()),
    "nnx": lambda *qkv: nnx.dot_product_attention(*qkv, mask=VALID[:, None, None]),
    "jax": lambda q, k, v: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], is_causal=True, key_value_seq_lengths=jnp.array([9, 66])
    ),
    "jax window": lambda *qkv: jax.nn.dot_product_attention(*qkv, local_window_size=(5, 2)),
    "cross": lambda q, k, v: nn.dot_product_attention(
        q[:, :7], k[:, :3], v[:, :3], mask=AT[:3] < 2
    ),
    "one query": lambda q, k, v: nn.dot_product_attention(q[:, :1], k, v, mask=AT < 20),
    "no batch": lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0, :5],
    "softmax by hand": heads_first(weigh=by_hand),
    "minus infinity": heads_first(lambda s: jnp.where(VALID[:, None, None], s, -jnp.inf)),
    "inverted": heads_first(lambda s: jnp.where(~causal(), -1e9, s / D**0.5)),
    "a mild fill": heads_first(lambda s: jnp.where(causal(), s, -3.0)),
    "a fill that scores pass": heads_first(lambda s: jnp.where(causal(), s - 205 - BIAS, -200.0)),
    "scaled after masking": heads_first(lambda s: 0.3 * jnp.where(causal(), s + BIAS, -20.0)),
    "bias after masking": heads_first(lambda s: BIAS + jnp.where(causal(), s, -9.0)),
    "additive": heads_first(lambda s: s + (1.0 - jnp.tril(jnp.ones((T, T)))) * -1e4),
    "additive triangle": heads_first(lambda s: s + jnp.triu(jnp.full((T, T), -jnp.inf), 1)),
    "a constant mask": heads_first(lambda s: jnp.where(np.tri(T, dtype=bool).T, s, -1e30)),
    "segments": heads_first(
        lambda s: jnp.where(jnp.arange(T)[:, None] // 9 == jnp.arange(T) // 9, s, -1e9)
    ),
    "either of two": heads_first(lambda s: jnp.where(causal() | (BIAS > 0), s, -1e9)),
    "capped": heads_first(lambda s: jnp.where(causal(), 5 * jnp.tanh(s / 5), -1e9)),
    "repeated keys": repeated_keys,
    "keys first": keys_first,
    "over a picture": over_a_picture,
    "merged heads": merged_heads,
    "mapped": jax.vmap(jax.vmap(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, 1, 1)),
}
NEAR_MISSES = {
    "over the queries": heads_first(weigh=lambda s: jax.nn.softmax(s, axis=-2)),
    "over the heads": heads_first(weigh=lambda s: jax.nn.softmax(s, axis=1)),
    "another sum": heads_first(
        weigh=lambda s: (e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum(-1)[..., None, :]
    ),
    "another maximum": heads_first(
        weigh=lambda s: (e := jnp.exp(s - s.max(-2, keepdims=True))) / e.sum(-1, keepdims=True)
    ),
    "one more in the sum": heads_first(
        weigh=lambda s: (
            (e := jnp.exp(s - s.max(-1, keepdims=True))) / (1 + e.sum(-1, keepdims=True))
        )
    ),
    "transposed weights": heads_first(weigh=lambda s: jax.nn.softmax(s).swapaxes(-1, -2)),
    "squared scores": heads_first(lambda s: s * s / 30),
}


@pytest.fixture
def qkv(normal):
    return normal(3, B, T, H, D)


@pytest.mark.parametrize("name", FOUND)
def test_found(check, qkv, name):
    assert check(FOUND[name], *qkv) == ONE_CALL


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(check, qkv, name):
    assert check(NEAR_MISSES[name], *qkv) == {"dot": 2}


def test_weights_that_are_also_a_result_are_still_produced(check, qkv):
    def both(q, k, v):
        weights = nn.dot_product_attention_weights(q, k)
        return weights, jnp.einsum("bhts,bshd->bthd", weights, v)

    assert check(both, *qkv) == {"dot": 2}


@pytest.mark.parametrize("name", ["jax", "inverted", "additive"])
@pytest.mark.parametrize("operand", range(3))
def test_a_nan_behind_a_mask_shows_where_it_did(check, qkv, name, operand):
    qkv[operand, 0, 68, 1, 3] = np.nan
    assert check(FOUND[name], *qkv) == ONE_CALL


def test_half_precision(check, qkv):
    assert check(FOUND["jax"], *qkv.astype(jnp.bfloat16), tolerance=0.02) == ONE_CALL


@pytest.mark.parametrize(
    "attend",
    [
        lambda x, n: jax.nn.dot_product_attention(x, x, x, is_causal=True, key_value_seq_lengths=n),
        lambda x, n: nn.dot_product_attention(x, x, x, mask=nn.make_causal_mask(x[..., 0, 0])),
        lambda x, n: jaxint8.ops.attention(x, x, x, is_causal=True, key_value_seq_lengths=n),
    ],
)
def test_memory_is_linear_in_the_length(attend):
    x, lengths = jax.ShapeDtypeStruct((1, 8192, 2, 8), np.float32), np.array([5], np.int32)
    compiled = jax.jit(jaxint8.fuse(attend)).lower(x, lengths).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192 * 100


class Attending(nn.Module):
    offset: float

    @nn.compact
    def __call__(self, x):
        q, k, v = (nn.DenseGeneral((2, 16))(x) for _ in range(3))
        # An offset that all keys share changes nothing, until it is rounded.
        return jax.nn.dot_product_attention(q, k + self.offset, v, is_causal=True)


@pytest.mark.skipif(not bfloat16_is_faster(), reason="this CPU keeps attention in float32")
@pytest.mark.parametrize(("offset", "rounded_from"), [(0, 128), (300, None)])
def test_the_guard_judges_bfloat16(normal, relative_error, tmp_path, offset, rounded_from):
    model, x, long = Attending(offset), normal(16, 24, 32), normal(1, 131, 32)
    variables = model.init(jax.random.key(0), x)
    jaxint8.save(tmp_path / "model", *jaxint8.quantize(model, variables, data=x))
    qmodel, qvariables = jaxint8.load(tmp_path / "model", model)
    assert jaxint8.report(qmodel).bfloat16_attention_from == rounded_from
    # An eager call is not fused, and so attends in float32.
    short, long = (
        relative_error(jax.jit(qmodel.apply)(qvariables, own), qmodel.apply(qvariables, own))
        for own in (x, long)
    )
    assert short < 2e-4 and long < 0.01 and (long > 5e-4) == bool(rounded_from)
