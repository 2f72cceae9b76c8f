"""Rounds weights one input at a time, and lets later inputs make up for earlier ones' errors.

Inputs are correlated, so an error on one weight can be partly cancelled by the weights of similar
inputs. This is the idea of GPTQ (Frantar et al., 2022). The grid and its headroom stay the same.
"""

import numpy as np

from jaxint8._numerics.headroom import GROUP

_LEAST_SHRINKAGE = 0.02
_RUN = 32  # Inputs whose errors are passed on in one matrix product.


def _feedback(moments: np.ndarray, rows: int) -> np.ndarray:
    """`[k, j]` is how much of input j's error goes to the later input k."""
    size = len(moments)
    spread = np.sqrt(np.maximum(np.diag(moments), 0))
    spread = np.maximum(spread, 0.01 * np.median(spread) + 1e-30)
    correlations = moments / np.outer(spread, spread)
    np.fill_diagonal(correlations, 0)
    # Shrunk by the share that sampling noise explains, so independent inputs get no feedback.
    noise = size * size / rows / (np.square(correlations).sum() + 1e-30)
    shrunk = correlations * (1 - np.clip(noise, _LEAST_SHRINKAGE, 1)) + np.eye(size)
    upper = np.linalg.cholesky(shrunk[::-1, ::-1])[::-1, ::-1] * spread[:, None]
    return np.tril((upper / np.diag(upper)).T, -1).astype(np.float32)


def round_with_feedback(steps: np.ndarray, moments: list[np.ndarray], rows: int) -> np.ndarray:
    """Rounds `[K, N]` weights, given in steps of their grid, to int8.

    `moments` are the diagonal blocks of the inputs' second moments, estimated from `rows` rows.
    """
    values = np.empty(steps.shape, np.int8)
    start = 0
    for block in moments:
        feedback, exact = _feedback(block, rows), steps[start : start + len(block)]
        errors = np.zeros_like(exact)
        for first in range(0, len(block), _RUN):
            run = slice(first, first + _RUN)
            targets = exact[run] + feedback[run, :first] @ errors[:first]
            for k, target in enumerate(targets, first):
                if k % GROUP == 0:
                    lowest, highest = np.full((2, len(target)), [[-127], [127]], np.float32)
                target += feedback[k, first:k] @ errors[first:k]
                value = np.minimum(np.maximum(np.rint(target), lowest), highest)
                lowest -= np.minimum(value, 0)
                highest -= np.maximum(value, 0)
                values[start + k], errors[k] = value, exact[k] - value
        start += len(block)
    return values
