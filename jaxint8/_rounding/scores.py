"""Ways to score a rounded product's outputs against the exact ones. Lower is better.

Columns are quantized independently, so a scorer takes only a sample of them. It is called with the
outputs and, for an embedding table, the dequantized columns. It returns a score and a relative
error.
"""

import numpy as np

from jaxint8._numerics.filters import Filters
from jaxint8._rounding.rounded import column_blocks, relative

_MOST_COLUMNS = 128


def _some_columns(kernel: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(kernel[:, :: -(-kernel.shape[1] // _MOST_COLUMNS)], np.float32)


def _squares_by_row(matrix: np.ndarray) -> np.ndarray:
    """Returns each row's sum of squares in float64, added up in float32 if that can hold it."""
    sums = np.einsum("mn,mn->m", matrix, matrix)
    if 1e-25 < sums.max() < 1e35:
        return sums.astype(np.float64)
    return np.einsum("mn,mn->m", matrix, matrix, dtype=np.float64)


def _without_offsets(matrix: np.ndarray) -> np.ndarray:
    matrix = matrix - matrix.mean(0)
    return matrix - matrix.mean(1, keepdims=True)


class RowScore:
    """Scores a dense product both overall and by row, so that large rows cannot hide small ones."""

    def __init__(self, kernel: np.ndarray, rows: np.ndarray) -> None:
        self._kernel, self.columns = kernel, _some_columns(kernel)
        self._exact = rows @ self.columns
        self._energies = _squares_by_row(self._exact)
        self._floor = 0.01 * np.median(self._energies) + 1e-300
        spread = _squares_by_row(_without_offsets(self._exact)).sum()
        self._spread = spread if spread > 1e-10 * self._energies.sum() else np.inf

    def weight_sizes(self) -> np.ndarray:
        """Returns the relative magnitude of each input channel's weights."""
        blocks = column_blocks(self._kernel, order="K")
        return relative(np.sqrt(sum(map(_squares_by_row, blocks))))

    def __call__(self, outputs: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
        errors = outputs - self._exact
        squares = _squares_by_row(errors)
        overall = squares.sum() / (self._energies.sum() + self._floor)
        score = np.sqrt(overall * np.mean(squares / (self._energies + self._floor)))
        if weights is not None:
            # The lookup's error is weighed against that of logits, whose offsets mean nothing.
            centred = _squares_by_row(_without_offsets(errors)).sum() / self._spread
            score, overall = max(score, centred), max(overall, centred)
            moved = weights - self.columns
            score += np.square(moved).sum() / (np.square(self.columns).sum() + 1e-30)
        return float(np.sqrt(score)), float(np.sqrt(overall))


class FeatureScore:
    """Scores each convolution feature against its own spread, as a BatchNorm would scale it."""

    def __init__(self, kernel: np.ndarray, rows: np.ndarray, geometry: Filters) -> None:
        self._geometry = geometry
        self.columns = kernel if geometry.groups > 1 else _some_columns(kernel)
        self._exact = geometry.multiply(rows, self.columns)
        spreads = self._exact.std(0, dtype=np.float64)
        self._importance = 1 / (spreads + 0.1 * np.median(spreads) + 1e-3 * spreads.max() + 1e-30)

    def weight_sizes(self) -> np.ndarray:
        """Returns the relative magnitude of each input channel's weights."""
        squares = self._geometry.by_group(np.square(self.columns * self._importance)).sum(2)
        return relative(np.sqrt(self._geometry.by_channel(squares).sum(0)))

    def __call__(self, outputs: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
        squares = np.square(outputs - self._exact, dtype=np.float64)
        overall = squares.sum() / (np.square(self._exact, dtype=np.float64).sum() + 1e-300)
        return float(np.sqrt(np.mean(squares * self._importance**2))), float(np.sqrt(overall))


Score = RowScore | FeatureScore
