"""The remedies for a convolution.

A channel has one factor for all its taps, and no centre, since padding must stay zero.
"""

import contextlib
import math

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers.kind import ConvKernel, Matrix
from jaxint8._numerics import activations
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.headroom import quantize_columns
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack_matrix
from jaxint8._rounding.error_feedback import round_with_feedback, sweeps_for
from jaxint8._rounding.remedies import (
    WORTH_CORRECTING,
    WORTH_FEEDBACK,
    WORTH_SMOOTHING,
    Bounds,
    Choice,
    Setting,
    is_well_seen,
    smoothed_range,
    suits_feedback,
)
from jaxint8._rounding.rounded import balance, relative, well_seen_inputs

_MOST_COLUMNS = 128
# An image beyond the usual range only costs time, so this is small.
_MARGIN = 1.1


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


def usual_range(seen: InputStatistics, smoothing: np.ndarray | None) -> np.ndarray:
    if not seen.extremes.count:
        return np.zeros(2, np.float32)
    ends = activations.smooth(np.stack([seen.extremes.lows, seen.extremes.highs]), smoothing)
    return np.clip(np.array([ends.min(), ends.max()], float) * _MARGIN, -3e38, 3e38).astype("f4")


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


class _Trial:
    """A BatchNorm usually follows, so each feature is judged against its own spread."""

    def __init__(
        self, kernel: np.ndarray, filters: Filters, seen: InputStatistics, setting: Setting
    ):
        if filters.groups == 1:
            kernel = np.ascontiguousarray(kernel[:, :: -(-kernel.shape[1] // _MOST_COLUMNS)])
        self._kernel, self._seen, self._setting = kernel, seen, setting
        self._filters = filters._replace(features=kernel.shape[1])
        self._rows = seen.held_out.rows if len(seen.held_out.rows) else seen.fitted_sample.rows
        self._exact = _product(self._rows, kernel, self._filters)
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

    def _scored(self, choice: Choice, errors: np.ndarray) -> Choice:
        squares = np.square(errors, dtype=np.float64)
        overall = squares.sum() / (np.square(self._exact, dtype=np.float64).sum() + 1e-300)
        score = np.sqrt(np.mean(squares * self._importance**2))
        return choice._replace(score=float(score), error=float(np.sqrt(overall)))

    def measure(self, smoothing: np.ndarray | None, feeds_back: bool = False) -> Choice:
        seen, setting, choice = self._seen, self._setting, Choice(0, 0, smoothing, feeds_back)
        rounded = _Rounded(self._kernel, self._filters, seen, choice)
        bounds = smoothed_range(setting.bounds, seen, seen.extremes, smoothing)
        bounds = usual_range(seen, smoothing) if bounds is None else bounds
        rows = activations.to_float(activations.to_uint8(self._rows * rounded.factors, bounds))
        errors = _product(rows, rounded.matrix, self._filters) - self._exact
        plain = self._scored(choice, errors)
        if setting.remedies and setting.offsets:
            rival = self._scored(choice._replace(corrects_bias=True), errors + rounded.correction)
            return rival if rival.score < WORTH_CORRECTING * plain.score else plain
        return plain


@np.errstate(all="ignore")  # A candidate that overflows scores NaN, and loses.
def best_choice(
    described: ConvKernel, kernel: np.ndarray, seen: InputStatistics, setting: Setting
) -> Choice:
    if not seen.fitted.count and not len(seen.held_out.rows):
        return Choice(0.0, 0.0)
    setting = setting._replace(remedies=setting.remedies and is_well_seen(seen))
    trial = _Trial(kernel, described.filters, seen, setting)
    best = trial.measure(None)
    if not setting.remedies:
        return best
    bar = WORTH_SMOOTHING * best.score
    for rival in map(trial.measure, trial.smoothings()):
        if rival.score < bar:
            best, bar = rival, rival.score
    # Feedback would give a masked weight a value.
    if described.filters.groups == 1 and not described.mask and suits_feedback(seen):
        with contextlib.suppress(np.linalg.LinAlgError):
            rival = trial.measure(best.smoothing, feeds_back=True)
            return rival if rival.score < WORTH_FEEDBACK * best.score else best
    return best


def build_product(
    filters: Filters, matrix: Matrix, seen: InputStatistics, bounds: Bounds | None, choice: Choice
) -> Product:
    rounded, bias = _Rounded(matrix.kernel, filters, seen, choice), matrix.bias
    if choice.corrects_bias:
        bias = rounded.correction + (0 if bias is None else bias)
    weights = pack_matrix(rounded.values, rounded.scales, 1, filters)
    input_range = smoothed_range(bounds, seen, seen.extremes, choice.smoothing)
    return Product(weights, bias, input_range, choice.smoothing)
