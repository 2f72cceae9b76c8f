"""Rounds weights one input at a time, and lets other inputs make up for each one's error.

Inputs are correlated, so an error on one weight can be partly cancelled by the weights of similar
inputs. The first sweep is the idea of GPTQ (Frantar et al., 2022), and later ones are coordinate
descent on the same error. The grid and its headroom stay the same.
"""

from collections.abc import Sequence

import numpy as np

from jaxint8._runtime import extension
from jaxint8._runtime.threads import own_threads

_LEAST_SHRINKAGE = 0.02
# An input that was quiet may not be later, so it takes on little of the loud ones' errors.
_DAMPING = 0.01
_REFINEMENTS = 2

Sweeps = list[np.ndarray]


def sweeps_for(moments: np.ndarray, rows: int) -> Sweeps:
    """For each sweep, a matrix whose `[k, j]` is how much of input j's error goes to input k.

    `moments` are the second moments of a block of inputs, estimated from `rows` rows.
    """
    size = len(moments)
    energies = np.maximum(np.diag(moments), 0)
    spread = np.sqrt(energies + _DAMPING * np.median(energies) + 1e-60)
    correlations = moments / np.outer(spread, spread)
    np.fill_diagonal(correlations, 0)
    # Shrunk by the share that sampling noise explains, so independent inputs get no feedback.
    noise = size * size / rows / (np.square(correlations).sum() + 1e-30)
    correlations *= 1 - np.clip(noise, _LEAST_SHRINKAGE, 1)
    upper = np.linalg.cholesky(correlations[::-1, ::-1] + np.eye(size))[::-1, ::-1]
    upper = upper * spread[:, None]
    from_earlier = np.tril((upper / np.diag(upper)).T, -1).astype(np.float32, order="C")
    from_all = (correlations * spread / spread[:, None]).astype(np.float32)
    return [from_earlier, *[from_all] * _REFINEMENTS]


def can_feed_back() -> bool:
    return extension.without_handlers() is not None


def round_with_feedback(steps: np.ndarray, blocks: Sequence[Sweeps]) -> np.ndarray:
    """Rounds `[K, N]` weights, given in steps of their grid, to int8, block by block of inputs."""
    native = extension.without_handlers()
    assert native
    steps, rounded, first = np.ascontiguousarray(steps, np.float32), np.empty(steps.shape, "i1"), 0
    for sweeps in blocks:
        rows = slice(first, first := first + len(sweeps[0]))
        native.round_with_feedback(steps[rows], sweeps, rounded[rows], own_threads())
    return rounded
