"""Reads slices, flips, transposes and broadcasts within a row as the channels that they take."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._graph.axes import PLACEMENTS, Move
from jaxint8._graph.casts import uncast
from jaxint8._graph.graph import Value
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import Axis, NoMatch, require

# A wider row is no token's features, and XLA would not store what it only rearranges.
WIDEST = 2**16


def _move_to(value: Value) -> Move | None:
    node = value.node
    if not (node and node.moves) or node.name in (*PLACEMENTS, "convert_element_type"):
        return None
    move = node.moves[node.outputs.index(value)]
    return None if any(isinstance(cut.start, Value) for cut in move.cuts) else move


def sources_of(value: Value) -> Iterator[tuple[Value, Strided]]:
    """Yields each array that the value only rearranges, nearest first, with its view of that."""
    moves: list[tuple[Value, Move]] = []
    while value.node and value.size != 0 and (move := _move_to(value)):
        moves.insert(0, (value.node.inputs[0], move))
        value = uncast(value.node.inputs[0])
        with contextlib.suppress(NoMatch, InconclusiveDimensionOperation):
            view = Strided.whole(value.shape)
            for operand, own in moves:
                view = view.reshaped(operand.shape).moved(own)
            yield value, view


def channels_in_rows(view: Strided, rows: Any, width: int, source_width: int) -> np.ndarray:
    """Returns the channels that every row takes from its own source row, or raises `NoMatch`."""
    along_rows, within = view.reshaped((rows, width)).axes
    require(along_rows == (() if rows == 1 else ((rows, source_width),)))
    require(all(isinstance(number, int) for run in within for number in run))
    require(width <= WIDEST or within == ((width, 1),))
    channels = np.asarray(Strided(view.offset, (within,)).indices(np))
    require(channels.min() >= 0 and channels.max() < source_width)
    return channels


def spread_channels(own: Sequence[Axis], wanted: Sequence[Axis]) -> np.ndarray:
    """Returns the channel indices that broadcast a row with `own` axes to the `wanted` ones."""
    whole = Strided.whole([axis.size for axis in own])
    view = whole.broadcast([axis.size for axis in wanted], [wanted.index(axis) for axis in own])
    return np.ravel(view.indices(np))


def joined_channels(widths: Sequence[int], groups: int) -> np.ndarray:
    """Returns the channel order that regroups side-by-side parts, `widths` of each per group."""
    parts = np.split(np.arange(groups * sum(widths)), groups * np.cumsum(widths)[:-1])
    return np.hstack([part.reshape(groups, -1) for part in parts]).ravel()
