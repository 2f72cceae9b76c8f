"""The MSE observer, whose range has the least squared error."""

import numpy as np

from jaxint8._calibration.observers.from_histogram import FromHistogram


class MSE(FromHistogram):
    """Balances the error of clipping each tail against that of rounding the rest."""

    def _choose(self, low: float, high: float) -> tuple[float, float]:
        left, right, counts = self._histogram.intervals()
        centres = (left + right) / 2
        shrink = np.geomspace(1, 1e-3, 200)
        lows, highs = min(low, 0) * shrink, max(high, 0) * shrink
        below = np.array([counts @ np.minimum(centres - bound, 0) ** 2 for bound in lows])
        above = np.array([counts @ np.maximum(centres - bound, 0) ** 2 for bound in highs])
        steps = (highs[None] - lows[:, None]) / 255
        # Zero is always exact.
        errors = below[:, None] + above[None] + counts[centres != 0].sum() * steps**2 / 12
        best_low, best_high = np.unravel_index(errors.argmin(), errors.shape)
        return max(float(lows[best_low]), low), min(float(highs[best_high]), high)
