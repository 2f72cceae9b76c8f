"""A byte-level LSTM language model in linen: Embed 64, LSTM 256-256, Dense 256.

Weights: `pydoc_lm.npz`, written by `train_pydoc_lm.py` under Python 3.11.
Data: Python's own help topics (Python Software Foundation, PSF License 2.0). They change
between Python versions, and so do the scores.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.typing import ArrayLike

from examples.models import Example, _next_token
from examples.models._pydoc_text import texts

CHECKPOINT = Path(__file__).with_name("pydoc_lm.npz")

Carries = tuple[tuple[jax.Array, jax.Array], ...]
"""One (cell, hidden) pair for each layer."""

_VOCABULARY = 256
_EMBEDDING = 64
_HIDDEN = 256
_LAYERS = 2
_BATCH_SHAPE = (16, 128)


class PydocLM(nn.Module):
    """Predicts the next byte. Both methods name their layers alike, so they share weights."""

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        """Maps ids [B, T] to logits [B, T, 256]."""
        x = nn.Embed(_VOCABULARY, _EMBEDDING, name="embed")(ids)
        for i in range(_LAYERS):
            x = nn.RNN(nn.OptimizedLSTMCell(_HIDDEN, name=f"lstm{i}"))(x)
        return nn.Dense(_VOCABULARY, name="head")(x)

    @nn.compact
    def step(self, carries: Carries, ids: jax.Array) -> tuple[Carries, jax.Array]:
        """Consumes one byte for each stream, ids [B]; returns new carries and logits [B, 256]."""
        x = nn.Embed(_VOCABULARY, _EMBEDDING, name="embed")(ids)
        updated = []
        for i in range(_LAYERS):
            carry, x = nn.OptimizedLSTMCell(_HIDDEN, name=f"lstm{i}")(carries[i], x)
            updated.append(carry)
        return tuple(updated), nn.Dense(_VOCABULARY, name="head")(x)


def initial_carries(batch_size: int) -> Carries:
    """Returns the state from which `PydocLM.step` matches `PydocLM.__call__`."""
    shape = (batch_size, _HIDDEN)
    return tuple(
        (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)) for _ in range(_LAYERS)
    )


def encode(text: str) -> np.ndarray:
    """Returns the UTF-8 bytes of `text` as int32 ids."""
    return np.frombuffer(text.encode(), np.uint8).astype(np.int32)


def decode(ids: ArrayLike | Sequence[int]) -> str:
    """Inverts `encode`. Sampled bytes need not be valid UTF-8, so bad ones become U+FFFD."""
    return np.asarray(ids).astype(np.uint8).tobytes().decode(errors="replace")


def pretrained() -> tuple[PydocLM, dict[str, Any]]:
    """Returns the model and its float32 variables."""
    with np.load(CHECKPOINT) as stored:
        flat = {name: jnp.asarray(stored[name], jnp.float32) for name in stored.files}
    return PydocLM(), {"params": unflatten_dict(flat, sep="/")}


def load() -> Example:
    """Calibrates on training text and scores held-out text, in batches of [16, 128] ids."""
    train, held_out = texts()
    calibration, _ = _next_token.windows(encode(train), _BATCH_SHAPE, 8)
    inputs, targets = _next_token.windows(encode(held_out), _BATCH_SHAPE, 16)

    def metric_fn(outputs: Sequence[Any]) -> dict[str, float]:
        scores = _next_token.score(outputs, targets)
        return {**scores, "bits_per_byte": float(np.log2(scores["perplexity"]))}

    return Example(*pretrained(), calibration, inputs, metric_fn)
