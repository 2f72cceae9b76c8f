"""`minilm.MiniLM` as a plain function and in stock Equinox layers, on the same weights.

Needs: equinox, and what `minilm` needs.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from examples.models.minilm import EPSILON, HEADS, LAYERS, WIDTH


def _pooled(x: jax.Array, mask: jax.Array) -> jax.Array:
    total = jnp.where(mask[..., None], x, 0.0).sum(-2)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def _norm(params: Any, x: jax.Array) -> jax.Array:
    x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON)
    return x * params["scale"] + params["bias"]


def _dense(params: Any, x: jax.Array, equation: str = "btd,df->btf") -> jax.Array:
    return jnp.einsum(equation, x, params["kernel"]) + params["bias"]


def _attention(params: Any, x: jax.Array, mask: jax.Array) -> jax.Array:
    q, k, v = (_dense(params[name], x, "btd,dhk->bthk") for name in ("query", "key", "value"))
    scores = jnp.einsum("bthk,bshk->bhts", q, k) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -1e30))
    return _dense(params["out"], jnp.einsum("bhts,bshk->bthk", weights, v), "bthk,hkd->btd")


def embed(params: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Embeds a batch of sentences, given the linen model's `params`."""
    x = params["words"]["embedding"][ids] + params["positions"]["embedding"][: ids.shape[1]]
    x = _norm(params["embedding_norm"], x)
    for layer in (params[f"layer{i}"] for i in range(LAYERS)):
        x = _norm(layer["attention_norm"], x + _attention(layer["attention"], x, mask))
        hidden = jax.nn.gelu(_dense(layer["up"], x), approximate=False)
        x = _norm(layer["output_norm"], x + _dense(layer["down"], hidden))
    return _pooled(x, mask)


class Layer(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    attention_norm: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    output_norm: eqx.nn.LayerNorm

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = jax.vmap(self.attention_norm)(x + self.attention(x, x, x, mask, inference=True))
        hidden = jax.nn.gelu(jax.vmap(self.up)(x), approximate=False)
        return jax.vmap(self.output_norm)(x + jax.vmap(self.down)(hidden))


class Encoder(eqx.Module):
    words: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    layers: list[Layer]

    def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        """Embeds one sentence."""
        x = jax.vmap(self.words)(ids) + jax.vmap(self.positions)(jnp.arange(len(ids)))
        x = jax.vmap(self.norm)(x)
        for layer in self.layers:
            x = layer(x, jnp.broadcast_to(mask, (len(ids), len(ids))))
        return _pooled(x, mask)


def embed_in_equinox(model: Encoder, ids: jax.Array, mask: jax.Array) -> jax.Array:
    return jax.vmap(model)(ids, mask)


def in_equinox(params: Any) -> Encoder:
    """Builds the Equinox model from the linen model's `params`.

    Its leaves are all arrays, so that `jax.jit` takes it as well as `eqx.filter_jit`.
    """
    key = jax.random.key(0)

    def filled(layer: Any, weight: jax.Array, bias: jax.Array) -> Any:
        return eqx.tree_at(lambda own: (own.weight, own.bias), layer, (weight, bias))

    def norm(own: Any) -> eqx.nn.LayerNorm:
        return filled(eqx.nn.LayerNorm(WIDTH, EPSILON), own["scale"], own["bias"])

    def linear(own: Any) -> eqx.nn.Linear:
        weight = own["kernel"].reshape(-1, own["bias"].size).T
        layer = eqx.nn.Linear(weight.shape[1], len(weight), key=key)
        return filled(layer, weight, own["bias"].ravel())

    def attention(own: Any) -> eqx.nn.MultiheadAttention:
        return eqx.tree_at(
            lambda a: (a.query_proj, a.key_proj, a.value_proj, a.output_proj, a.dropout),
            eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key),
            (*(linear(own[name]) for name in ("query", "key", "value", "out")), None),
        )

    layers = [
        Layer(
            attention(own["attention"]),
            norm(own["attention_norm"]),
            linear(own["up"]),
            linear(own["down"]),
            norm(own["output_norm"]),
        )
        for own in (params[f"layer{i}"] for i in range(LAYERS))
    ]
    words, positions = (
        eqx.nn.Embedding(weight=params[name]["embedding"]) for name in ("words", "positions")
    )
    return Encoder(words, positions, norm(params["embedding_norm"]), layers)
