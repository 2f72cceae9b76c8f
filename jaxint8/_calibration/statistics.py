"""What is kept about one input of one product. Its size does not grow with the data."""

import numpy as np

from jaxint8._calibration.histogram import Histogram
from jaxint8._running.batches import fingerprint

_SAMPLE_ROWS = 512
_BLOCK = 512  # Channels whose covariance is kept together.
_FIELDS = ("count", "lows", "highs", "sums", "scatter", "sample")


class InputStatistics:
    """A histogram, the channels' extremes, means and covariances, and a sample of the rows."""

    def __init__(self, depth: int) -> None:
        self.histogram = Histogram()
        self.count = 0
        self.lows = np.full(depth, np.inf, np.float32)
        self.highs = np.full(depth, -np.inf, np.float32)
        self.sums = np.zeros(depth, np.float64)
        self.scatter = np.zeros((depth, min(depth, _BLOCK)), np.float32)  # Blocks, one on another.
        self.sample = np.zeros((0, depth), np.float32)
        self._draws = np.zeros(0)

    @property
    def means(self) -> np.ndarray:
        return (self.sums / max(self.count, 1)).astype(np.float32)

    def _blocks(self) -> list[tuple[slice, np.ndarray]]:
        spans = [slice(first, first + _BLOCK) for first in range(0, len(self.sums), _BLOCK)]
        return [(span, self.scatter[span, : len(self.sums[span])]) for span in spans]

    def moments(self, centres: np.ndarray, factors: np.ndarray) -> list[np.ndarray]:
        """The diagonal blocks of the second moments of `(x - centres) * factors`."""
        offsets, factors = self.sums / self.count - centres, factors.astype(np.float64)
        return [
            (block / self.count + np.outer(offsets[span], offsets[span]))
            * np.outer(factors[span], factors[span])
            for span, block in self._blocks()
        ]

    @np.errstate(over="ignore", invalid="ignore")  # Then the remedy that needs this is not used.
    def _update_moments(self, rows: np.ndarray) -> None:
        sums = rows.sum(0, dtype=np.float64)
        means = (sums / len(rows)).astype(np.float32)
        # Centred batch by batch, so that a large offset does not cancel the precision away.
        shift = (means - self.means) * (self.count * len(rows) / (self.count + len(rows))) ** 0.5
        for span, block in self._blocks():
            centred = rows[:, span] - means[span]
            block += centred.T @ centred + np.outer(shift[span], shift[span])
        self.sums += sums
        self.count += len(rows)

    def update(self, rows: np.ndarray) -> None:
        self.histogram.update(rows)
        self._update_moments(rows)
        self.lows = np.minimum(self.lows, rows.min(0))
        self.highs = np.maximum(self.highs, rows.max(0))
        # The rows with the lowest random draws are a uniform sample of all rows so far.
        draws = np.random.default_rng(fingerprint(rows)).random(len(rows))
        best = np.argsort(draws)[:_SAMPLE_ROWS]
        draws = np.concatenate([self._draws, draws[best]])
        kept = np.argsort(draws, kind="stable")[:_SAMPLE_ROWS]
        self.sample, self._draws = np.concatenate([self.sample, rows[best]])[kept], draws[kept]

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: np.asarray(getattr(self, name)) for name in _FIELDS}
        return arrays | {"bins": self.histogram.bins, "counts": self.histogram.counts}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "InputStatistics":
        self = cls(len(arrays["lows"]))
        vars(self).update({name: arrays[name] for name in _FIELDS}, count=int(arrays["count"]))
        self.histogram.bins, self.histogram.counts = arrays["bins"], arrays["counts"]
        self.histogram.low, self.histogram.high = float(self.lows.min()), float(self.highs.max())
        return self
