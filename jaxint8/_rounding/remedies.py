"""Finds the most accurate INT8 form of one matrix, by trying remedies on sampled rows.

Smoothing centres and rescales each input channel, and folds the inverse into the weights and the
bias, so that a few outlier channels do not take the whole 8-bit range. Error feedback rounds the
weights so that their errors cancel. Bias correction removes the mean error that is left.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers.kind import Kind, Matrix
from jaxint8._numerics import activations
from jaxint8._numerics.headroom import quantize_columns
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack
from jaxint8._rounding.error_feedback import round_with_feedback

_MOST_COLUMNS = 256  # Columns are quantized independently, so a sample of them is enough.
# A remedy must bring the error down to this share.
_WORTH_SMOOTHING, _WORTH_FEEDBACK, _WORTH_CORRECTING = 0.95, 0.95, 0.98
FEWEST_ROWS = 32  # Fewer say too little about a channel, or about a range.


class Choice(NamedTuple):
    score: float  # Lower is better.
    error: float  # Of the product's outputs, relative.
    input_range: np.ndarray | None  # After smoothing.
    smoothing: np.ndarray | None
    feeds_back: bool
    corrects_bias: bool


def no_smoothing(depth: int) -> np.ndarray:
    return np.stack([np.zeros(depth, np.float32), np.ones(depth, np.float32)])


def _smoothings(kernel: np.ndarray, seen: InputStatistics) -> Iterator[np.ndarray]:
    def floored(sizes: np.ndarray) -> np.ndarray:
        # A channel that was quiet in calibration may not be later, so none is amplified much.
        sizes = sizes.astype(np.float64)
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        return np.maximum(sizes / typical, 0.25)

    weight_sizes = floored(np.sqrt(np.einsum("kn,kn->k", kernel, kernel, dtype=np.float64)))
    for centres in (np.zeros_like(seen.means), seen.means):
        input_sizes = floored(np.maximum(seen.highs - centres, centres - seen.lows))
        for share in (0.5, 0.75):  # Of the imbalance that moves into the weights.
            factors = weight_sizes ** (1 - share) / input_sizes**share
            yield np.stack([centres, factors]).astype(np.float32)
    yield np.stack([seen.means, np.ones_like(seen.means)])


def _smoothed_range(
    bounds: tuple[float, float], seen: InputStatistics, smoothing: np.ndarray | None
) -> np.ndarray:
    """The range that holds what `bounds` holds of each channel."""
    if smoothing is None:
        return np.array(bounds, np.float32)
    # Bounds wider than the data are a margin, which every channel gets.
    extent = seen.histogram.extent()
    margin = max(1.0, (bounds[1] - bounds[0]) / max(max(extent[1], 0) - min(extent[0], 0), 1e-30))
    # Smoothing brings every channel's extreme near the edge, and few rows have not shown those.
    margin *= 1 + 0.5 * min(len(seen.lows) / seen.count, 1)
    ends = activations.smooth(np.clip([seen.lows, seen.highs], *bounds), smoothing)
    return np.array([ends.min() * margin, ends.max() * margin], np.float32)


class _Rounded:
    """A kernel with the smoothing folded in, on the int8 grid."""

    def __init__(
        self,
        kernel: np.ndarray,
        seen: InputStatistics,
        smoothing: np.ndarray | None,
        feeds_back: bool,
    ) -> None:
        self.smoothing, self.feeds_back = smoothing, feeds_back
        applied = no_smoothing(len(kernel)) if smoothing is None else smoothing
        centres, self.factors = applied[0], applied[1]
        folded = kernel / self.factors[:, None]
        self.values, self.scales = quantize_columns(folded)
        if feeds_back:
            moments = seen.moments(centres, self.factors)
            self.values = round_with_feedback(folded / self.scales, moments, seen.count)
        self.matrix = self.values * self.scales
        self._centring = centres @ kernel
        self._correction = ((seen.means - centres) * self.factors) @ (folded - self.matrix)

    def offset(self, corrects_bias: bool) -> np.ndarray:
        """What is added to the bias."""
        return self._centring + self._correction if corrects_bias else self._centring


def _without_offsets(matrix: np.ndarray) -> np.ndarray:
    matrix = matrix - matrix.mean(0)
    return matrix - matrix.mean(1, keepdims=True)


class _Trial:
    """Measures roundings of some columns on the sampled rows."""

    def __init__(
        self,
        kind: Kind,
        kernel: np.ndarray,
        seen: InputStatistics,
        bounds: tuple[float, float],
        remedies: bool,
    ) -> None:
        self._kind, self._seen, self._bounds, self._remedies = kind, seen, bounds, remedies
        self.columns = np.ascontiguousarray(kernel[:, :: -(-kernel.shape[1] // _MOST_COLUMNS)])
        self._exact = seen.sample @ self.columns
        self._energies = np.square(self._exact, dtype=np.float64).sum(1)
        self._floor = 0.01 * np.median(self._energies) + 1e-300
        spread = np.square(_without_offsets(self._exact), dtype=np.float64).sum()
        self._spread = spread if spread > 1e-10 * self._energies.sum() else np.inf

    def _errors(self, outputs: np.ndarray, rounded: _Rounded) -> tuple[float, float]:
        errors = outputs - self._exact
        squares = np.square(errors, dtype=np.float64).sum(1)
        overall = squares.sum() / (self._energies.sum() + self._floor)
        # Each row counts equally too, so that large rows cannot hide what happens to small ones.
        score = np.sqrt(overall * np.mean(squares / (self._energies + self._floor)))
        if self._kind.looks_up_weights:
            # The lookup's error is weighed against that of logits, whose offsets mean nothing.
            centred = np.square(_without_offsets(errors), dtype=np.float64).sum() / self._spread
            score, overall = max(score, centred), max(overall, centred)
            moved = rounded.matrix * rounded.factors[:, None] - self.columns
            score += np.square(moved).sum() / (np.square(self.columns).sum() + 1e-30)
        return float(np.sqrt(score)), float(np.sqrt(overall))

    def measure(self, rounded: _Rounded, mode: str) -> Choice:
        smoothing = rounded.smoothing
        bounds = _smoothed_range(self._bounds, self._seen, smoothing) if mode == "static" else None
        codes = activations.to_uint8(activations.smooth(self._seen.sample, smoothing), bounds)
        outputs = activations.to_float(codes) @ rounded.matrix
        plain, corrected = (
            self._errors(outputs + rounded.offset(c), rounded) for c in (False, True)
        )
        helps = self._remedies and corrected[0] < _WORTH_CORRECTING * plain[0]
        return Choice(
            *(corrected if helps else plain), bounds, smoothing, rounded.feeds_back, helps
        )


@np.errstate(all="ignore")  # A candidate that overflows scores NaN, and loses.
def best_choices(
    kind: Kind,
    kernel: np.ndarray,
    seen: InputStatistics,
    bounds: tuple[float, float],
    remedies: bool,
) -> dict[str, Choice]:
    """The best choice for the modes "static" and "dynamic"."""
    remedies = remedies and seen.count >= FEWEST_ROWS
    trial = _Trial(kind, kernel, seen, bounds, remedies)
    plain = _Rounded(trial.columns, seen, None, False)
    best = {mode: trial.measure(plain, mode) for mode in ("static", "dynamic")}
    if not remedies:
        return best

    def consider(rounded: _Rounded, margin: float) -> None:
        for mode, rival in best.items():
            choice = trial.measure(rounded, mode)
            simpler = rounded.feeds_back > rival.feeds_back or rival.smoothing is None
            if choice.score < (margin if simpler else 1) * rival.score:
                best[mode] = choice

    for smoothing in _smoothings(kernel, seen):
        consider(_Rounded(trial.columns, seen, smoothing, False), _WORTH_SMOOTHING)
    if np.isfinite(seen.scatter).all():
        for winner in {id(choice.smoothing): choice.smoothing for choice in best.values()}.values():
            with contextlib.suppress(np.linalg.LinAlgError):
                consider(_Rounded(trial.columns, seen, winner, True), _WORTH_FEEDBACK)
    return best


def build_product(kind: Kind, matrix: Matrix, seen: InputStatistics, choice: Choice) -> Product:
    rounded = _Rounded(matrix.kernel, seen, choice.smoothing, choice.feeds_back)
    bias = matrix.bias
    if choice.smoothing is not None or choice.corrects_bias:
        bias = rounded.offset(choice.corrects_bias) + (0 if bias is None else bias)
    weights = pack(rounded.values, rounded.scales, gates=kind.gates)
    return Product(weights, bias, choice.input_range, choice.smoothing)
