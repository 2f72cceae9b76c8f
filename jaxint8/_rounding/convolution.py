"""The remedies for a convolution.

A channel has one factor for all its taps, and no centre, since padding must stay zero.
"""

import math

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers.kind import ConvKernel, Matrix
from jaxint8._numerics import activations
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.headroom import quantize_columns
from jaxint8._numerics.usual_range import UsualRange
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack_matrix
from jaxint8._rounding.choice import Bounds, Choice, Setting
from jaxint8._rounding.error_feedback import round_with_feedback, sweeps_for
from jaxint8._rounding.remedies import smoothed_range
from jaxint8._rounding.rounded import balance, relative, well_seen_inputs
from jaxint8._rounding.worst_case import WorstCase

_MOST_COLUMNS = 128
# An image that does not suit the usual range only costs time, so these margins are small.
_WIDER, _LESS_DETAIL = 1.1, 0.75
_PLAINEST_IMAGES, _FAINTEST_PIXELS = 0.05, 0.005  # Shares of the calibration data.
_FAINT = 0.15  # Of the median pixel's peak.


def _product(rows: np.ndarray, matrix: np.ndarray, filters: Filters) -> np.ndarray:
    """Of `[M, groups * K]` windows, each group with its own columns."""
    groups = filters.channel_groups
    by_group = rows.reshape(len(rows), groups, -1).swapaxes(0, 1)
    columns = matrix.reshape(len(matrix), groups, -1).swapaxes(0, 1)
    return (by_group @ columns).swapaxes(0, 1).reshape(len(rows), -1)


def _by_channel(by_window: np.ndarray, filters: Filters) -> np.ndarray:
    """From `[groups * K]` to `[taps, channels]`."""
    by_tap = by_window.reshape(filters.channel_groups, math.prod(filters.taps), -1).swapaxes(0, 1)
    return by_tap.reshape(len(by_tap), -1)


def _usual_ends(seen: InputStatistics, smoothing: np.ndarray | None) -> np.ndarray:
    ends = activations.smooth(np.stack([seen.extremes.lows, seen.extremes.highs]), smoothing)
    return np.clip(np.array([ends.min(), ends.max()], float) * _WIDER, -3e38, 3e38).astype("f4")


def usual_range(seen: InputStatistics, smoothing: np.ndarray | None) -> np.ndarray:
    if not len(seen.details.rows):
        return np.array(UsualRange(0, 0, 1, 0), np.float32)  # It suits no image.
    details = activations.smooth(seen.details.rows, smoothing).mean(1, dtype=np.float64)
    peaks = np.abs(activations.smooth(seen.pixels.rows, smoothing)).max(1)
    low, high = _usual_ends(seen, smoothing)
    least_detail = _LESS_DETAIL * np.quantile(details, _PLAINEST_IMAGES)
    faint_peak = min(_FAINT * np.median(peaks), np.quantile(peaks, _FAINTEST_PIXELS))
    return np.array(UsualRange(low, high, least_detail, faint_peak), np.float32)


class _Rounded:
    def __init__(self, kernel: np.ndarray, filters: Filters, seen: InputStatistics, choice: Choice):
        smoothing, fitted = choice.smoothing, seen.fitted
        factors = np.ones(filters.channels, np.float32) if smoothing is None else smoothing[1]
        self.factors, folded = (
            filters.by_window(factors).ravel(),
            kernel / filters.by_weight(factors),
        )
        self.values, self.scales = quantize_columns(folded, headroom=not filters.is_depthwise)
        if choice.feeds_back:
            moments = fitted.second(0 * self.factors, self.factors * well_seen_inputs(fitted))
            blocks = [sweeps_for(block, fitted.count) for block in moments]
            self.values = round_with_feedback(folded / self.scales, blocks)
        self.matrix = self.values * self.scales
        self.correction = np.zeros(filters.features, np.float32)
        if fitted.count:
            means = fitted.means * self.factors * well_seen_inputs(fitted)
            self.correction = _product(means[None], folded - self.matrix, filters)[0]


class ConvTrials:
    """The `Trials` of one kernel.

    A BatchNorm usually follows, so each feature is judged against its own spread.
    """

    def __init__(
        self, described: ConvKernel, whole: np.ndarray, seen: InputStatistics, setting: Setting
    ) -> None:
        filters, kernel = described.filters, whole
        has_unread = not whole.any(1).all()
        # Feedback would give a masked weight a value.
        self.takes_feedback = filters.groups == 1 and not described.mask and not has_unread
        self.worst_case = WorstCase([whole], filters)
        if filters.groups == 1:
            kernel = np.ascontiguousarray(whole[:, :: -(-whole.shape[1] // _MOST_COLUMNS)])
        self._kernel, self._seen, self._setting = kernel, seen, setting
        self._filters = filters._replace(features=kernel.shape[1])
        self._exact = _product(seen.trial_rows, kernel, self._filters)
        spreads = self._exact.std(0, dtype=np.float64)
        self._importance = 1 / (spreads + 0.1 * np.median(spreads) + 1e-3 * spreads.max() + 1e-30)

    def smoothings(self) -> list[np.ndarray]:
        filters, fitted = self._filters, self._seen.fitted
        squares = np.square(self._kernel * self._importance)
        by_group = squares.reshape(len(squares), filters.channel_groups, -1).sum(2).T
        weight_sizes = relative(np.sqrt(_by_channel(by_group, filters).sum(0)))
        input_sizes = relative(_by_channel(np.maximum(fitted.highs, -fitted.lows), filters).max(0))
        well_seen = _by_channel(well_seen_inputs(fitted), filters).max(0)
        factors = (balance(weight_sizes, input_sizes, well_seen, share) for share in (0.5, 0.75, 1))
        return [np.stack([np.zeros_like(own), own]).astype(np.float32) for own in factors]

    def _scored(self, errors: np.ndarray) -> tuple[float, float]:
        squares = np.square(errors, dtype=np.float64)
        overall = squares.sum() / (np.square(self._exact, dtype=np.float64).sum() + 1e-300)
        return float(np.sqrt(np.mean(squares * self._importance**2))), float(np.sqrt(overall))

    def measure(self, smoothing: np.ndarray | None, feeds_back: bool = False) -> list[Choice]:
        seen, filters = self._seen, self._filters
        rounded = _Rounded(self._kernel, filters, seen, Choice(0, 0, smoothing, feeds_back))
        rows = seen.trial_rows * rounded.factors
        bounds = smoothed_range(self._setting.bounds, seen, seen.extremes, smoothing)
        if bounds is None and len(seen.details.rows):
            bounds = _usual_ends(seen, smoothing)
        if bounds is not None or not filters.is_depthwise:
            by_group = rows.reshape(len(rows), filters.channel_groups, -1)
            rows = activations.to_float(activations.to_uint8(by_group, bounds))
        errors = _product(rows, rounded.matrix, filters) - self._exact
        plain = Choice(*self._scored(errors), smoothing, feeds_back)
        if self._setting.fitted:
            return [plain.or_corrected(*self._scored(errors + rounded.correction))]
        return [plain]


def build_product(
    filters: Filters, matrix: Matrix, seen: InputStatistics, bounds: Bounds | None, choice: Choice
) -> Product:
    rounded, bias = _Rounded(matrix.kernel, filters, seen, choice), matrix.bias
    if choice.corrects_bias:
        bias = rounded.correction + (0 if bias is None else bias)
    weights = pack_matrix(rounded.values, rounded.scales, 1, filters)
    input_range = smoothed_range(bounds, seen, seen.extremes, choice.smoothing)
    return Product(weights, bias, input_range, choice.smoothing)
