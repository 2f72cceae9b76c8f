"""Computes the calibrated ranges of a product's input, in its units after smoothing."""

import numpy as np

from jaxint8._calibration.statistics import Extremes, InputStatistics
from jaxint8._numerics import activations
from jaxint8._numerics.usual_range import UsualRange

Bounds = tuple[float, float]
# An image that fails the checked static range only costs time, so these margins are small.
_WIDER, _LESS_DETAIL = 1.1, 0.75
_PLAINEST_IMAGES, _FAINTEST_PIXELS = 0.05, 0.005  # These are quantiles of the calibration data.
_FAINT = 0.15  # A pixel counts as very small only below this share of the median pixel's peak.


def smoothed_range(
    bounds: Bounds | None, seen: InputStatistics, channels: Extremes, smoothing: np.ndarray | None
) -> np.ndarray | None:
    """Returns the range after smoothing that covers each channel's values within `bounds`."""
    if bounds is None or smoothing is None:
        return None if bounds is None else np.array(bounds, np.float32)
    # Bounds wider than the data are a margin, which every channel gets.
    extent = seen.extent()
    margin = max(1.0, (bounds[1] - bounds[0]) / max(max(extent[1], 0) - min(extent[0], 0), 1e-30))
    # Smoothing brings every channel's extreme near the edge, and a few rows underestimate those.
    margin *= 1 + 0.5 * min(len(channels.lows) / channels.count, 1)
    ends = activations.smooth(np.clip([channels.lows, channels.highs], *bounds), smoothing)
    return np.array([ends.min() * margin, ends.max() * margin], np.float32)


def usual_ends(seen: InputStatistics, smoothing: np.ndarray | None) -> np.ndarray:
    ends = activations.smooth(np.stack([seen.extremes.lows, seen.extremes.highs]), smoothing)
    return np.clip(np.array([ends.min(), ends.max()], float) * _WIDER, -3e38, 3e38).astype("f4")


def usual_range(seen: InputStatistics, smoothing: np.ndarray | None) -> np.ndarray:
    if not len(seen.details.rows):
        return np.array(UsualRange(0, 0, 1, 0), np.float32)  # No image passes these checks.
    details = activations.smooth(seen.details.rows, smoothing).mean(1, dtype=np.float64)
    peaks = np.abs(activations.smooth(seen.pixels.rows, smoothing)).max(1)
    low, high = usual_ends(seen, smoothing)
    least_detail = _LESS_DETAIL * np.quantile(details, _PLAINEST_IMAGES)
    faint_peak = min(_FAINT * np.median(peaks), np.quantile(peaks, _FAINTEST_PIXELS))
    return np.array(UsualRange(low, high, least_detail, faint_peak), np.float32)
