"""Measures how far a model's outputs moved, in such a way that nothing large can hide it.

Each output array is judged alone, and the worst decides. Integer outputs count the share of their
elements that differ. For float outputs, see `float_error.py`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._calibration.sample import rows_to_keep
from jaxint8._guard.float_error import Pairs, float_error

_FEWEST_INTEGERS = 100  # With fewer, the share of them that differ is mostly chance.


class Output(NamedTuple):
    name: str
    rows: np.ndarray  # [rows, last axis]
    items: np.ndarray  # For each row, its index on the first axis.
    item_count: int


Outputs = list[Output]


class Error(NamedTuple):
    value: float
    output: str | None  # The name of the worst output.


def summarise(tree: Any) -> Outputs:
    """Returns a copy of one batch's outputs, with the rows of large float ones sampled."""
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


def _joined(pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([a for a, _ in pairs]), np.concatenate([b for _, b in pairs])


def _integer_error(pairs: Pairs) -> float:
    """Returns the share of integer outputs that differ.

    It is the worst of the shares among all, among all but the commonest value, and in one batch.
    """
    expected, actual = _joined(pairs)
    values, counts = np.unique(expected, return_counts=True)
    rare = (expected != actual)[expected != values[counts.argmax()]]
    parts = (rare, *(a != b for a, b in pairs))
    large = [part for part in parts if part.size >= _FEWEST_INTEGERS]
    return float(max(part.mean() for part in (expected != actual, *large)))


def _paired(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> Iterator[tuple[str, Pairs]]:
    """Yields each output's name, with its expected and actual rows in each batch."""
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
                taken = slice(None) if kept.all() else kept  # A slice copies nothing.
                key, pair = (a.name, a.rows.shape[1]), (a.rows[taken], b.rows[taken])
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
    """Returns the row count of the longest output, and the size of the largest integer one."""
    counts = [
        (sum(len(rows) for rows, _ in pairs), pairs[0][0].dtype)
        for _, pairs in _paired(outputs, outputs)
    ]
    integers = (count for count, dtype in counts if dtype == np.int64)
    return max((count for count, _ in counts), default=0), max(integers, default=0)


def mean_cosine(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> float | None:
    """Returns the mean cosine similarity of corresponding rows, for the worst float output."""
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
