"""Limits a smoothing, so that it adds little error on inputs unlike the calibration data.

Smoothing moves an outlier channel's magnitude into its weights, which coarsens the weights beside
them. That pays only while the channel is large. So each output's expected error is worked out for
the input that smoothing cannot help, whose channels all have one magnitude, and it may not grow
much.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxint8._calibration.statistics import Extremes
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.rotation import BLOCK, rotate
from jaxint8._rounding.rounded import column_blocks

# These limits on a factor's ratio to the median factor are tried in turn.
_SPREADS = (np.inf, 16, 8, 4, 2.8, 2, 1.4)
_USUAL_ERROR = 0.012  # An output with a lower relative error may grow as if it had this much.
_VERY_SMALL = 1 / 16  # A weight is very small below this share of its column's largest.
_LARGEST_WEIGHT = 100  # Headroom leaves the largest weight about this many of the 127 steps.
_LARGEST_ROTATED = 4  # The largest rotated weight is taken as this many times its block's RMS.


def _blocks(kernels: Sequence[np.ndarray], geometry: Filters) -> Iterator[np.ndarray]:
    return (block for kernel in kernels for block in column_blocks(kernel, geometry.groups, "K"))


def _squared_errors(
    matrix: np.ndarray, factors: np.ndarray, step: float, rotates: bool
) -> np.ndarray:
    """Returns each column's squared error from rounding its weights and rounding the input."""
    folded = matrix / factors
    np.square(folded, out=folded)
    whole = len(matrix) // BLOCK * BLOCK * rotates
    by_block, rest = folded[:whole].reshape(-1, BLOCK, matrix.shape[1]).sum(1), folded[whole:]
    rotated = by_block.max(0, initial=0) * (_LARGEST_ROTATED**2 / BLOCK)
    largest = np.maximum(rotated, rest.max(0, initial=0))
    from_weights = largest / _LARGEST_WEIGHT**2 * np.square(factors).sum(0)
    return (from_weights + step**2 * (by_block.sum(0) + rest.sum(0))) / 12


class WorstCase:
    """Bounds the error that a smoothing can add to the matrices that multiply one input."""

    def __init__(self, kernels: Sequence[np.ndarray], geometry: Filters) -> None:
        self._kernels, self._geometry, channels = kernels, geometry, geometry.channels
        self._even_rows = np.random.default_rng(0).standard_normal((16, channels), np.float32)
        signals = np.concatenate(
            [np.einsum("kn,kn->n", own, own) for own in _blocks(kernels, geometry)]
        )
        plain = self._errors(np.ones(channels, np.float32))
        self._plain = np.maximum(plain, _USUAL_ERROR**2 * signals + 1e-45)
        self._growths: dict[bytes, float] = {}

    def _errors(self, factors: np.ndarray) -> np.ndarray:
        rows, rotates = self._even_rows * factors, bool(factors[0] < 0)
        step = 2 * np.abs(rotate(rows, 1) if rotates else rows).max(1).mean() / 255
        by_weight, blocks = (
            self._geometry.by_weight(factors),
            _blocks(self._kernels, self._geometry),
        )
        return np.concatenate([_squared_errors(own, by_weight, step, rotates) for own in blocks])

    def _growth(self, factors: np.ndarray) -> float:
        if (key := factors.tobytes()) not in self._growths:
            ratios = self._errors(factors) / self._plain
            self._growths[key] = float(np.sqrt(ratios.max()))
        return self._growths[key]

    def limited(self, smoothing: np.ndarray, growth: float) -> np.ndarray | None:
        """Returns the smoothing, its factors clipped until no error grows over `growth` times.

        That is the same object if it needs no clipping, and None if no clipping is enough.
        """
        centres, factors = smoothing
        middle = np.median(sizes := np.abs(factors))
        for spread in _SPREADS:
            own = np.copysign(np.clip(sizes, middle / spread, middle * spread), factors)
            if self._growth(own) <= growth:
                return smoothing if np.array_equal(own, factors) else np.stack([centres, own])
        return None


def for_unknown_inputs(kernel: np.ndarray, geometry: Filters) -> np.ndarray:
    """Returns a smoothing that scales each input by the magnitude of its weights.

    The range then follows each input's effect on the outputs, whatever its units.
    """
    kernel = np.abs(np.asarray(kernel, np.float32))
    shares = kernel / np.maximum(kernel.max(0), 1e-30)
    factors = np.maximum(geometry.by_channel(geometry.by_group(shares).max(2)).max(0), 1e-12)
    return np.stack([np.zeros_like(factors), factors])


def caps_for_unseen_inputs(
    kernels: Sequence[np.ndarray], geometry: Filters, seen: Extremes
) -> np.ndarray | None:
    """Returns caps on the factors of inputs that were always zero and have very small weights.

    Each is capped at its `for_unknown_inputs` factor, and the result is None if there are no such
    inputs. That covers an expert whose weights are some rows of a larger matrix.
    """
    unseen = (seen.lows == 0) & (seen.highs == 0)
    if not unseen.any():
        return None
    sizes = np.max([for_unknown_inputs(own, geometry)[1] for own in _blocks(kernels, geometry)], 0)
    capped = unseen & (sizes < _VERY_SMALL)
    return np.where(capped, sizes, np.float32(np.inf)) if capped.any() else None
