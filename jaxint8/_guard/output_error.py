"""How far a model's outputs moved, measured so that nothing large can hide it.

Each output array is judged alone, and the worst decides. Integer outputs count the share of their
elements that differ. Float outputs take the largest of several relative errors: see `_views`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._calibration.sample import rows_to_keep

_FEWEST_FOR_A_MEAN = 8
_NOISE = 1e-5  # A spread below this share of the values is float32's own rounding.
# A few columns or rows may have this many times the error that is allowed of the whole.
_MINORITY_ALLOWANCE = 3
# A batch with fewer rows is such a minority. With fewer integers, their share is mostly chance.
_FEWEST_ROWS_OF_A_BATCH, _FEWEST_INTEGERS = 16, 100


class Output(NamedTuple):
    name: str
    rows: np.ndarray  # [rows, last axis]
    items: np.ndarray  # For each row, its index on the first axis.
    item_count: int


Outputs = list[Output]
Pairs = Sequence[tuple[np.ndarray, np.ndarray]]  # The expected and the actual rows of each batch.


class Error(NamedTuple):
    value: float
    output: str | None  # The worst one.


def summarise(tree: Any) -> Outputs:
    """A bounded copy of one batch's outputs."""
    outputs = []
    for keys, leaf in jax.tree.leaves_with_path(tree):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            continue
        array = np.asarray(leaf)
        if np.iscomplexobj(array):
            array = np.concatenate([np.atleast_1d(array.real), np.atleast_1d(array.imag)], -1)
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        width = array.shape[-1] if array.ndim > 1 else 1
        rows = array.reshape(array.size // max(width, 1), width)
        taken = np.arange(len(rows))
        if is_float and len(rows) > rows_to_keep(width):
            taken = np.random.default_rng(0).permutation(taken)[: rows_to_keep(width)]
        item_count = len(array) if array.ndim else 1
        items = taken * item_count // max(len(rows), 1)
        rows = rows[taken].astype(np.float32 if is_float else np.int64, copy=False)
        outputs.append(Output(f"output{jax.tree_util.keystr(keys)}", rows, items, item_count))
    return outputs


def _ratios(
    errors: np.ndarray, values: np.ndarray, raw: np.ndarray, axis: int | None, tail: float
) -> tuple[np.ndarray, np.ndarray]:
    """Relative errors along an axis, and those of them whose spread rests on enough values.

    What has no spread to be relative to is left out.
    """
    squares = np.square(values)
    error, size, whole, peaks = (
        np.atleast_1d(a.sum(axis)) for a in (errors**2, squares, raw**2, squares**2)
    )
    usable = size > _NOISE**2 * whole
    ratios = np.sqrt(error[usable] / size[usable])
    # The more spreads there are, the further the smallest falls short by chance. A percentile does
    # not.
    enough = max(6, 3 * math.log(len(size)) if tail == 1 else 0)
    return ratios, ratios[(size**2 >= enough * peaks)[usable]]


def _worst_batch(
    errors: np.ndarray, values: np.ndarray, raw: np.ndarray, counts: np.ndarray
) -> float:
    """`counts` has the number of rows in each batch."""
    batches = np.repeat(np.arange(len(counts)), counts)
    error, size, whole = (
        np.bincount(batches, np.square(own).sum(1), len(counts)) for own in (errors, values, raw)
    )
    usable = (size > _NOISE**2 * whole) & (counts * values.shape[1] >= _FEWEST_FOR_A_MEAN)
    allowances = np.where(counts < _FEWEST_ROWS_OF_A_BATCH, _MINORITY_ALLOWANCE, 1)
    return float((np.sqrt(error[usable] / size[usable]) / allowances[usable]).max(initial=0))


def _views(values: np.ndarray, errors: np.ndarray, counts: np.ndarray) -> Iterator[float]:
    def centred(array: np.ndarray, *axes: int) -> np.ndarray:
        for axis in axes:
            array = array - array.mean(axis, keepdims=True)
        return array

    def view(axes: Sequence[int], along: int | None, tail: float = 1.0) -> float:
        """The worst of a few. Of many, the median, since some are nearly constant, and the tail."""
        own = centred(errors, *axes), centred(values, *axes)
        ratios, steady = _ratios(*own, values, along, tail)
        if len(ratios) <= _FEWEST_FOR_A_MEAN:
            return float(ratios.max(initial=0))
        worst = np.quantile(steady, tail, method="higher") if len(steady) else 0
        return float(max(np.median(ratios), worst / _MINORITY_ALLOWANCE))

    rows, columns = values.shape
    axes = [axis for axis, enough in enumerate((rows >= _FEWEST_FOR_A_MEAN, columns > 1)) if enough]
    yield view((), None) if values.any() else float(errors.any())
    yield view(axes, None)  # Without the offsets of rows and of columns.
    for own in ((), axes) if len(counts) > 1 else ():
        yield _worst_batch(centred(errors, *own), centred(values, *own), values, counts)
    if 0 in axes:
        yield view([0], 0)  # Each column against its own spread.
    if min(rows, columns) > _FEWEST_FOR_A_MEAN:
        yield view([1], 1, tail=0.99)  # Each row against its own spread.


def _joined(pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([a for a, _ in pairs]), np.concatenate([b for _, b in pairs])


def _integer_error(pairs: Pairs) -> float:
    """The share that differ: of all, of those that are not the usual value, or of one batch."""
    expected, actual = _joined(pairs)
    values, counts = np.unique(expected, return_counts=True)
    rare = (expected != actual)[expected != values[counts.argmax()]]
    parts = (rare, *(a != b for a, b in pairs))
    large = [part for part in parts if part.size >= _FEWEST_INTEGERS]
    return float(max(part.mean() for part in (expected != actual, *large)))


def float_error(pairs: Pairs) -> float:
    expected, actual = _joined(pairs)
    if not expected.size:
        return 0.0
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all():
        return math.inf
    values = np.where(finite, expected, 0).astype(np.float64)
    errors = np.where(finite, actual, 0) - values
    # Masked logits, such as -1e9, pass through unchanged and say nothing about the rest.
    moved = errors != 0
    if moved.any():
        masked = ~finite | (~moved & (np.abs(values) > 100 * np.abs(values[moved]).max()))
        if masked.any():
            kept = np.maximum((~masked).sum(1, keepdims=True), 1)
            values = np.where(
                masked, np.where(masked, 0, values).sum(1, keepdims=True) / kept, values
            )
    return max(_views(values, errors, np.array([len(own) for own, _ in pairs])))


def _paired(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> Iterator[tuple[str, Pairs]]:
    """The rows of each output."""
    groups: dict[Any, list[tuple[np.ndarray, np.ndarray]]] = {}
    for wanted, found in zip(expected, actual, strict=True):
        pairs = list(zip(wanted, found, strict=True))
        # Once a decoder picks another token, its later logits are for another sequence.
        diverged: dict[int, list[int]] = {}
        for a, b in pairs:
            if a.rows.dtype == np.int64 and a.item_count > 1:
                diverged.setdefault(a.item_count, []).extend(a.items[(a.rows != b.rows).any(1)])
        for a, b in pairs:
            if a.rows.dtype == np.int64:
                key, pair = (a.name, 0), (a.rows.ravel(), b.rows.ravel())
            else:
                kept = ~np.isin(a.items, diverged.get(a.item_count, []))
                kept |= kept.mean() < 0.5 if kept.size else False
                key, pair = (a.name, a.rows.shape[1]), (a.rows[kept], b.rows[kept])
            groups.setdefault(key, []).append(pair)
    for (name, _), group in groups.items():
        yield name, group


def worst_error(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> Error:
    errors = (
        Error((_integer_error if pairs[0][0].dtype == np.int64 else float_error)(pairs), name)
        for name, pairs in _paired(expected, actual)
        if any(rows.size for rows, _ in pairs)
    )
    return max(errors, key=lambda error: error.value, default=Error(0.0, None))


def row_counts(outputs: Sequence[Outputs]) -> tuple[int, int]:
    """The rows of the longest output, and the elements of the largest one of integers."""
    pairs = [_joined(own)[0] for _, own in _paired(outputs, outputs)]
    integers = (len(rows) for rows in pairs if rows.dtype == np.int64)
    return max(map(len, pairs), default=0), max(integers, default=0)


def mean_cosine(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> float | None:
    """Between corresponding rows, of the worst float output."""
    cosines = []
    for pair in (_joined(own) for _, own in _paired(expected, actual)):
        if pair[0].dtype != np.int64 and pair[0].size:
            a, b = (np.where(np.isfinite(pair[0]), rows, 0).astype(np.float64) for rows in pair)
            a, b = (a.T, b.T) if a.shape[1] == 1 else (a, b)
            norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
            same = (a == b).all(1)
            cosines.append(
                float(np.where(same, 1, (a * b).sum(1) / np.maximum(norms, 1e-300)).mean())
            )
    return min(cosines, default=None)
