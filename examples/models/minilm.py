"""The all-MiniLM-L6-v2 sentence encoder in linen: six BERT layers of width 384, mean pooled.

Weights: sentence-transformers/all-MiniLM-L6-v2 on Hugging Face (Apache-2.0).
Data: the STS Benchmark (Cer et al., 2017), which the caller supplies. Its scores are
CC BY-SA 4.0; its sentences keep the terms of their sources.
Needs: huggingface_hub, safetensors, scipy, tokenizers.
"""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import spearmanr

from examples.models import Example
from examples.models.bert import Tokens, checkpoint

_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH = 384
HEADS = 12
LAYERS = 6
EPSILON = 1e-12
_MAX_TOKENS = 256  # Where sentence-transformers truncates for this model.
_BATCH_SIZE = 32
_LENGTHS = (16, 32, 64)  # Few, because each shape is compiled anew.
_CALIBRATION_ONE_IN = 10


class Layer(nn.Module):
    """A post-norm transformer layer."""

    dense: type[nn.Dense] = nn.Dense

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        y = nn.MultiHeadDotProductAttention(HEADS, name="attention")(x, mask=mask)
        x = nn.LayerNorm(EPSILON, name="attention_norm")(x + y)
        y = nn.gelu(self.dense(4 * WIDTH, name="up")(x), approximate=False)
        return nn.LayerNorm(EPSILON, name="output_norm")(x + self.dense(WIDTH, name="down")(y))


class MiniLM(nn.Module):
    """Embeds sentences. `dense` is the class of the feed-forward layers."""

    dense: type[nn.Dense] = nn.Dense

    @nn.compact
    def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        """Maps ids and their mask, both [B, T], to unit vectors [B, 384]."""
        x = nn.Embed(30522, WIDTH, name="words")(ids)
        x += nn.Embed(512, WIDTH, name="positions")(jnp.arange(ids.shape[1]))[None]
        x = nn.LayerNorm(EPSILON, name="embedding_norm")(x)
        for i in range(LAYERS):
            x = Layer(self.dense, name=f"layer{i}")(x, mask[:, None, None, :])
        # A sum stands in for the mean, since normalising cancels the token count.
        pooled = jnp.where(mask[..., None], x, 0.0).sum(1)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def pretrained() -> tuple[MiniLM, dict[str, Any], Callable[..., Tokens]]:
    """Returns the model, its variables and `tokenize(sentences, length=None) -> (ids, mask)`."""
    return MiniLM(), *checkpoint(_REPOSITORY, HEADS, LAYERS, _MAX_TOKENS)


def load(stsb_csv: str | Path) -> Example:
    """Scores Spearman's correlation (x100) on a csv of `sentence,sentence,score` with no header.

    Every tenth pair is kept for calibration, less any sentence that is also evaluated.
    """
    with open(stsb_csv, newline="", encoding="utf-8") as file:
        rows = [(a, b, float(score)) for a, b, score in filter(None, csv.reader(file))]
    pairs = [row for i, row in enumerate(rows) if i % _CALIBRATION_ONE_IN]
    evaluated = {sentence for a, b, _ in pairs for sentence in (a, b)}
    spare = {sentence for a, b, _ in rows for sentence in (a, b)} - evaluated
    if len(pairs) < 2 or not spare:
        raise ValueError(f"{stsb_csv} has too few distinct pairs to both calibrate and evaluate.")

    model, variables, tokenize = pretrained()
    _, calibration = _batches(spare, tokenize)
    order, batches = _batches(evaluated, tokenize)

    def metric_fn(outputs: Sequence[Any]) -> dict[str, float]:
        vectors = dict(zip(order, np.concatenate(outputs).astype(np.float64), strict=True))
        cosines = [vectors[a] @ vectors[b] for a, b, _ in pairs]
        return {"spearman": float(100 * spearmanr(cosines, [s for _, _, s in pairs])[0])}

    return Example(model, variables, calibration, batches, metric_fn)


def _batches(
    sentences: set[str], tokenize: Callable[..., Tokens]
) -> tuple[list[str], list[Tokens]]:
    """Groups sentences of like length. Returns the sentence in each row, and the batches."""
    sizes = {sentence: tokenize([sentence])[0].shape[1] for sentence in sentences}
    order = sorted(sentences, key=lambda sentence: (sizes[sentence], sentence))
    order += order[-1:] * (-len(order) % _BATCH_SIZE)
    batches = []
    for start in range(0, len(order), _BATCH_SIZE):
        group = order[start : start + _BATCH_SIZE]
        length = next((n for n in _LENGTHS if n >= sizes[group[-1]]), _LENGTHS[-1])
        batches.append(tokenize(group, length))
    return order, batches
