"""Chooses the remedies for the matrices of one input, on rows that they were not fitted to."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxint8._calibration.statistics import Extremes, InputStatistics
from jaxint8._layers.kind import Kind, Matrix
from jaxint8._numerics import activations
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack
from jaxint8._rounding.error_feedback import can_feed_back
from jaxint8._rounding.rounded import Rounding, smoothings, weight_sizes_of

_MOST_COLUMNS = 256  # Columns are quantized independently, so a sample of them is enough.
# A remedy must bring the error down to this share.
WORTH_SMOOTHING, WORTH_FEEDBACK, WORTH_CORRECTING = 0.95, 0.98, 0.98
_FEWEST_FITTED, _FEWEST_HELD_OUT = 24, 8

Bounds = tuple[float, float]


class Choice(NamedTuple):
    score: float  # Lower is better.
    error: float  # Of the product's outputs, relative.
    smoothing: np.ndarray | None = None
    feeds_back: bool = False
    corrects_bias: bool = False
    rounding: Rounding | None = None  # With that smoothing and feedback, if it was tried.


class Setting(NamedTuple):
    """What a choice may use.

    Attributes:
        bounds: The static range, or None for each row's own.
        offsets: Whether to try centring and bias correction. They add errors of a fixed size, which
            ruin an input that comes much quieter than it was.
    """

    bounds: Bounds | None
    remedies: bool
    offsets: bool


def is_well_seen(seen: InputStatistics) -> bool:
    distinct = len({row.tobytes() for row in seen.held_out.rows})
    return seen.fitted.count >= _FEWEST_FITTED and distinct >= _FEWEST_HELD_OUT


def suits_feedback(seen: InputStatistics) -> bool:
    return can_feed_back() and bool(np.isfinite(seen.fitted.scatter).all())


def smoothed_range(
    bounds: Bounds | None, seen: InputStatistics, channels: Extremes, smoothing: np.ndarray | None
) -> np.ndarray | None:
    """The range that holds what `bounds` holds of each channel."""
    if bounds is None or smoothing is None:
        return None if bounds is None else np.array(bounds, np.float32)
    # Bounds wider than the data are a margin, which every channel gets.
    extent = seen.histogram.extent()
    margin = max(1.0, (bounds[1] - bounds[0]) / max(max(extent[1], 0) - min(extent[0], 0), 1e-30))
    # Smoothing brings every channel's extreme near the edge, and few rows have not shown those.
    margin *= 1 + 0.5 * min(len(channels.lows) / channels.count, 1)
    ends = activations.smooth(np.clip([channels.lows, channels.highs], *bounds), smoothing)
    return np.array([ends.min() * margin, ends.max() * margin], np.float32)


def _without_offsets(matrix: np.ndarray) -> np.ndarray:
    matrix = matrix - matrix.mean(0)
    return matrix - matrix.mean(1, keepdims=True)


class _Trial:
    """Measures roundings of some columns of one matrix."""

    def __init__(self, kind: Kind, kernel: np.ndarray, rows: np.ndarray, setting: Setting):
        self._kind, self._setting, step = kind, setting, -(-kernel.shape[1] // _MOST_COLUMNS)
        self._columns = np.ascontiguousarray(kernel[:, ::step], np.float32)
        self._exact = rows @ self._columns
        self._energies = np.square(self._exact, dtype=np.float64).sum(1)
        self._floor = 0.01 * np.median(self._energies) + 1e-300
        spread = np.square(_without_offsets(self._exact), dtype=np.float64).sum()
        self._spread = spread if spread > 1e-10 * self._energies.sum() else np.inf

    def _errors(self, outputs: np.ndarray, unsmoothed: np.ndarray) -> tuple[float, float]:
        errors = outputs - self._exact
        squares = np.square(errors, dtype=np.float64).sum(1)
        overall = squares.sum() / (self._energies.sum() + self._floor)
        # Each row counts equally too, so that large rows cannot hide what happens to small ones.
        score = np.sqrt(overall * np.mean(squares / (self._energies + self._floor)))
        if self._kind.looks_up_weights:
            # The lookup's error is weighed against that of logits, whose offsets mean nothing.
            centred = np.square(_without_offsets(errors), dtype=np.float64).sum() / self._spread
            score, overall = max(score, centred), max(overall, centred)
            moved = unsmoothed - self._columns
            score += np.square(moved).sum() / (np.square(self._columns).sum() + 1e-30)
        return float(np.sqrt(score)), float(np.sqrt(overall))

    def measure(self, rounding: Rounding, quantized_rows: np.ndarray) -> Choice:
        rounded = rounding.of(self._columns)
        matrix = rounded.values * rounded.scales
        outputs, unsmoothed = quantized_rows @ matrix, matrix * rounding.factors[:, None]
        how = rounding.smoothing, rounding.feeds_back
        plain = self._errors(outputs + rounded.offset(False), unsmoothed)
        if self._setting.remedies and self._setting.offsets:
            corrected = self._errors(outputs + rounded.offset(True), unsmoothed)
            if corrected[0] < WORTH_CORRECTING * plain[0]:
                return Choice(*corrected, *how, True, rounding)
        return Choice(*plain, *how, False, rounding)


def overall_score(choices: Sequence[Choice]) -> float:
    return float(np.sqrt(np.mean([choice.score**2 for choice in choices])))


@np.errstate(all="ignore")  # A candidate that overflows scores NaN, and loses.
def best_choices(
    kind: Kind, kernels: Sequence[np.ndarray], seen: InputStatistics, setting: Setting
) -> list[Choice]:
    """They share their smoothing, so that the input is quantized once for all of them."""
    if not seen.fitted.count and not len(seen.held_out.rows):
        return [Choice(0.0, 0.0)] * len(kernels)
    setting = setting._replace(remedies=setting.remedies and is_well_seen(seen))
    rows = seen.held_out.rows if len(seen.held_out.rows) else seen.fitted_sample.rows
    trials = [_Trial(kind, kernel, rows, setting) for kernel in kernels]

    def measured(smoothing: np.ndarray | None, feeds_back: bool = False) -> list[Choice]:
        bounds = smoothed_range(setting.bounds, seen, seen.fitted, smoothing)
        quantized = activations.to_float(
            activations.to_uint8(activations.smooth(rows, smoothing), bounds)
        )
        rounding = Rounding(seen.fitted, smoothing, feeds_back)
        return [trial.measure(rounding, quantized) for trial in trials]

    best = measured(None)
    if not setting.remedies:
        return best
    bar, weight_sizes = WORTH_SMOOTHING * overall_score(best), weight_sizes_of(kernels)
    for centred in (False, True) if setting.offsets else (False,):
        for rivals in map(measured, smoothings(weight_sizes, seen.fitted, centred)):
            if overall_score(rivals) < bar:
                best, bar = rivals, overall_score(rivals)
    with contextlib.suppress(np.linalg.LinAlgError):
        if suits_feedback(seen):
            pairs = zip(measured(best[0].smoothing, True), best, strict=True)
            return [new if new.score < WORTH_FEEDBACK * old.score else old for new, old in pairs]
    return best


def build_product(
    kind: Kind, matrix: Matrix, seen: InputStatistics, bounds: Bounds | None, choice: Choice
) -> Product:
    rounded = (choice.rounding or Rounding(seen.fitted, None)).of(matrix.kernel)
    bias, offset = matrix.bias, rounded.offset(choice.corrects_bias)
    if offset.any():
        bias = offset + (0 if bias is None else bias)
    weights = pack(rounded.values, rounded.scales, gates=kind.gates)
    input_range = smoothed_range(bounds, seen, seen.extremes, choice.smoothing)
    return Product(weights, bias, input_range, choice.smoothing)
