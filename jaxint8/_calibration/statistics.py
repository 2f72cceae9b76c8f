"""The statistics kept for one product's input. Their size does not grow with the data."""

import dataclasses
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxint8._calibration.histogram import Histogram
from jaxint8._calibration.scatter import CompactScatter
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.usual_range import sampled_pixels
from jaxint8._runtime.shelf import shelved

_HELD_OUT_ROWS, _FITTED_ROWS = 512, 64
_IMAGES, _MOST_PIXELS, _PIXEL_VALUES = 128, 4096, 1 << 17
_BLOCK = 512  # This many channels share one block of the covariance.
_PANEL = 128  # One matmul updates this many rows of a block, as far as the diagonal.


class Extremes:
    """The lowest and the highest value of each channel."""

    def __init__(self, depth: int) -> None:
        self.count = 0
        self.lows = np.full(depth, np.inf, np.float32)
        self.highs = np.full(depth, -np.inf, np.float32)

    def update(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        self.widen(rows)

    def widen(self, rows: np.ndarray) -> None:
        self.lows = np.minimum(self.lows, rows.min(0))
        self.highs = np.maximum(self.highs, rows.max(0))


class Moments(Extremes):
    """The channels' extremes, means and covariances, and how often each was not zero."""

    def __init__(self, depth: int, covariances: bool = True) -> None:
        super().__init__(depth)
        self.active = np.zeros(depth, np.int64)
        self.sums = np.zeros(depth, np.float64)
        # The diagonal blocks are stacked. Until compacted, only their lower triangles are whole.
        self.scatter: np.ndarray | CompactScatter
        self.scatter = np.zeros((depth, min(depth, _BLOCK) * covariances), np.float32)

    @property
    def means(self) -> np.ndarray:
        return (self.sums / max(self.count, 1)).astype(np.float32)

    def _blocks(self) -> list[tuple[slice, np.ndarray]]:
        spans = [slice(first, first + _BLOCK) for first in range(0, len(self.sums), _BLOCK)]
        scatter = np.asarray(self.scatter)
        return [(span, scatter[span, : len(self.sums[span])]) for span in spans if scatter.size]

    @property
    def variances(self) -> np.ndarray:
        if isinstance(self.scatter, CompactScatter):
            return self.scatter.diagonal / self.count
        return np.concatenate([block.diagonal() for _, block in self._blocks()]) / self.count

    @property
    def has_overflowed(self) -> bool:
        return isinstance(self.scatter, np.ndarray) and not np.isfinite(self.scatter).all()

    def second(self, centres: np.ndarray, factors: np.ndarray) -> list[np.ndarray]:
        """Returns the diagonal blocks of the second moments of `(x - centres) * factors`.

        Each is scaled so that its largest entry is 1, which lets float32 hold it.
        """
        offsets, blocks = self.sums / self.count - centres, []
        for span, scatter in self._blocks():
            scatter, own = np.array(scatter), factors[span].astype(np.float64)
            energies = scatter.diagonal() / np.float64(self.count) + offsets[span] ** 2
            own /= np.sqrt((energies * own**2).max()) or 1
            means = (offsets[span] * own).astype(np.float32)
            # A constant channel has no scatter, and its factor may not fit float32.
            own = np.where(scatter.diagonal() > 0, own / self.count**0.5, 0).astype(np.float32)
            scatter *= own
            scatter *= own[:, None]
            scatter += means[:, None] * means
            blocks.append(scatter)
        return blocks

    # After an overflow, the remedies that need covariances are not used.
    @np.errstate(over="ignore", invalid="ignore")
    def update(self, rows: np.ndarray) -> None:
        sums = rows.sum(0, dtype=np.float64)
        means = (sums / len(rows)).astype(np.float32)
        # Centred batch by batch, so that a large offset does not cancel the precision away.
        shift = (means - self.means) * (self.count * len(rows) / (self.count + len(rows))) ** 0.5
        for span, block in self._blocks():
            centred = np.empty((len(rows) + 1, len(block)), np.float32)
            np.subtract(rows[:, span], means[span], out=centred[:-1])
            centred[-1] = shift[span]
            for last in range(_PANEL, len(block) + _PANEL, _PANEL):
                panel = slice(last - _PANEL, last)
                block[panel, :last] += centred[:, panel].T @ centred[:, :last]
        self.sums += sums
        self.active += len(rows) if (is_active := rows != 0).all() else is_active.sum(0)
        super().update(rows)


class RowSample:
    """A uniform sample of rows, seeded by content so that the batches' order does not matter."""

    def __init__(self, depth: int, size: int) -> None:
        self.rows, self._size = np.zeros((0, depth), np.float32), size
        self._draws = np.zeros(0)

    def update(self, rows: np.ndarray) -> None:
        thinned = rows.ravel()[:: max(rows.size // 4096, 1) | 1]
        draws = np.random.default_rng(zlib.crc32(thinned.tobytes())).random(len(rows))
        best = np.argsort(draws)[: self._size]
        if self._size and len(self._draws) == self._size:
            best = best[draws[best] < self._draws[-1]]
        draws = np.concatenate([self._draws, draws[best]])
        kept = np.argsort(draws, kind="stable")[: self._size]
        self.rows, self._draws = np.concatenate([self.rows, rows[best]])[kept], draws[kept]


@dataclasses.dataclass(eq=False)
class InputStatistics:
    """The statistics of one input, shared by all the products that are fed the same rows.

    Attributes:
        histogram: The counts of all values. Only `calibrate` fills it, since rounding needs none.
        extremes: Each channel's lowest and highest value, over all rows.
        fitted, fitted_sample: The moments and a sample of the rows that remedies are fitted to.
        held_out: Other rows, on which remedies are chosen and errors measured.
        details, pixels: Samples of a convolution's images, for its checked static range. A row of
            `details` holds one image's mean differences between neighbouring pixels.
    """

    histogram: Histogram
    extremes: Extremes
    fitted: Moments
    fitted_sample: RowSample
    held_out: RowSample
    details: RowSample
    pixels: RowSample

    @classmethod
    def empty(cls, geometry: Filters, covariances: bool = True) -> "InputStatistics":
        channels, depth, grouped = geometry.channels, geometry.window_size, geometry.groups > 1
        # A grouped convolution's row holds a window for each group, so fewer are kept.
        held_out = _FITTED_ROWS if grouped else _HELD_OUT_ROWS
        samples = RowSample(depth, _FITTED_ROWS), RowSample(depth, held_out)
        pixels = min(max(_PIXEL_VALUES // channels, _IMAGES), _MOST_PIXELS)
        of_images = RowSample(channels, _IMAGES), RowSample(channels, pixels)
        moments = Moments(depth, covariances and not grouped)
        return cls(Histogram(), Extremes(channels), moments, *samples, *of_images)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles statistics, adding the empty image samples that an earlier release lacked."""
        vars(self).update(state)
        if "extremes" in state:  # `Calibration` converts those of the first release.
            none = RowSample(len(state["extremes"].lows), 0)
            vars(self).update({"details": none, "pixels": none} | state)

    @property
    def trial_rows(self) -> np.ndarray:
        """The rows that errors are measured on. There are none if the input was never fed."""
        return self.held_out.rows if len(self.held_out.rows) else self.fitted_sample.rows

    def finish(self) -> None:
        """Keeps only what rounding reads, in few bytes. No rows may be fed afterwards."""
        scatter = self.fitted.scatter
        if isinstance(scatter, np.ndarray) and scatter.size and not self.fitted.has_overflowed:
            self.fitted.scatter = CompactScatter(scatter)
        if len(self.held_out.rows):
            self.fitted_sample = RowSample(self.held_out.rows.shape[1], 0)

    def extent(self) -> tuple[float, float]:
        """Returns the lowest and the highest value of all."""
        return float(self.extremes.lows.min()), float(self.extremes.highs.max())

    def see_images(self, images: np.ndarray) -> None:
        """Samples `[images, pixels, channels]`, for the checked static range."""
        at = sampled_pixels(*images.shape[1:])
        self.details.update(np.abs(images[:, at] - images[:, at + 1]).mean(1))
        self.pixels.update(images[:, at].reshape(-1, images.shape[2]))

    def fit(self, rows: np.ndarray) -> None:
        if len(rows := _without_padding(rows)):
            self.fitted.update(rows)
            self.fitted_sample.update(rows)

    def hold_out(self, rows: np.ndarray) -> None:
        if len(rows := _without_padding(rows)):
            self.held_out.update(rows)


def shelve(statistics: Iterable[InputStatistics]) -> None:
    """Moves the large arrays of finished statistics to a temporary file, if they are many."""
    places: list[tuple[Any, str]] = []
    for seen in dict.fromkeys(statistics):
        places += [(seen.held_out, "rows"), (seen.fitted_sample, "rows")]
        places += [(seen.fitted.scatter, "levels")] * isinstance(
            seen.fitted.scatter, CompactScatter
        )
    for (owner, name), copy in zip(
        places, shelved([getattr(*at) for at in places]) or (), strict=False
    ):
        setattr(owner, name, copy)


def _without_padding(rows: np.ndarray) -> np.ndarray:
    """Drops rows of zeros, such as an expert's empty slots, which say nothing about the input."""
    real = rows.any(1)
    return rows if real.all() else rows[real]
