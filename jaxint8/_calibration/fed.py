"""Holds the input that one batch fed to one product."""

import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.usual_range import is_image
from jaxint8._numerics.window import Window

# Neighbouring windows are similar, and all of them would take many times the image's memory.
_WINDOWS_OF_AN_IMAGE, _WINDOWS_OF_A_CALL = 256, 2048
# These limit one batch's sample when its windows are very large.
_MOST_VALUES, _FEWEST_WINDOWS = 10 << 20, 32
# Smaller images are faster without a checked static range, since many then run at once.
_FEWEST_PIXELS = 32


class Fed:
    """One product's input in one batch: `values` are quantized, and `rows` are multiplied.

    For a convolution those are its pixels, and a sample of its windows, one group after another.
    """

    def __init__(self, calls: Sequence[tuple[np.ndarray, Window | None]], geometry: Filters):
        self._calls, self.geometry = calls, geometry
        self.values = np.concatenate([x for x, _ in calls]) if len(calls) > 1 else calls[0][0]

    @property
    def most_bytes(self) -> int:
        """An upper bound on the bytes that this holds, before any windows are sampled."""
        return self.values.nbytes * min(len(self._calls), 2)

    @functools.cached_property
    def contents(self) -> tuple[object, ...]:
        checksum = zlib.crc32(np.ascontiguousarray(self.values).data)
        windows = tuple((self.geometry, window) for _, window in self._calls if window)
        return checksum, self.values.shape, windows

    def _windows(self, pixels: np.ndarray, window: Window, most: int) -> np.ndarray:
        inputs, outputs = math.prod(window.sizes), math.prod(window.outputs)
        images = len(pixels) // inputs
        count = min(images * min(outputs, _WINDOWS_OF_AN_IMAGE), most)
        rng = np.random.default_rng(self.contents[0])  # type: ignore[arg-type]
        image, output = np.divmod(np.sort(rng.choice(images * outputs, count, False)), outputs)
        under = window.pixels_under(output)
        found = pixels[image[:, None] * inputs + np.maximum(under, 0)]
        found[under < 0] = 0
        by_group = found.reshape(*under.shape, self.geometry.channel_groups, -1).swapaxes(1, 2)
        return by_group.reshape(count, -1)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        if not self.geometry.taps:
            return self.values
        values = self.geometry.window_size * len(self._calls)
        most = min(max(_MOST_VALUES // values, _FEWEST_WINDOWS), _WINDOWS_OF_A_CALL)
        return np.concatenate([self._windows(x, own, most) for x, own in self._calls if own])

    def see(self, seen: InputStatistics) -> None:
        seen.extremes.update(self.values)
        for pixels, window in self._calls:
            if window and is_image(window.sizes) and math.prod(window.sizes) >= _FEWEST_PIXELS:
                seen.see_images(pixels.reshape(-1, math.prod(window.sizes), pixels.shape[1]))

    def count(self, seen: InputStatistics) -> None:
        seen.histogram.update(self.values)

    def fit(self, seen: InputStatistics, rows: np.ndarray | None = None) -> None:
        seen.fit(self.rows if rows is None else rows)
        if self.geometry.taps:  # The sampled windows miss most of the extremes.
            ends = np.stack([self.values.min(0), self.values.max(0)])
            seen.fitted.widen(self.geometry.by_window(ends).reshape(2, -1))

    def hold_out(self, seen: InputStatistics) -> None:
        seen.hold_out(self.rows)

    def hold_out_the_last_rows(self, seen: InputStatistics) -> None:
        fitted, held_out = np.split(self.rows, [len(self.rows) - len(self.rows) // 4])
        self.fit(seen, fitted)
        seen.hold_out(held_out)
