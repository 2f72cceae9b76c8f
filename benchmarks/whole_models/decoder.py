"""The Llama of `examples.models.llama` as a plain function, in each way that libraries write one.

decoder = Decoder(model.sizes, jnp.bfloat16, "scan")
logits, cache = decoder(decoder.params_of(model), ids, 0, decoder.empty_cache(2048))
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from examples.models.llama import EPSILON, ROTARY_BASE, Sizes

Arrays = dict[str, jax.Array]


def _rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
    return gain * (x * lax.rsqrt(mean_square + EPSILON)).astype(x.dtype)


def _rotary(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(positions, 1 / ROTARY_BASE ** (jnp.arange(half) / half))[:, None]
    sin, cos, low, high = jnp.sin(angles), jnp.cos(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([low * cos - high * sin, low * sin + high * cos], -1).astype(x.dtype)


def _project(weights: Arrays, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, Arrays]:
    """Returns the queries, and the keys and values to be cached."""
    x = _rms_norm(x, weights["attention_norm"])
    queries, keys, values = (
        jnp.einsum("BTW,WHD->BTHD", x, weights[name]) for name in ("query", "key", "value")
    )
    return _rotary(queries, positions), {"keys": _rotary(keys, positions), "values": values}


def _attend(queries: jax.Array, cache: Arrays, positions: jax.Array) -> jax.Array:
    _, capacity, key_heads, width = cache["keys"].shape
    grouped = queries.reshape(*queries.shape[:2], key_heads, -1, width)
    scores = jnp.einsum("BTKGD,BSKD->BKGTS", grouped, cache["keys"]).astype(jnp.float32)
    is_future = jnp.arange(capacity) > positions[:, None]
    scores = jnp.where(is_future, jnp.finfo(jnp.float32).min, scores / np.sqrt(width))
    shares = jax.nn.softmax(scores).astype(queries.dtype)
    return jnp.einsum("BKGTS,BSKD->BTKGD", shares, cache["values"]).reshape(queries.shape)


def _finish(weights: Arrays, x: jax.Array, attended: jax.Array) -> jax.Array:
    x += jnp.einsum("BTHD,HDW->BTW", attended, weights["out"])
    normed = _rms_norm(x, weights["mlp_norm"])
    return x + (jax.nn.silu(normed @ weights["gate"]) * (normed @ weights["up"])) @ weights["down"]


@dataclass(frozen=True)
class Decoder:
    """Caches ids [B, T] from `start` on, and returns the last one's logits and the cache.

    Under "scan" and "carry", weights and caches are stacked over the blocks. The first passes the
    cache as the scan's inputs and outputs, and the second keeps all of it in the scan's carry.
    """

    sizes: Sizes
    dtype: Any = jnp.float32
    blocks: Literal["loop", "scan", "carry"] = "loop"

    def __call__(self, params: Any, ids: jax.Array, start: Any, cache: Any) -> tuple[Any, Any]:
        positions = start + jnp.arange(ids.shape[1])

        def block(x: jax.Array, own: tuple[Arrays, Arrays]) -> tuple[jax.Array, Arrays]:
            weights, cache = own
            queries, new = _project(weights, x, positions)
            cache = {n: lax.dynamic_update_slice(cache[n], new[n], (0, start, 0, 0)) for n in new}
            return _finish(weights, x, _attend(queries, cache, positions)), cache

        def carrying_block(carry: Any, weights: Arrays) -> tuple[Any, None]:
            x, number, stack = carry
            queries, new = _project(weights, x, positions)
            corner = number, 0, start, 0, 0
            stack = {n: lax.dynamic_update_slice(stack[n], new[n][None], corner) for n in new}
            attended = _attend(queries, {n: stack[n][number] for n in stack}, positions)
            return (_finish(weights, x, attended), number + 1, stack), None

        x = jnp.take(params["tokens"], ids, axis=0)
        if self.blocks == "scan":
            x, cache = lax.scan(block, x, (params["blocks"], cache))
        elif self.blocks == "carry":
            (x, _, cache), _ = lax.scan(carrying_block, (x, 0, cache), params["blocks"])
        else:
            cache = list(cache)
            for number, weights in enumerate(params["blocks"]):
                x, cache[number] = block(x, (weights, cache[number]))
        return jnp.einsum("BW,VW->BV", _rms_norm(x[:, -1], params["norm"]), params["tokens"]), cache

    def params_of(self, model: Any) -> Any:
        """The weights of a `Llama`, in this spelling's dtype and layout."""
        width, head_width = self.sizes.width, self.sizes.head_width
        shapes: dict[str, tuple[int, ...]] = {"out": (-1, head_width, width), "down": (-1, width)}
        shapes |= dict.fromkeys(["query", "key", "value"], (width, -1, head_width))
        shapes |= dict.fromkeys(["gate", "up"], (width, -1))
        blocks = [
            {name: getattr(block, name).kernel[...].reshape(shapes[name]) for name in shapes}
            | {name: getattr(block, name).scale[...] for name in ("attention_norm", "mlp_norm")}
            for block in model.blocks
        ]
        params = {"tokens": model.tokens.embedding[...], "norm": model.norm.scale[...]}
        return jax.tree.map(self._cast, params | {"blocks": self._arranged(blocks)})

    def empty_cache(self, capacity: int) -> Any:
        zeros = np.zeros((1, capacity, self.sizes.key_heads, self.sizes.head_width), self.dtype)
        blocks = [{"keys": zeros, "values": zeros}] * self.sizes.blocks
        return jax.tree.map(jnp.array, self._arranged(blocks))

    def _arranged(self, blocks: list[Any]) -> Any:
        return blocks if self.blocks == "loop" else jax.tree.map(lambda *a: np.stack(a), *blocks)

    def _cast(self, array: Any) -> jax.Array:
        return jnp.asarray(np.asarray(array).astype(self.dtype))
