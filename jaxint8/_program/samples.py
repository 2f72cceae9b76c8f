"""Which pixels a resampling takes along one axis, as resizing, padding and cropping do."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

PADDING = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """The weighted input pixels that make each output along one axis.

    Both arrays are `[outputs, taps]`. A pixel's number is the sum of its offsets on all axes.
    """

    offsets: np.ndarray
    weights: np.ndarray

    @staticmethod
    def taking(offsets: np.ndarray) -> "Samples":
        return Samples(np.asarray(offsets, np.int64)[:, None], np.ones((len(offsets), 1), "f"))

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def taps(self) -> int:
        return self.offsets.shape[1]

    @functools.cached_property
    def _key(self) -> tuple[int, bytes, bytes]:
        return self.taps, self.offsets.tobytes(), self.weights.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Samples) and self._key == other._key

    def spaced(self, stride: int) -> "Samples":
        """Returns the samples for an axis whose pixels are `stride` apart."""
        return Samples(np.where(self.offsets < 0, PADDING, self.offsets * stride), self.weights)

    def after(self, earlier: "Samples") -> "Samples":
        """Returns the composition that takes these samples from the pixels that `earlier` makes."""
        is_padding = (self.offsets < 0)[..., None]
        offsets = np.where(is_padding, PADDING, earlier.offsets[self.offsets])
        alone = np.arange(earlier.taps) == 0
        weights = self.weights[..., None] * np.where(
            is_padding, alone, earlier.weights[self.offsets]
        )
        return Samples(offsets.reshape(len(self), -1), weights.reshape(len(self), -1))


def merged(axes: Sequence[Samples]) -> Samples:
    """Combines the samples of several axes into those of one flattened axis."""
    whole = Samples.taking(np.zeros(1))
    for inner in axes:
        a, b = whole.offsets[:, None, :, None], inner.offsets[None, :, None, :]
        weights = whole.weights[:, None, :, None] * inner.weights[None, :, None, :]
        shape = len(whole) * len(inner), whole.taps * inner.taps
        offsets = np.where((a < 0) | (b < 0), PADDING, a + b)
        whole = Samples(offsets.reshape(shape), weights.reshape(shape))
    return whole
