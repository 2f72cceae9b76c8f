"""DistilGPT2 in NNX: six pre-norm decoder blocks of width 768 and a head tied to the embedding.

Weights: distilbert/distilgpt2 on Hugging Face (Apache-2.0).
Data: a text file that the caller supplies, or Python's own help topics (Python Software
Foundation, PSF License 2.0).
Needs: huggingface_hub, safetensors, tokenizers.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples.models import Example, _next_token

_REPOSITORY = "distilbert/distilgpt2"
_WIDTH = 768
_HEADS = 12
_LAYERS = 6
_EPSILON = 1e-5


class Block(nnx.Module):
    """A pre-norm transformer block."""

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(_WIDTH, epsilon=_EPSILON, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(_HEADS, _WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(_WIDTH, epsilon=_EPSILON, rngs=rngs)
        self.up = nnx.Linear(_WIDTH, 4 * _WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * _WIDTH, _WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)), approximate=True))


class GPT2(nnx.Module):
    """Predicts the next token."""

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(50257, _WIDTH, rngs=rngs)
        self.positions = nnx.Embed(1024, _WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs=rngs) for _ in range(_LAYERS)])
        self.norm = nnx.LayerNorm(_WIDTH, epsilon=_EPSILON, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Maps ids [B, T], with T at most 1024, to logits [B, T, 50257]."""
        x = self.tokens(ids) + self.positions(jnp.arange(ids.shape[1]))[None]
        mask = nnx.make_causal_mask(ids, dtype=bool)
        for block in self.blocks:
            x = block(x, mask)
        return self.tokens.attend(self.norm(x))


def pretrained() -> tuple[GPT2, Tokenizer]:
    """Returns the model and its tokenizer."""
    weights = _rename(load_file(hf_hub_download(_REPOSITORY, "model.safetensors")))
    # Shapes only: drawing 82 million random weights just to overwrite them is slow.
    graph, state = nnx.split(nnx.eval_shape(lambda: GPT2(rngs=nnx.Rngs(0))))
    filled = [
        (path, nnx.Param(jnp.asarray(weights[path].reshape(param.shape))))
        for path, param in nnx.to_flat_state(state)
    ]
    model = nnx.merge(graph, nnx.from_flat_state(filled))
    return model, Tokenizer.from_file(hf_hub_download(_REPOSITORY, "tokenizer.json"))


def load(text_file: str | Path | None = None) -> Example:
    """Scores up to 16 batches of [2, 128] ids, and calibrates on up to 8 others."""
    return _next_token.example(*pretrained(), text_file)


def _rename(weights: dict[str, np.ndarray]) -> dict[tuple[Any, ...], np.ndarray]:
    """Keys a GPT-2 checkpoint by paths in `GPT2`. Its kernels are already [in, out]."""
    renamed: dict[tuple[Any, ...], np.ndarray] = {
        ("tokens", "embedding"): weights["transformer.wte.weight"],
        ("positions", "embedding"): weights["transformer.wpe.weight"],
    }
    for theirs, kernel, scale in (("weight", "kernel", "scale"), ("bias", "bias", "bias")):
        renamed["norm", scale] = weights[f"transformer.ln_f.{theirs}"]
        for i in range(_LAYERS):
            block = f"transformer.h.{i}"
            fused = np.split(weights[f"{block}.attn.c_attn.{theirs}"], 3, axis=-1)
            for name, value in zip(("query", "key", "value"), fused, strict=True):
                renamed["blocks", i, "attention", name, kernel] = value
            for path, name in (
                (("attention_norm", scale), "ln_1"),
                (("attention", "out", kernel), "attn.c_proj"),
                (("mlp_norm", scale), "ln_2"),
                (("up", kernel), "mlp.c_fc"),
                (("down", kernel), "mlp.c_proj"),
            ):
                renamed[("blocks", i, *path)] = weights[f"{block}.{name}.{theirs}"]
    return renamed
