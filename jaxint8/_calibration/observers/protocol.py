"""The protocol that every observer implements."""

from typing import Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class Observer(Protocol):
    """Chooses the static range of one input. Calibration deep-copies it for each input."""

    def update(self, values: np.ndarray) -> None:
        """Takes in finite float32 `[rows, K]` values. It should keep a state of fixed size."""

    def range(self) -> tuple[float, float]:
        """Returns `(low, high)`. It is then widened to hold zero, and other values are clipped."""
