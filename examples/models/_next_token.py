"""Batching and scoring shared by the language models."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from examples.models import Example, _pydoc_text

_BATCH_SHAPE = (2, 128)


def windows(
    ids: np.ndarray, shape: tuple[int, int], max_batches: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Cuts a token stream into batches of inputs and of their next tokens, each of `shape`.

    Rows do not overlap, and are spread over the whole stream to sample more than its start.
    """
    rows, length = shape
    available = (len(ids) - 1) // length
    batches = min(max_batches, available // rows)
    if batches < 1:
        raise ValueError(f"A batch of {shape} needs {rows * length + 1} tokens, got {len(ids)}.")
    starts = np.arange(batches * rows) * available // (batches * rows) * length
    index = starts.reshape(batches, rows, 1) + np.arange(length)
    return list(ids[index]), list(ids[index + 1])


def score(outputs: Sequence[Any], targets: Sequence[np.ndarray]) -> dict[str, float]:
    """Returns perplexity and top-1 accuracy of logits [B, T, V] against targets [B, T]."""
    losses, hits = [], []
    for output, batch in zip(outputs, targets, strict=True):
        # One row at a time: with a large vocabulary, temporaries for all logits take gigabytes.
        for logits, target in zip(np.asarray(output, np.float32), batch, strict=True):
            shifted = logits - logits.max(-1, keepdims=True)
            log_total = np.log(np.exp(shifted).sum(-1, dtype=np.float64))
            losses.append(log_total - shifted[np.arange(len(target)), target])
            hits.append(logits.argmax(-1) == target)
    return {"perplexity": float(np.exp(np.mean(losses))), "top1_pct": float(100 * np.mean(hits))}


def example(model: Any, tokenizer: Any, text_file: str | Path | None) -> Example:
    """Returns an `Example` that calibrates on a third of `text_file` and scores the rest.

    Each batch yields about 50 MB of logits.
    """
    if text_file is None:
        texts = _pydoc_text.texts()
    else:
        text = Path(text_file).read_text(encoding="utf-8")
        texts = text[: len(text) // 3], text[len(text) // 3 :]
    calibration_ids, eval_ids = (np.array(tokenizer.encode(own).ids, np.int32) for own in texts)
    calibration, _ = windows(calibration_ids, _BATCH_SHAPE, 8)
    inputs, targets = windows(eval_ids, _BATCH_SHAPE, 16)
    return Example(model, None, calibration, inputs, partial(score, targets=targets))
