"""What is kept about one input of one product. Its size does not grow with the data."""

import numpy as np

from jaxint8._calibration.batches import fingerprint
from jaxint8._calibration.histogram import Histogram

_SAMPLE_ROWS = 512


class InputStatistics:
    """A histogram, each channel's extremes and mean, and a uniform sample of the rows."""

    def __init__(self, depth: int) -> None:
        self.histogram = Histogram()
        self.count = 0
        self.lows = np.full(depth, np.inf, np.float32)
        self.highs = np.full(depth, -np.inf, np.float32)
        self.sums = np.zeros(depth, np.float64)
        self.sample = np.zeros((0, depth), np.float32)
        self._draws = np.zeros(0)

    @property
    def means(self) -> np.ndarray:
        return (self.sums / self.count).astype(np.float32)

    def update(self, rows: np.ndarray) -> None:
        self.histogram.update(rows)
        self.count += len(rows)
        self.lows = np.minimum(self.lows, rows.min(0))
        self.highs = np.maximum(self.highs, rows.max(0))
        self.sums += rows.sum(0, dtype=np.float64)
        # The rows with the lowest random draws are a uniform sample of all rows so far.
        draws = np.random.default_rng(fingerprint(rows)).random(len(rows))
        best = np.argsort(draws)[:_SAMPLE_ROWS]
        draws = np.concatenate([self._draws, draws[best]])
        kept = np.argsort(draws, kind="stable")[:_SAMPLE_ROWS]
        self.sample, self._draws = np.concatenate([self.sample, rows[best]])[kept], draws[kept]

    def to_arrays(self) -> dict[str, np.ndarray]:
        histogram = self.histogram
        fields = {
            name: getattr(self, name) for name in ("count", "lows", "highs", "sums", "sample")
        }
        return {n: np.asarray(v) for n, v in fields.items()} | {
            "bins": histogram.bins,
            "counts": histogram.counts,
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "InputStatistics":
        self = cls(len(arrays["lows"]))
        self.count, self.sums, self.sample = int(arrays["count"]), arrays["sums"], arrays["sample"]
        self.lows, self.highs = arrays["lows"], arrays["highs"]
        self.histogram.bins, self.histogram.counts = arrays["bins"], arrays["counts"]
        self.histogram.low, self.histogram.high = float(self.lows.min()), float(self.highs.max())
        return self
