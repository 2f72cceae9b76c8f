"""GPTQ-style error feedback: other inputs' weights make up for each weight's rounding error.

Inputs are correlated, so an error on one weight can be partly cancelled by the weights of similar
inputs. The first sweep is the idea of GPTQ (Frantar et al., 2022), and later ones are coordinate
descent on the same error. The grid and its headroom stay the same.

At four bits there is one sweep, which also chooses each group's step and zero point.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxint8._numerics.formats import int4
from jaxint8._runtime import extension
from jaxint8._runtime.workers import lapack, threads_for_one_item

# An input that was small in calibration may be large later, so it takes little of others' errors.
_DAMPING = 0.01


class Feedback(NamedTuple):
    """The error feedback coefficients of one block of inputs.

    Attributes:
        sweeps: One matrix per sweep, whose `[k, j]` is how much of input j's error goes to input k.
        importance: What each input's squared error costs, once later inputs have made up for it.
    """

    sweeps: Sequence[np.ndarray]
    importance: np.ndarray


def _scaled(matrix: np.ndarray, by_row: np.ndarray, by_column: np.ndarray) -> np.ndarray:
    scaled = np.array(matrix, np.float32, order="C")
    scaled *= by_row.astype(np.float32)[:, None]
    scaled *= by_column.astype(np.float32)
    return scaled


def _upper_factor(correlations: np.ndarray) -> np.ndarray:
    """Returns the upper triangular U for which `U @ U.T` is the correlations with a unit diagonal.

    NumPy's own Cholesky works only in float64, and takes five times as long.
    """
    backwards = correlations[::-1, ::-1].copy()
    np.fill_diagonal(backwards, 1)
    # The transpose is the same matrix, in the order that LAPACK reads.
    lower, failure = lapack().spotrf(backwards.T, lower=True, overwrite_a=True)
    if failure:
        raise np.linalg.LinAlgError("The correlations are not positive definite.")
    return lower[::-1, ::-1]


def feedback_for(
    moments: np.ndarray,
    rows: int,
    least_shrinkage: float,
    refinements: int = 0,
    loudest: float = np.inf,
) -> Feedback:
    """Returns the feedback for a block of inputs, from second moments estimated on `rows` rows.

    An input hands on its error as if its magnitude were at most `loudest` times the median.
    """
    size = len(moments)
    energies = np.maximum(np.diag(moments), 0, dtype=np.float64)
    spread = np.sqrt(energies + _DAMPING * np.median(energies) + 1e-36)
    correlations = _scaled(moments, 1 / spread, 1 / spread)
    np.fill_diagonal(correlations, 0)
    # Correlations shrink by the share that sampling noise explains, so that independent inputs get
    # no feedback.
    noise = size * size / rows / (float(np.vdot(correlations, correlations)) + 1e-30)
    correlations *= np.float32(1 - np.clip(noise, least_shrinkage, 1))
    upper = _upper_factor(correlations)
    usual = np.median(spread[energies > 0]) if energies.any() else spread[0]
    # An input that calibration never saw may matter as much as any.
    importance = np.square(np.diag(upper) * np.where(energies > 0, spread / usual, 1))
    spread = np.minimum(spread, loudest * usual)
    from_earlier = _scaled(upper.T, 1 / (np.diag(upper) * spread), spread)
    np.fill_diagonal(from_earlier, 0)
    sweeps = [from_earlier]
    if refinements:
        sweeps += [_scaled(correlations, 1 / spread, spread)] * refinements
    return Feedback(sweeps, np.minimum(importance, 1e12))


def can_feed_back() -> bool:
    return extension.without_handlers() is not None


def round_with_feedback(steps: np.ndarray, blocks: Sequence[Feedback]) -> np.ndarray:
    """Rounds `[K, N]` weights, given in steps of their grid, to int8, block by block of inputs."""
    native = extension.without_handlers()
    assert native
    steps, rounded, first = np.ascontiguousarray(steps, np.float32), np.empty(steps.shape, "i1"), 0
    for sweeps, _ in blocks:
        rows = slice(first, first := first + len(sweeps[0]))
        native.round_with_feedback(steps[rows], sweeps, rounded[rows], threads_for_one_item())
    return rounded


def round_to_int4(steps: np.ndarray, blocks: Sequence[Feedback]) -> tuple[np.ndarray, np.ndarray]:
    """Rounds `[K, N]` weights, given in int8 steps, to 4-bit codes and each group's byte.

    Each block but the last has whole groups. With no blocks, the weights' own error is minimized.
    """
    native, (depth, columns) = extension.without_handlers(), steps.shape
    assert native
    steps, codes, first = np.ascontiguousarray(steps, np.float32), np.empty(steps.shape, "u1"), 0
    groups = np.empty((int4.groups_in(depth), columns), np.uint8)
    for sweeps, importance in blocks or [Feedback((), np.ones(depth))]:
        rows = slice(first, first := first + len(importance))
        results = codes[rows], groups[int4.groups_in(rows.start) : int4.groups_in(rows.stop)]
        feedback = sweeps[0] if sweeps else None
        native.round_to_int4(
            steps[rows], feedback, importance.tolist(), *results, threads_for_one_item()
        )
    return codes, groups
