"""The min-max observer, whose range clips nothing."""

import numpy as np


class MinMax:
    """Chooses the range from the smallest to the largest value seen."""

    def __init__(self) -> None:
        self._low, self._high = np.inf, -np.inf

    def update(self, values: np.ndarray) -> None:
        self._low = min(self._low, float(np.min(values, initial=np.inf)))
        self._high = max(self._high, float(np.max(values, initial=-np.inf)))

    def range(self) -> tuple[float, float]:
        return (self._low, self._high) if self._low <= self._high else (0.0, 0.0)
