"""Rounds a matrix to an integer grid, with the remedies that were fitted for it.

SmoothQuant-style smoothing centres and rescales each input channel, and folds the inverse into the
weights and the bias, so that a few outlier channels do not take the whole 8-bit range. A
QuaRot-style rotation may follow it. GPTQ-style error feedback rounds the weights so that their
errors cancel. Bias correction removes the mean error that is left.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxint8._calibration.statistics import Moments
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.formats.interface import Tensors
from jaxint8._numerics.rotation import asks_for_rotation, rotate_if_asked
from jaxint8._rounding.error_feedback import Feedback
from jaxint8._rounding.rounders import Rounder
from jaxint8._runtime.workers import MOST_WORKERS

_FEWEST_SIGHTINGS = 16
_WEIGHTS_AT_ONCE = 1 << 18  # Temporaries of this size stay in cache.


def well_seen_inputs(fitted: Moments) -> np.ndarray:
    """Returns a mask of the channels that varied and were nonzero often enough to fit to.

    The other channels may do anything later, so nothing is fitted to them.
    """
    return (fitted.active >= _FEWEST_SIGHTINGS) & (fitted.lows < fitted.highs)


def relative(sizes: np.ndarray) -> np.ndarray:
    # A channel that was small in calibration may be large later, so none is amplified much.
    sizes = sizes.astype(np.float64)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.maximum(sizes / typical, 0.25)


def balance(
    weight_sizes: np.ndarray, input_sizes: np.ndarray, well_seen: np.ndarray, share: float
) -> np.ndarray:
    """Returns smoothing factors that move `share` of the inputs' imbalance into the weights."""
    factors = weight_sizes ** (1 - share) / input_sizes**share
    return np.where(well_seen, factors, np.minimum(1 / input_sizes**share, 1))


def column_blocks(
    kernel: np.ndarray, groups: int = 1, order: Literal["C", "K"] = "C"
) -> Iterator[np.ndarray]:
    """Yields a few columns at a time in float32, so that no copy of a whole matrix is needed.

    The order "K" keeps the kernel's own, and so copies nothing of a float32 kernel.
    A kernel with groups is small, and its columns read different inputs, so it stays whole.
    """
    width = kernel.shape[1] if groups > 1 else max(_WEIGHTS_AT_ONCE // len(kernel) // 128, 1) * 128
    for first in range(0, kernel.shape[1], width):
        yield np.asarray(kernel[:, first : first + width], np.float32, order)


def joined(blocks: Sequence[Tensors]) -> Tensors:
    """Concatenates the tensors of several blocks of columns."""
    return {name: np.concatenate([own[name] for own in blocks], -1) for name in blocks[0]}


class Rounded(NamedTuple):
    """A rounded matrix, with two terms for its bias: for the centring, and for the mean error."""

    tensors: Tensors
    centring: np.ndarray
    correction: np.ndarray

    def offset(self, corrects_bias: bool) -> np.ndarray:
        return self.centring + self.correction if corrects_bias else self.centring


@dataclasses.dataclass(eq=False)
class Rounding:
    """A way to round any matrix that multiplies one input.

    `centres` and `factors` are the smoothing's, for each value under a window.
    """

    rounder: Rounder
    geometry: Filters
    fitted: Moments
    smoothing: np.ndarray | None = None
    feeds_back: bool = False

    def __post_init__(self) -> None:
        neutral = np.array([[0], [1]], np.float32).repeat(self.geometry.channels, 1)
        smoothing = neutral if self.smoothing is None else self.smoothing
        self.centres, self.factors = self.geometry.by_window(smoothing).reshape(2, -1)
        self.by_weight = self.geometry.by_weight(smoothing[1])
        self.trusted = self.factors * well_seen_inputs(self.fitted)

    def _rotated(self, x: np.ndarray, axis: int) -> np.ndarray:
        return np.asarray(rotate_if_asked(x, axis, self.smoothing))

    def smoothed(self, rows: np.ndarray) -> np.ndarray:
        return self._rotated((rows - self.centres) * self.factors, 1)

    def folded(self, kernel: np.ndarray) -> np.ndarray:
        """Returns the matrix that gives the kernel's product from smoothed rows."""
        return self._rotated(kernel / self.by_weight, 0)

    def unfolded(self, matrix: np.ndarray) -> np.ndarray:
        return self._rotated(matrix, 0) * self.by_weight

    def second_moments(self) -> list[np.ndarray]:
        """Returns the diagonal blocks of the smoothed rows' second moments."""
        blocks = self.fitted.second(self.centres, self.trusted)
        if not asks_for_rotation(self.smoothing):
            return blocks
        for block in blocks:
            # Mixed with the others, a channel of no energy would be where all their errors go.
            energies = np.diag(block)
            usual = np.median(energies[energies > 0]) if (energies > 0).any() else 0
            np.fill_diagonal(block, np.where(energies > 0, energies, usual))
        return [self._rotated(self._rotated(block, 0), 1) for block in blocks]

    @functools.cached_property
    def _means(self) -> np.ndarray:
        means = (self.fitted.means - self.centres) * self.trusted
        return self._rotated(means[:, None], 0)[:, 0]

    def _times(self, window: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return self.geometry.multiply(window[None], matrix)[0]

    def _of_block(self, kernel: np.ndarray, corrects_bias: bool) -> Rounded:
        folded = self.folded(kernel)
        feedback = sweeps_of(self) if self.feeds_back else ()
        tensors = self.rounder.round(folded, not self.geometry.is_depthwise, feedback)
        centring = self._times(self.centres, kernel)
        if not corrects_bias:
            return Rounded(tensors, centring, np.zeros_like(centring))
        moved = folded - self.rounder.format.matrix(tensors, len(kernel))
        return Rounded(tensors, centring, self._times(self._means, moved))

    def of(self, kernel: np.ndarray, corrects_bias: bool) -> Rounded:
        blocks = (
            self._of_block(own, corrects_bias)
            for own in column_blocks(kernel, self.geometry.groups)
        )
        tensors, *offsets = zip(*blocks, strict=True)
        return Rounded(joined(tensors), *map(np.concatenate, offsets))


# Few are cached: they are large, and each thread rounds one input's matrices one after another.
@functools.lru_cache(maxsize=MOST_WORKERS)
def sweeps_of(rounding: Rounding) -> list[Feedback]:
    rows, rotated = rounding.fitted.count, asks_for_rotation(rounding.smoothing)
    return [rounding.rounder.feedback_for(own, rows, rotated) for own in rounding.second_moments()]
