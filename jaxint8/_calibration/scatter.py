"""The covariances of a finished calibration, in a quarter of the bytes that gathering them took.

In float32 they would take half as much as the INT8 weights of a language model.
"""

import functools
from typing import Any

import numpy as np

_LEVELS = np.float32(32767)


@functools.lru_cache(maxsize=4)
def _below_diagonal(size: int) -> np.ndarray:
    return np.tri(size, k=-1, dtype=bool)


class CompactScatter:
    """Stands for symmetric blocks, one on another, as their diagonals and int16 correlations."""

    def __init__(self, scatter: np.ndarray) -> None:
        self.shape, self.size = scatter.shape, scatter.size
        self._blocks = []
        for first in range(0, len(scatter), scatter.shape[1]):
            rows = scatter[first : first + scatter.shape[1]]
            diagonal = np.abs(rows.diagonal())
            spreads = np.sqrt(np.where(diagonal > 0, diagonal, np.float32(np.inf)))
            levels = rows[:, : len(rows)] / spreads[:, None]
            levels = (levels * (_LEVELS / spreads))[_below_diagonal(len(rows))]
            self._blocks.append(
                (diagonal, np.rint(levels.clip(-_LEVELS, _LEVELS)).astype(np.int16))
            )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        scatter, first = np.zeros(self.shape, np.float32), 0
        for diagonal, levels in self._blocks:
            size, spreads = len(diagonal), np.sqrt(diagonal)
            half = np.zeros((size, size), np.float32)
            half[_below_diagonal(size)] = levels
            half *= spreads / _LEVELS
            half *= spreads[:, None]
            block = np.add(half, half.T, out=scatter[first : first + size, :size])
            np.fill_diagonal(block, diagonal)
            first += size
        return np.asarray(scatter, dtype)
