"""Measures remedies on the matrices of a dense or recurrent layer, and applies the chosen ones."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from jaxint8._calibration.statistics import Extremes, InputStatistics
from jaxint8._layers.kind import Kind, Matrix
from jaxint8._numerics import activations
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack
from jaxint8._rounding.choice import Bounds, Choice, Setting
from jaxint8._rounding.rounded import Rounding, smoothings, weight_sizes_of
from jaxint8._rounding.worst_case import WorstCase, caps_for_unseen_inputs

_MOST_COLUMNS = 256  # Columns are quantized independently, so a sample of them is enough.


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

    def __init__(self, kind: Kind, kernel: np.ndarray, rows: np.ndarray):
        self._kind, step = kind, -(-kernel.shape[1] // _MOST_COLUMNS)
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

    def measure(self, rounding: Rounding, quantized_rows: np.ndarray, corrects: bool) -> Choice:
        rounded = rounding.of(self._columns)
        matrix = rounded.values * rounded.scales
        outputs, unsmoothed = quantized_rows @ matrix, matrix * rounding.factors[:, None]
        errors = self._errors(outputs + rounded.offset(False), unsmoothed)
        plain = Choice(*errors, rounding.smoothing, rounding.feeds_back, False, rounding)
        if corrects:
            return plain.or_corrected(*self._errors(outputs + rounded.offset(True), unsmoothed))
        return plain


class MatrixTrials:
    """The `Trials` of the matrices that multiply one input."""

    takes_feedback = True

    def __init__(
        self,
        kind: Kind,
        kernels: Sequence[np.ndarray],
        seen: InputStatistics,
        setting: Setting,
    ) -> None:
        self._kernels, self._seen, self._setting = kernels, seen, setting
        self._trials = [_Trial(kind, kernel, seen.trial_rows) for kernel in kernels]
        self._caps = caps_for_unseen_inputs(kernels, seen.extremes) if setting.remedies else None

    def smoothings(self) -> Iterable[np.ndarray]:
        weight_sizes = weight_sizes_of(self._kernels)
        for centred in (False, True) if self._setting.fitted else (False,):
            yield from smoothings(weight_sizes, self._seen.fitted, centred)

    def measure(self, smoothing: np.ndarray | None, feeds_back: bool = False) -> list[Choice]:
        seen = self._seen
        if self._caps is not None:
            centres, factors = (0 * seen.fitted.means, 1) if smoothing is None else smoothing
            smoothing = np.stack([centres, np.minimum(factors, self._caps)])
        bounds = smoothed_range(self._setting.bounds, seen, seen.fitted, smoothing)
        codes = activations.to_uint8(activations.smooth(seen.trial_rows, smoothing), bounds)
        rounding, rows = Rounding(seen.fitted, smoothing, feeds_back), activations.to_float(codes)
        return [trial.measure(rounding, rows, self._setting.fitted) for trial in self._trials]

    @functools.cached_property
    def worst_case(self) -> WorstCase:
        return WorstCase(self._kernels)


def build_product(
    kind: Kind, matrix: Matrix, seen: InputStatistics, bounds: Bounds | None, choice: Choice
) -> Product:
    rounded = (choice.rounding or Rounding(seen.fitted, choice.smoothing)).of(matrix.kernel)
    bias, offset = matrix.bias, rounded.offset(choice.corrects_bias)
    if offset.any():
        bias = offset + (0 if bias is None else bias)
    weights = pack(rounded.values, rounded.scales, gates=kind.gates)
    input_range = smoothed_range(bounds, seen, seen.extremes, choice.smoothing)
    return Product(weights, bias, input_range, choice.smoothing)
