"""BERT base in linen: twelve post-norm layers of width 768, without the pooler or any head.

Weights: google-bert/bert-base-uncased on Hugging Face (Devlin et al., 2019; Apache-2.0).
Needs: huggingface_hub, safetensors, tokenizers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Tokens = tuple[np.ndarray, np.ndarray]
"""Ids (int32) and a mask that is true on real tokens, both [B, T]."""

EPSILON = 1e-12

_REPOSITORY = "google-bert/bert-base-uncased"
_WIDTH = 768
_HEADS = 12
_LAYERS = 12
_MAX_TOKENS = 512


class Layer(nn.Module):
    """A post-norm transformer layer."""

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        y = nn.MultiHeadDotProductAttention(_HEADS, name="attention")(x, mask=mask)
        x = nn.LayerNorm(EPSILON, name="attention_norm")(x + y)
        y = nn.gelu(nn.Dense(4 * _WIDTH, name="up")(x), approximate=False)
        return nn.LayerNorm(EPSILON, name="output_norm")(x + nn.Dense(_WIDTH, name="down")(y))


class Bert(nn.Module):
    """Encodes single segments of text."""

    @nn.compact
    def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        """Maps ids and their mask, both [B, T], to hidden states [B, T, 768]."""
        x = nn.Embed(30522, _WIDTH, name="words")(ids)
        x += nn.Embed(_MAX_TOKENS, _WIDTH, name="positions")(jnp.arange(ids.shape[1]))[None]
        x = nn.LayerNorm(EPSILON, name="embedding_norm")(x)
        for i in range(_LAYERS):
            x = Layer(name=f"layer{i}")(x, mask[:, None, None, :])
        return x


def pretrained() -> tuple[Bert, dict[str, Any], Callable[..., Tokens]]:
    """Returns the model, its variables and `tokenize`, as `checkpoint` describes them."""
    return Bert(), *checkpoint(_REPOSITORY, _HEADS, _LAYERS, _MAX_TOKENS)


def checkpoint(
    repository: str, heads: int, layers: int, max_tokens: int
) -> tuple[dict[str, Any], Callable[..., Tokens]]:
    """Returns any BERT's variables, and `tokenize(sentences, length=None) -> (ids, mask)`.

    `tokenize` pads or truncates to `length`. By default it pads to the longest sentence and
    truncates at `max_tokens`.
    """
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))

    def tokenize(sentences: Sequence[str], length: int | None = None) -> Tokens:
        tokenizer.enable_truncation(length or max_tokens)
        tokenizer.enable_padding(length=length)
        rows = tokenizer.encode_batch(list(sentences))
        ids = np.array([row.ids for row in rows], np.int32)
        return ids, np.array([row.attention_mask for row in rows], bool)

    return {"params": jax.tree.map(jnp.asarray, _params(weights, heads, layers))}, tokenize


def _params(weights: dict[str, np.ndarray], heads: int, layers: int) -> dict[str, Any]:
    """Rearranges the PyTorch checkpoint, whose kernels are [out, in]."""
    weights = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): array
        for name, array in weights.items()
    }
    width = len(weights["embeddings.LayerNorm.bias"])

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    def dense(
        name: str, inputs: tuple[int, ...] = (width,), outputs: tuple[int, ...] = (width,)
    ) -> dict[str, np.ndarray]:
        return {
            "kernel": weights[f"{name}.weight"].T.reshape(inputs + outputs),
            "bias": weights[f"{name}.bias"].reshape(outputs),
        }

    # A lone segment is all segment 0, so that embedding is a constant to fold in.
    segment = weights["embeddings.token_type_embeddings.weight"][0]
    params: dict[str, Any] = {
        "words": {"embedding": weights["embeddings.word_embeddings.weight"]},
        "positions": {"embedding": weights["embeddings.position_embeddings.weight"] + segment},
        "embedding_norm": norm("embeddings.LayerNorm"),
    }
    by_head = (heads, width // heads)
    for i in range(layers):
        layer = f"encoder.layer.{i}"
        attention = {
            name: dense(f"{layer}.attention.self.{name}", outputs=by_head)
            for name in ("query", "key", "value")
        }
        attention["out"] = dense(f"{layer}.attention.output.dense", inputs=by_head)
        params[f"layer{i}"] = {
            "attention": attention,
            "attention_norm": norm(f"{layer}.attention.output.LayerNorm"),
            "up": dense(f"{layer}.intermediate.dense", outputs=(4 * width,)),
            "down": dense(f"{layer}.output.dense", inputs=(4 * width,)),
            "output_norm": norm(f"{layer}.output.LayerNorm"),
        }
    return params
