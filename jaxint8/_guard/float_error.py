"""Measures float outputs by the largest of several relative errors, so nothing large hides a loss.

Rows are read a few at a time, since a vocabulary's logits in float64 would take gigabytes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_FEWEST_FOR_A_MEAN = 8
_NOISE = 1e-5  # A spread below this share of the values is float32's own rounding.
# A few columns or rows may have this many times the error that is allowed of the whole.
_MINORITY_ALLOWANCE = 3
_FEWEST_ROWS_OF_A_BATCH = 16  # A batch with fewer rows gets that allowance too.
_VALUES_AT_ONCE = 1 << 14

Pairs = Sequence[tuple[np.ndarray, np.ndarray]]  # The expected and the actual rows of each batch.
Blocks = Iterator[tuple[np.ndarray, np.ndarray]]


class _Sums(NamedTuple):
    """For each row or column: the sums of the errors' squares, and of the values' powers."""

    error: np.ndarray
    size: np.ndarray
    peaks: np.ndarray  # The sums of the values' fourth powers.


def _sums(values: np.ndarray, errors: np.ndarray, axis: int) -> np.ndarray:
    squares, subscripts = np.square(values), "ij,ij->" + "ji"[axis]
    return np.stack([np.einsum(subscripts, x, x) for x in (errors, values, squares)])


def _blocks(pairs: Pairs) -> Blocks:
    for expected, actual in pairs:
        step = max(_VALUES_AT_ONCE // expected.shape[1], 1)
        for first in range(0, len(expected), step):
            yield expected[first : first + step], actual[first : first + step]


def _unmasked(pairs: Pairs, largest: float) -> Blocks:
    """Yields values and errors in float64, with masked entries neutralized.

    Masked logits, such as -1e9, pass through unchanged and say nothing about the rest. They are
    recognized as far above `largest`, the magnitude of the largest value that moved.
    """
    for expected, actual in _blocks(pairs):
        values = expected.astype(np.float64)
        if values.max() <= 100 * largest and values.min() >= -100 * largest:
            yield values, actual - values
            continue
        masked = ~(np.abs(values) <= 100 * largest)
        values[masked] = 0
        errors = np.where(masked, 0, actual) - values
        means = values.sum(1, keepdims=True) / np.maximum((~masked).sum(1, keepdims=True), 1)
        yield np.where(masked, means, values), errors


def _relative(sums: _Sums, whole: np.ndarray, tail: float = 1.0) -> float:
    """Returns one relative error for a set of rows or columns.

    With a few it is the worst. With many, some are nearly constant, so it is the median, or the
    discounted `tail` quantile if that is larger. Those whose spread is negligible beside their
    `whole` sum of squares are left out.
    """
    usable = sums.size > _NOISE**2 * whole
    ratios = np.sqrt(sums.error[usable] / sums.size[usable])
    if len(ratios) <= _FEWEST_FOR_A_MEAN:
        return float(ratios.max(initial=0))
    # A spread must rest on enough values. The more spreads there are, the further the smallest
    # falls short by chance. A percentile does not.
    enough = max(6, 3 * math.log(len(usable)) if tail == 1 else 0)
    steady = ratios[(sums.size**2 >= enough * sums.peaks)[usable]]
    worst = np.quantile(steady, tail, method="higher") if len(steady) else 0
    return float(max(np.median(ratios), worst / _MINORITY_ALLOWANCE))


def _worst_part(by_row: _Sums, whole: np.ndarray, counts: np.ndarray, columns: int) -> float:
    """Returns the worst relative error, overall or of a batch. `counts` has each batch's rows."""
    batches = np.repeat(np.arange(len(counts)), counts)
    error, size, whole = (
        np.bincount(batches, own, len(counts)) for own in (by_row.error, by_row.size, whole)
    )
    has_spread = size.sum() > _NOISE**2 * whole.sum()
    overall = math.sqrt(error.sum() / size.sum()) if has_spread else 0.0
    if len(counts) == 1:
        return overall
    usable = (size > _NOISE**2 * whole) & (counts * columns >= _FEWEST_FOR_A_MEAN)
    allowances = np.where(counts < _FEWEST_ROWS_OF_A_BATCH, _MINORITY_ALLOWANCE, 1)
    return float((np.sqrt(error[usable] / size[usable]) / allowances[usable]).max(initial=overall))


def _views(blocks: Callable[[], Blocks], counts: np.ndarray, columns: int) -> Iterator[float]:
    rows = int(counts.sum())
    offsets, column_wholes = np.zeros((2, columns)), np.zeros(columns)
    for values, errors in blocks():
        offsets[0] += values.sum(0)
        offsets[1] += errors.sum(0)
        column_wholes += np.einsum("ij,ij->j", values, values)
    has_offsets = rows >= _FEWEST_FOR_A_MEAN
    offsets *= has_offsets / rows

    def by_own_mean(x: np.ndarray) -> np.ndarray:
        return x - x.mean(1, keepdims=True) if columns > 1 else x

    by_column, parts = np.zeros((3, columns)), []
    for pair in blocks():
        shifted = [x - offset for x, offset in zip(pair, offsets, strict=True)]
        by_column += _sums(shifted[0], shifted[1], 0)
        sides = pair, map(by_own_mean, shifted), map(by_own_mean, pair)
        parts.append(np.stack([_sums(values, errors, 1) for values, errors in sides]))
    plain, centred, by_row = (_Sums(*own) for own in np.concatenate(parts, -1))

    if not plain.size.any():
        yield float(plain.error.any())
    yield _worst_part(plain, plain.size, counts, columns)
    # This leaves out the rows' and columns' means.
    yield _worst_part(centred, plain.size, counts, columns)
    if has_offsets:
        yield _relative(_Sums(*by_column), column_wholes)  # Each column against its own spread.
    if min(rows, columns) > _FEWEST_FOR_A_MEAN:
        yield _relative(by_row, plain.size, tail=0.99)  # Each row against its own spread.


def float_error(pairs: Pairs) -> float:
    if not any(expected.size for expected, _ in pairs):
        return 0.0
    largest = -1.0
    for expected, actual in _blocks(pairs):
        finite = np.isfinite(expected)
        if (finite & ~np.isfinite(actual)).any():
            return math.inf
        moved = np.abs(expected[finite & (expected != actual)])
        largest = max(largest, float(moved.max())) if moved.size else largest
    if largest < 0:
        return 0.0
    counts = np.array([len(expected) for expected, _ in pairs])
    return max(_views(lambda: _unmasked(pairs, largest), counts, pairs[0][0].shape[1]))
