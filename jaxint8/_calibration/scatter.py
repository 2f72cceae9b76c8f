"""Stores a finished calibration's covariances in a quarter of the bytes that gathering them took.

In float32 they would take half as much as the INT8 weights of a language model.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

_LEVELS = np.float32(32767)


@functools.lru_cache(maxsize=4)
def _below_diagonal(size: int) -> np.ndarray:
    return np.tri(size, k=-1, dtype=bool)


def _blocks(scatter: np.ndarray) -> Iterator[np.ndarray]:
    for first in range(0, len(scatter), scatter.shape[1]):
        rows = scatter[first : first + scatter.shape[1]]
        yield rows[:, : len(rows)]


def _levels(block: np.ndarray) -> np.ndarray:
    spreads = np.sqrt(np.where(block.diagonal() > 0, block.diagonal(), np.float32(np.inf)))
    levels = (block / spreads[:, None] * (_LEVELS / spreads))[_below_diagonal(len(block))]
    return np.rint(levels.clip(-_LEVELS, _LEVELS)).astype(np.int16)


class CompactScatter:
    """Stores stacked symmetric blocks as their diagonals and int16 correlations."""

    def __init__(self, scatter: np.ndarray) -> None:
        self.shape, self.size = scatter.shape, scatter.size
        blocks = list(_blocks(scatter))
        self.diagonal = np.abs(np.concatenate([block.diagonal() for block in blocks]))
        self.levels = np.concatenate(list(map(_levels, blocks)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        scatter, diagonal, levels = np.zeros(self.shape, np.float32), self.diagonal, self.levels
        for block in _blocks(scatter):
            own_diagonal, diagonal = np.split(diagonal, [size := len(block)])
            half, spreads = np.zeros((size, size), np.float32), np.sqrt(own_diagonal)
            half[_below_diagonal(size)], levels = np.split(levels, [size * (size - 1) // 2])
            half *= spreads / _LEVELS
            half *= spreads[:, None]
            np.fill_diagonal(np.add(half, half.T, out=block), own_diagonal)
        return np.asarray(scatter, dtype)
