"""A Llama in NNX with a key-value cache, and the weights of SmolLM2-135M-Instruct for it.

Weights: HuggingFaceTB/SmolLM2-135M-Instruct on Hugging Face (Apache-2.0).
Data: a text file that the caller supplies, or Python's own help topics (Python Software
Foundation, PSF License 2.0).
Needs: huggingface_hub, safetensors, tokenizers.
"""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

from examples.models import Example, _next_token

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = 2
EPSILON, ROTARY_BASE = 1e-5, 1e5
Cache = list[tuple[jax.Array, jax.Array]]
"""For each block, keys and values [B, capacity, key heads, head width]."""


class Sizes(NamedTuple):
    """The model's dimensions, by default those of SmolLM2-135M."""

    vocabulary: int = 49152
    width: int = 576
    inner_width: int = 1536
    blocks: int = 30
    heads: int = 9
    key_heads: int = 3

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def _rotated(x: jax.Array, positions: jax.Array) -> jax.Array:
    frequencies = ROTARY_BASE ** (-np.arange(0, x.shape[-1], 2, dtype=np.float32) / x.shape[-1])
    angles = jnp.tile(positions[:, None] * frequencies, 2)[:, None]
    first, second = jnp.split(x, 2, -1)
    rotated = x * jnp.cos(angles) + jnp.concatenate([-second, first], -1) * jnp.sin(angles)
    return rotated.astype(x.dtype)


class Block(nnx.Module):
    """Grouped attention with rotary positions, and a gated feed-forward layer."""

    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        dense = partial(nnx.Linear, use_bias=False, rngs=rngs)
        norm = partial(nnx.RMSNorm, sizes.width, epsilon=EPSILON, rngs=rngs)
        width, self.head_width = sizes.width, sizes.head_width
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.query, self.out = dense(width, width), dense(width, width)
        self.key, self.value = (dense(width, sizes.key_heads * self.head_width) for _ in range(2))
        self.gate, self.up = (dense(width, sizes.inner_width) for _ in range(2))
        self.down = dense(sizes.inner_width, width)

    def __call__(self, x: jax.Array, positions: jax.Array, cached: Any) -> tuple[jax.Array, Any]:
        normed, by_head = self.attention_norm(x), (*x.shape[:2], -1, self.head_width)
        queries = _rotated(self.query(normed).reshape(by_head), positions)
        keys = _rotated(self.key(normed).reshape(by_head), positions)
        values = self.value(normed).reshape(by_head)
        if cached:
            keys = jax.lax.dynamic_update_slice(cached[0], keys, (0, positions[0], 0, 0))
            values = jax.lax.dynamic_update_slice(cached[1], values, (0, positions[0], 0, 0))
        visible = positions[:, None] >= jnp.arange(keys.shape[1])
        attended = jax.nn.dot_product_attention(queries, keys, values, mask=visible)
        x += self.out(attended.reshape(x.shape))
        normed = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(normed)) * self.up(normed)), (keys, values)


class Llama(nnx.Module):
    """Predicts the next token, with a head that is tied to the embedding."""

    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.sizes = sizes
        self.tokens = nnx.Embed(sizes.vocabulary, sizes.width, rngs=rngs)
        self.blocks = nnx.List([Block(sizes, rngs) for _ in range(sizes.blocks)])
        self.norm = nnx.RMSNorm(sizes.width, epsilon=EPSILON, rngs=rngs)

    def _features(self, ids: jax.Array, start: Any, cache: Cache | None) -> tuple[jax.Array, Cache]:
        x, positions, written = self.tokens(ids), start + jnp.arange(ids.shape[1]), []
        for number, block in enumerate(self.blocks):
            x, own = block(x, positions, cache and cache[number])
            written.append(own)
        return self.norm(x), written

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Maps ids [B, T] to logits [B, T, vocabulary]."""
        return self.tokens.attend(self._features(ids, 0, None)[0])

    def extend(
        self, ids: jax.Array, start: Any, cache: Cache, last: Any = -1
    ) -> tuple[jax.Array, Cache]:
        """Caches ids [B, T] from `start` on, and gives the logits after the one at index `last`."""
        features, cache = self._features(ids, start, cache)
        return self.tokens.attend(features[:, last]), cache

    def empty_cache(self, capacity: int, batch: int = 1) -> Cache:
        shape = batch, capacity, self.sizes.key_heads, self.sizes.head_width
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.blocks]


def definition(sizes: Sizes | None = None) -> Llama:
    """Returns an abstract model, with shapes in place of weights."""
    return nnx.eval_shape(lambda: Llama(sizes or Sizes(), nnx.Rngs(0)))


def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


_CHECKPOINT_NAMES = {
    "tokens": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def pretrained() -> Llama:
    graph, state = nnx.split(definition())
    with safe_open(hf_hub_download(REPOSITORY, "model.safetensors"), "numpy") as checkpoint:
        for path, param in nnx.to_flat_state(state):
            name = ".".join(_CHECKPOINT_NAMES.get(str(part), str(part)) for part in path[:-1])
            stored = checkpoint.get_tensor(f"model.{name}.weight")
            ours = stored.T if path[-1] == "kernel" else stored
            param.set_value(jnp.asarray(ours.astype(np.float32, order="C")))
    return nnx.merge(graph, state)


def load(text_file: str | Path | None = None) -> Example:
    """Scores up to 16 batches of [2, 128] ids, and calibrates on up to 8 others."""
    return _next_token.example(pretrained(), tokenizer(), text_file)
