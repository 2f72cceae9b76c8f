"""Rounds weights one input at a time, and lets other inputs make up for each one's error.

Inputs are correlated, so an error on one weight can be partly cancelled by the weights of similar
inputs. The first sweep is the idea of GPTQ (Frantar et al., 2022), and later ones are coordinate
descent on the same error. The grid and its headroom stay the same.
"""

import numpy as np

from jaxint8._numerics.headroom import GROUP

_LEAST_SHRINKAGE = 0.02
# An input that was quiet may not be later, so it takes on little of the loud ones' errors.
_DAMPING = 0.01
_REFINEMENTS = 2
_RUN = 32  # Inputs that receive the others' errors in one matrix product.


def _feedbacks(moments: np.ndarray, rows: int) -> list[np.ndarray]:
    """For each sweep, a matrix whose `[k, j]` is how much of input j's error goes to input k."""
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
    from_earlier = np.tril((upper / np.diag(upper)).T, -1).astype(np.float32)
    from_all = (correlations * spread / spread[:, None]).astype(np.float32)
    return [from_earlier, *[from_all] * _REFINEMENTS]


def _sweep(exact: np.ndarray, values: np.ndarray, errors: np.ndarray, feedback: np.ndarray) -> None:
    for first in range(0, len(exact), _RUN):
        targets = exact[first : first + _RUN] + feedback[first : first + _RUN] @ errors
        changes = np.empty_like(targets)
        for k, target in enumerate(targets, first):
            if k % GROUP == 0:
                group = values[k : k + GROUP]
                lowest, highest = (
                    -127 - np.minimum(group, 0).sum(0),
                    127 - np.maximum(group, 0).sum(0),
                )
            target += feedback[k, first:k] @ changes[: k - first]
            lowest += np.minimum(values[k], 0)
            highest += np.maximum(values[k], 0)
            values[k] = np.minimum(np.maximum(np.rint(target), lowest), highest)
            lowest -= np.minimum(values[k], 0)
            highest -= np.maximum(values[k], 0)
            changes[k - first] = exact[k] - values[k] - errors[k]
        errors[first : first + _RUN] += changes


def round_with_feedback(steps: np.ndarray, moments: list[np.ndarray], rows: int) -> np.ndarray:
    """Rounds `[K, N]` weights, given in steps of their grid, to int8.

    `moments` are the diagonal blocks of the inputs' second moments, estimated from `rows` rows.
    """
    rounded = []
    ends = np.cumsum([len(block) for block in moments])
    for block, exact in zip(moments, np.split(np.ascontiguousarray(steps), ends[:-1]), strict=True):
        values, errors = np.zeros((2, *exact.shape), np.float32)
        for feedback in _feedbacks(block, rows):
            _sweep(exact, values, errors, feedback)
        rounded.append(values.astype(np.int8))
    return np.concatenate(rounded)
