"""A streaming histogram that needs no range in advance."""

import numpy as np

# Bins are the top bits of a float32: 256 for each power of two. They never move, so the counts do
# not depend on the order of the batches, and values many orders of magnitude apart stay distinct.
_DROPPED_BITS = 15
_SIGN = 1 << (31 - _DROPPED_BITS)


class Histogram:
    """Counts values in up to 2^17 bins, storing only occupied ones. `low` and `high` are exact."""

    def __init__(self) -> None:
        self.bins = np.zeros(0, np.int32)
        self.counts = np.zeros(0, np.int64)
        self.low, self.high = np.inf, -np.inf

    def update(self, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, np.float32).ravel()
        if values.size:
            counts = np.bincount(values.view(np.uint32) >> _DROPPED_BITS, minlength=2 * _SIGN)
            counts[self.bins] += self.counts
            self.bins = np.flatnonzero(counts != 0).astype(np.int32)
            self.counts = counts[self.bins]
            self.low = min(self.low, float(values.min()))
            self.high = max(self.high, float(values.max()))

    def extent(self) -> tuple[float, float]:
        return (self.low, self.high) if self.counts.size else (0.0, 0.0)

    def intervals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the left edges, right edges and counts of the bins, in ascending order."""
        bits = self.bins.astype(np.uint32) << _DROPPED_BITS
        inner, outer = (
            b.view(np.float32).astype(np.float64) for b in (bits, bits + (1 << _DROPPED_BITS))
        )
        outer[inner == 0] = 0
        left, right = (np.clip(f(inner, outer), *self.extent()) for f in (np.minimum, np.maximum))
        order = np.lexsort((right, left))
        return left[order], right[order], self.counts[order]

    def cumulative(self, skip_zeros: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Returns the corners of the piecewise linear cumulative count, as points and counts."""
        left, right, counts = self.intervals()
        if skip_zeros:
            counts = np.where((left == 0) & (right == 0), 0, counts)
        below = np.cumsum(counts)
        return np.stack([left, right], 1).ravel(), np.stack([below - counts, below], 1).ravel()

    def quantile(self, fraction: float) -> float:
        if not self.counts.size:
            return 0.0
        points, below = self.cumulative()
        return float(np.interp(fraction * below[-1], below, points))

    def rebinned(self, bins: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the counts and edges of `bins` equal bins, as `np.histogram` does."""
        left, right, counts = self.intervals()
        return np.histogram((left + right) / 2, bins, self.extent(), weights=counts)
