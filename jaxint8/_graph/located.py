"""Finds an array inside the one that stores it, so that a custom call can read it there.

XLA copies a slice before a custom call. A call that gets the whole array and the indices copies
nothing, and needs no kernel to compute an offset.
"""

from typing import NamedTuple

import numpy as np

from jaxint8._graph.axes import PLACEMENTS
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import require


class Index(NamedTuple):
    """A traced integer. `wrap` is added to a negative one, as JAX does before it clamps."""

    value: Value
    wrap: int = 0


class Start(NamedTuple):
    """Where a slice begins along one axis, if that is traced."""

    at: Index
    highest: int
    stride: int


class Located(NamedTuple):
    """The elements of `array` that a value holds. Each of the `starts` moves the view."""

    array: Value
    view: Strided
    starts: tuple[Start, ...] = ()


def index_of(value: Value) -> Index:
    """Reads a value as an `Index`, looking through JAX's `where(i < 0, i + n, i)`."""
    if node := value.source.made_by("select_n"):
        test, kept, moved = (own.source for own in (*node.inputs, *node.inputs)[:3])
        less, plus = test.made_by("lt"), moved.made_by("add")
        if less and plus and kept.dtype == np.int32 and len(node.inputs) == 3:
            is_same = less.inputs[0].source is kept and plus.inputs[0].source is kept
            if is_same and less.inputs[1].scalar == 0 and (plus.inputs[1].scalar or 0) > 0:
                return Index(kept, int(plus.inputs[1].scalar))
    return Index(value.source)


def rearranger(value: Value) -> Node | None:
    """Returns the node that slices or transposes an array into this one, if there is one."""
    node = value.source.node
    if not (node and node.moves) or node.name in (*PLACEMENTS, "convert_element_type"):
        return None
    return None if node.moves[0].repeats or node.moves[0].flips else node


def holder(value: Value) -> Value:
    node = rearranger(value)
    return holder(node.inputs[0]) if node else value.source


def located(value: Value) -> Located:
    """Finds the value inside the array that stores it. Raises `NoMatch` if strides cannot."""
    node = rearranger(value)
    if not node:
        require(isinstance(value.size, int))
        return Located(value.source, Strided.whole(value.shape))
    array, view, starts = located(node.inputs[0])
    move, cuts = node.moves[node.outputs.index(value.source)], []
    for cut in move.cuts:
        if isinstance(cut.start, Value):
            require(len(view.axes[cut.axis]) == 1 and isinstance(cut.count, int))
            ((size, stride),) = view.axes[cut.axis]
            starts += (Start(index_of(cut.start), size - cut.count, stride),)
        cuts.append(cut._replace(start=0) if isinstance(cut.start, Value) else cut)
    return Located(array, view.moved(move._replace(cuts=tuple(cuts))).reshaped(value.shape), starts)
