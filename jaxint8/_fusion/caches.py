"""Finds keys or values in the array that stores them, so that attention can read them there.

A slice is a copy. So is a reshape of a cache that was just updated: XLA merges it with the update,
which then cannot be done in place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.replacement import clamped
from jaxint8._graph.axes import PLACEMENTS
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import AxisLayout, View, atoms, require
from jaxint8._numerics.arrays import Array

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
        moved = (clamped(at, own.highest) * own.stride for own, at in pairs)
        return jnp.asarray(sum(moved, np.int32(self.view.offset)))


def _rearranger(value: Value) -> Node | None:
    """The node that cuts or transposes an array into this one."""
    node = value.source.node
    if not (node and node.moves) or node.name in (*PLACEMENTS, "convert_element_type"):
        return None
    return None if node.moves[0].repeats or node.moves[0].flips else node


def _holder(value: Value) -> Value:
    node = _rearranger(value)
    return _holder(node.inputs[0]) if node else value.source


def is_cache(view: View) -> bool:
    return bool(_holder(view.value).made_by(*_UPDATES))


def _located(value: Value) -> Stored:
    node = _rearranger(value)
    if not node:
        require(isinstance(value.size, int) and value.size < 2**31 and value.dtype == np.float32)
        return Stored(value.source, Strided.whole(value.shape))
    array, view, starts = _located(node.inputs[0])
    move, cuts = node.moves[node.outputs.index(value.source)], []
    for cut in move.cuts:
        if isinstance(cut.start, Value):
            require(len(view.axes[cut.axis]) == 1 and isinstance(cut.count, int))
            ((size, stride),) = view.axes[cut.axis]
            starts += (Start(cut.start, size - cut.count, stride),)
        cuts.append(cut._replace(start=0) if isinstance(cut.start, Value) else cut)
    return Stored(array, view.moved(move._replace(cuts=tuple(cuts))).reshaped(value.shape), starts)


def stored(view: View, runs: Sequence[AxisLayout]) -> Stored:
    """Each of the `runs` of axes becomes one. Raises `NoMatch` unless strides describe that."""
    found, own = _located(view.value), view.axes
    require(runs and set(atoms(*runs)) == set(own))
    by_axis = found.view.reshaped([axis.size for axis in own])
    merged = by_axis.regrouped(*([own.index(axis) for axis in atoms(run)] for run in runs))
    require(all(len(parts) <= 1 for parts in merged.axes))
    return found._replace(view=merged)
