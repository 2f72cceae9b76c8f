"""Finds the most accurate INT8 form of one matrix, by trying remedies on sampled rows.

Smoothing centres and rescales each input channel, and folds the inverse into the weights and the
bias, so that a few outlier channels do not take the whole 8-bit range. Bias correction removes the
mean error that rounding the weights causes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers.kind import Kind, Matrix
from jaxint8._numerics import activations
from jaxint8._numerics.headroom import quantize_columns
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack

_MOST_COLUMNS = 256  # Columns are quantized independently, so a sample of them is enough.
_WORTH_SMOOTHING, _WORTH_CORRECTING = 0.95, 0.98
FEWEST_ROWS = 32  # Fewer say too little about a channel, or about a range.


class Choice(NamedTuple):
    score: float  # Lower is better.
    error: float  # Of the product's outputs, relative.
    input_range: np.ndarray | None  # After smoothing.
    smoothing: np.ndarray | None
    corrects_bias: bool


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
    ends = activations.smooth(np.clip([seen.lows, seen.highs], *bounds), smoothing)
    return np.array([ends.min() * margin, ends.max() * margin], np.float32)


def _fold(kernel: np.ndarray, smoothing: np.ndarray | None) -> np.ndarray:
    return kernel if smoothing is None else kernel / smoothing[1][:, None]


def _offset(
    kernel: np.ndarray,
    rounded: np.ndarray,
    seen: InputStatistics,
    smoothing: np.ndarray | None,
    corrects: bool,
) -> np.ndarray:
    """What centring and bias correction add to the bias."""
    offset = np.zeros(kernel.shape[1], np.float32) if smoothing is None else smoothing[0] @ kernel
    if corrects:
        means = activations.smooth(seen.means[None], smoothing)[0]
        offset += means @ (_fold(kernel, smoothing) - rounded)
    return offset


@np.errstate(all="ignore")  # A candidate that overflows scores NaN, and loses.
def best_choices(
    kind: Kind,
    kernel: np.ndarray,
    seen: InputStatistics,
    bounds: tuple[float, float],
    remedies: bool,
) -> dict[str, Choice]:
    """The best choice for the modes "static" and "dynamic"."""
    columns = np.ascontiguousarray(kernel[:, :: -(-kernel.shape[1] // _MOST_COLUMNS)])
    exact = seen.sample @ columns
    energies = np.square(exact, dtype=np.float64).sum(1)
    floor = 0.01 * np.median(energies) + 1e-300
    remedies = remedies and seen.count >= FEWEST_ROWS

    def measure(outputs: np.ndarray, lookup_error: float) -> tuple[float, float]:
        squares = np.square(outputs - exact, dtype=np.float64).sum(1)
        overall = squares.sum() / (energies.sum() + floor)
        # Each row counts equally too, so that large rows cannot hide what happens to small ones.
        by_row = np.mean(squares / (energies + floor))
        return float(np.sqrt(np.sqrt(overall * by_row) + lookup_error)), float(np.sqrt(overall))

    best: dict[str, Choice] = {}
    for smoothing in (None, *(_smoothings(kernel, seen) if remedies else ())):
        values, scales = quantize_columns(_fold(columns, smoothing))
        rounded = values * scales
        lookup_error = 0.0
        if kind.looks_up_weights:
            restored = rounded if smoothing is None else rounded * smoothing[1][:, None]
            lookup_error = np.square(restored - columns).sum() / (np.square(columns).sum() + 1e-30)
        rows = activations.smooth(seen.sample, smoothing)
        for mode in ("static", "dynamic"):
            input_range = _smoothed_range(bounds, seen, smoothing) if mode == "static" else None
            outputs = activations.to_float(activations.to_uint8(rows, input_range)) @ rounded
            plain, corrected = (
                Choice(
                    *measure(
                        outputs + _offset(columns, rounded, seen, smoothing, corrects), lookup_error
                    ),
                    input_range,
                    smoothing,
                    corrects,
                )
                for corrects in (False, True)
            )
            helps = remedies and corrected.score < _WORTH_CORRECTING * plain.score
            choice, rival = corrected if helps else plain, best.get(mode)
            margin = _WORTH_SMOOTHING if rival and rival.smoothing is None else 1
            if rival is None or choice.score < margin * rival.score:
                best[mode] = choice
    return best


def build_product(kind: Kind, matrix: Matrix, seen: InputStatistics, choice: Choice) -> Product:
    values, scales = quantize_columns(_fold(matrix.kernel, choice.smoothing))
    bias = matrix.bias
    if choice.smoothing is not None or choice.corrects_bias:
        offset = _offset(
            matrix.kernel, values * scales, seen, choice.smoothing, choice.corrects_bias
        )
        bias = offset if bias is None else bias + offset
    return Product(
        pack(values, scales, gates=kind.gates), bias, choice.input_range, choice.smoothing
    )
