"""The base of observers that choose their range from the whole distribution."""

import numpy as np

from jaxint8._calibration.histogram import Histogram


class FromHistogram:
    def __init__(self) -> None:
        self._histogram = Histogram()

    def update(self, values: np.ndarray) -> None:
        self._histogram.update(values)

    def range(self) -> tuple[float, float]:
        low, high = self._histogram.extent()
        if low == high:
            return low, high
        chosen = self._choose(low, high)
        # Data that is nearly all zeros must not lose its other values to an empty range.
        return chosen if any(chosen) else (low, high)

    def _choose(self, low: float, high: float) -> tuple[float, float]:
        raise NotImplementedError
