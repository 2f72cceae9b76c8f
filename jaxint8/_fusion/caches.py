"""Finds keys or values in the array that stores them, so that attention can read them there.

A slice is a copy. So is a reshape of a cache that was just updated: XLA merges it with the update,
which then cannot be done in place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxint8._graph.graph import Value
from jaxint8._graph.strided import Strided, views_after
from jaxint8._graph.views import Layout, View, atoms, require
from jaxint8._numerics.arrays import Array

_CUTS = ("slice", "dynamic_slice", "split", "unstack")
_UPDATES = ("dynamic_update_slice", "scatter")


class Start(NamedTuple):
    """Where a slice begins along one axis, if that is traced."""

    value: Value
    highest: int
    stride: int


class Stored(NamedTuple):
    """`view` has one run at most for each of the handler's axes."""

    array: Value
    view: Strided
    starts: tuple[Start, ...] = ()

    def description(self, numbers: Sequence[int]) -> list[int]:
        runs = [runs[0] if runs else (1, 0) for runs in self.view.axes]
        triples = [n for number, run in zip(numbers, runs, strict=True) for n in (number, *run)]
        return [len(numbers), *triples, -1 if self.starts else self.view.offset]

    def offset(self, indices: Sequence[Array]) -> Array:
        pairs = zip(self.starts, indices, strict=True)
        moved = (jnp.clip(at.astype(np.int32), 0, own.highest) * own.stride for own, at in pairs)
        return sum(moved, np.int32(self.view.offset))


def _holder(value: Value) -> Value:
    value = value.source
    node = value.made_by(*_CUTS, "transpose")
    return _holder(node.inputs[0]) if node else value


def is_cache(view: View) -> bool:
    return bool(_holder(view.value).made_by(*_UPDATES))


def _located(value: Value) -> Stored:
    node = value.source.made_by(*_CUTS, "transpose")
    if not node:
        require(isinstance(value.size, int) and value.size < 2**31 and value.dtype == np.float32)
        return Stored(value.source, Strided.whole(value.shape))
    array, view, starts = _located(node.inputs[0])
    if node.name != "dynamic_slice":
        view = views_after(node, view)[node.outputs.index(value.source)]
    for axis, size in enumerate(node.params.get("slice_sizes", ())):
        if highest := view.shape[axis] - size:
            require(len(view.axes[axis]) == 1 and isinstance(size, int))
            starts += (Start(node.inputs[1 + axis], highest, view.axes[axis][0][1]),)
            view = view.sliced(axis, 0, size)
    return Stored(array, view.reshaped(value.shape), starts)


def stored(view: View, runs: Sequence[Layout]) -> Stored:
    """Each of the `runs` of axes becomes one. Raises `NoMatch` unless strides describe that."""
    found, own = _located(view.value), view.axes
    require(runs and set(atoms(*runs)) == set(own))
    by_axis = found.view.reshaped([axis.size for axis in own])
    merged = by_axis.regrouped(*([own.index(axis) for axis in atoms(run)] for run in runs))
    require(all(len(parts) <= 1 for parts in merged.axes))
    return found._replace(view=merged)
