"""The entropy (KL divergence) observer, whose range loses the least information."""

import numpy as np

from jaxint8._calibration.observers.from_histogram import FromHistogram

_LEVELS, _BINS_IN_LEVEL = 256, 8
# Without a floor, a narrow range around one common value would look perfect.
_MOST_CLIPPED = 0.001


class Entropy(FromHistogram):
    """Minimises the KL divergence between the clipped distribution and its 8-bit version."""

    def _choose(self, low: float, high: float) -> tuple[float, float]:
        # Zero is always exact, and a ReLU's spike there would drown the rest.
        points, below = self._histogram.cumulative(skip_zeros=True)
        tails = np.interp(np.array([_MOST_CLIPPED, 1 - _MOST_CLIPPED]) * below[-1], below, points)
        widest, narrowest = max(-low, high), np.abs(tails).max()
        if narrowest == 0:
            return low, high
        ranges = [(max(low, -t), min(high, t)) for t in np.geomspace(widest, narrowest, 100)]
        best = min(ranges, key=lambda bounds: _divergence(points, below, *bounds))
        return float(best[0]), float(best[1])


def _divergence(points: np.ndarray, below: np.ndarray, low: float, high: float) -> float:
    edges = np.linspace(min(low, 0), max(high, 0), _LEVELS * _BINS_IN_LEVEL + 1)
    cumulative = np.interp(edges, points, below)
    inside = np.diff(cumulative)
    clipped = inside.copy()
    clipped[0] += cumulative[0]
    clipped[-1] += below[-1] - cumulative[-1]
    occupied = (clipped > 0).reshape(_LEVELS, -1)
    per_bin = inside.reshape(_LEVELS, -1).sum(1) / np.maximum(occupied.sum(1), 1)
    p = clipped[occupied.ravel()]
    q = np.maximum((per_bin[:, None] * occupied)[occupied], 1e-3)
    p, q = p / p.sum(), q / q.sum()
    return float(p @ np.log(p / q))
