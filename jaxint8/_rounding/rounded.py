"""A matrix on the int8 grid, with the remedies that were fitted for it.

Smoothing centres and rescales each input channel, and folds the inverse into the weights and the
bias, so that a few outlier channels do not take the whole 8-bit range. Error feedback rounds the
weights so that their errors cancel. Bias correction removes the mean error that is left.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxint8._calibration.statistics import Moments
from jaxint8._numerics.headroom import quantize_columns
from jaxint8._rounding.error_feedback import round_with_feedback

_FEWEST_SIGHTINGS = 16


def well_seen_inputs(fitted: Moments) -> np.ndarray:
    """The other channels may do anything later, so nothing is fitted to them."""
    return (fitted.active >= _FEWEST_SIGHTINGS) & (fitted.lows < fitted.highs)


def relative(sizes: np.ndarray) -> np.ndarray:
    # A channel that was quiet in calibration may not be later, so none is amplified much.
    sizes = sizes.astype(np.float64)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.maximum(sizes / typical, 0.25)


def balance(
    weight_sizes: np.ndarray, input_sizes: np.ndarray, well_seen: np.ndarray, share: float
) -> np.ndarray:
    """Factors that move this share of the inputs' imbalance into the weights."""
    factors = weight_sizes ** (1 - share) / input_sizes**share
    return np.where(well_seen, factors, np.minimum(1 / input_sizes**share, 1))


def smoothings(
    kernels: Sequence[np.ndarray], fitted: Moments, centred: bool
) -> Iterator[np.ndarray]:
    """Candidates for an input that all the kernels multiply."""
    norms = [np.sqrt(np.einsum("kn,kn->k", k, k, dtype=np.float64)) for k in kernels]
    weight_sizes = np.sqrt(np.mean([relative(norm) ** 2 for norm in norms], 0))
    well_seen = well_seen_inputs(fitted)
    centres = np.where(well_seen & centred, fitted.means, 0)
    input_sizes = relative(np.maximum(fitted.highs - centres, centres - fitted.lows))
    for share in (0.5, 0.75):
        factors = balance(weight_sizes, input_sizes, well_seen, share)
        yield np.stack([centres, factors]).astype(np.float32)
    if centred:
        yield np.stack([centres, np.ones_like(centres)]).astype(np.float32)


class Rounded:
    def __init__(
        self, kernel: np.ndarray, fitted: Moments, smoothing: np.ndarray | None, feeds_back: bool
    ) -> None:
        self.smoothing, self.feeds_back = smoothing, feeds_back
        centres = np.zeros(len(kernel), np.float32) if smoothing is None else smoothing[0]
        self.factors: np.ndarray = centres + 1 if smoothing is None else smoothing[1]
        folded, trusted = kernel / self.factors[:, None], self.factors * well_seen_inputs(fitted)
        self.values, self.scales = quantize_columns(folded)
        if feeds_back:
            moments = fitted.second(centres, trusted)
            self.values = round_with_feedback(folded / self.scales, moments, fitted.count)
        self.matrix = self.values * self.scales
        self._centring = centres @ kernel
        self._correction = ((fitted.means - centres) * trusted) @ (folded - self.matrix)

    def offset(self, corrects_bias: bool) -> np.ndarray:
        """What is added to the bias."""
        return self._centring + self._correction if corrects_bias else self._centring
