"""Follows the slices of a stacked array as they are taken, updated and put together again."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxint8._graph.axes import PLACEMENTS, Move, is_array
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.located import Index, index_of
from jaxint8._graph.views import NoMatch, require

UPDATES = ("dynamic_update_slice", "scatter")
# For each axis of a stack, the one position that is taken, or None for all of them.
Place = tuple[int | Index | None, ...]


class Counter(Index):
    """An index that is known to lie within its axis."""


class Part(NamedTuple):
    """The slice `stack[place]` after the `updates`, ignoring size-1 axes."""

    stack: Value
    place: Place
    updates: frozenset[Node] = frozenset()

    @property
    def is_whole(self) -> bool:
        return all(at is None for at in self.place)

    def axes_of(self, shape: Sequence[int]) -> dict[int, int]:
        """Maps each axis of `shape` that is longer than 1 to the stack's axis."""
        sizes = self.stack.shape
        free = [axis for axis, at in enumerate(self.place) if at is None and sizes[axis] != 1]
        own = [axis for axis, size in enumerate(shape) if size != 1]
        require([shape[axis] for axis in own] == [sizes[axis] for axis in free])
        return dict(zip(own, free, strict=True))


def _may_overlap(a: Place, b: Place) -> bool:
    pairs = zip(a, b, strict=True)
    return not any(isinstance(i, int) and isinstance(j, int) and i != j for i, j in pairs)


def _lies_in(inner: Place, outer: Place) -> bool:
    return all(at is None or at == own for own, at in zip(inner, outer, strict=True))


def _columns(indices: Value) -> list[Value]:
    """Returns the scalars of a scatter's only index vector."""
    joined = indices.source.made_by("concatenate", "stack")
    columns = joined.inputs if joined else [indices]
    require(len(indices.shape) == 1 and all(own.size == 1 for own in columns))
    return columns


class Parts:
    """Maps each value of a graph to the `Part` of a stack that it is, by default all of itself.

    `counters` maps integer values to a limit, if they are known to lie in `[0, limit)`.

    Attributes:
        reassembled: The values that are a whole stack again, after some slices were updated.
    """

    def __init__(self, graph: Graph, counters: Mapping[Value, int]) -> None:
        self._counters, self._parts = counters, dict[Value, Part]()
        self.reassembled: list[Part] = []
        for node in graph.nodes:
            values = *node.inputs, *node.outputs
            if node.inputs and all(is_array(v) and isinstance(v.size, int) for v in values):
                try:
                    found = self._follow(node)
                    for part, value in zip(found, node.outputs, strict=True):
                        part.axes_of(value.shape)
                except NoMatch:
                    continue
                self._parts.update(zip(node.outputs, found, strict=True))

    def __getitem__(self, value: Value) -> Part:
        return self._parts.get(value) or Part(value, (None,) * len(value.shape))

    def reaching(self, place: Place, updates: Iterable[Node]) -> frozenset[Node]:
        """Returns the `updates` that may write to `place`."""
        return frozenset(u for u in updates if _may_overlap(self[u.inputs[0]].place, place))

    def _follow(self, node: Node) -> list[Part]:
        if node.passes:
            return [self[node.passes]]
        if node.name in ("concatenate", "stack"):
            return [self._noted(self._joined(node))]
        first = self[node.inputs[0]]
        if node.name in UPDATES:
            written = self[node.inputs[1 if node.name == "dynamic_update_slice" else 2]]
            if written.stack is first.stack:
                return [self._noted(self._put_back(node, first, written))]
            return [first._replace(updates=first.updates | {node})]
        require(node.moves and node.name not in (*PLACEMENTS, "convert_element_type"))
        return [self._taken(first, node.inputs[0], move) for move in node.moves]

    def _noted(self, part: Part) -> Part:
        self.reassembled += [part] * part.is_whole
        return part

    def _position(self, start: Any, size: int, must_fit: bool = False) -> int | Index:
        """Reads a start index, clamped to the axis. With `must_fit`, it must be known in range."""
        if isinstance(start, Value) and start.scalar is None:
            index = index_of(start)
            if self._counters.get(index.value, size + 1) <= size:
                return Counter(index.value)
            require(not must_fit)
            return index
        number = int(start.scalar if isinstance(start, Value) else start)
        require(0 <= number < size or not must_fit)
        return min(max(number, 0), size - 1)

    def _within(self, part: Part, value: Value, positions: Mapping[int, int | Index]) -> Place:
        axes, place = part.axes_of(value.shape), list(part.place)
        for axis in positions.keys() & axes.keys():
            place[axes[axis]] = positions[axis]
        return tuple(place)

    def _taken(self, part: Part, value: Value, move: Move) -> Part:
        require(not (move.flips or move.repeats or move.reorders))
        require(all(cut.count == 1 for cut in move.cuts))
        positions = {c.axis: self._position(c.start, value.shape[c.axis]) for c in move.cuts}
        place = self._within(part, value, positions)
        return Part(part.stack, place, self.reaching(place, part.updates))

    def _written_positions(self, node: Node) -> dict[int, int | Index]:
        shape = node.inputs[0].shape
        if node.name == "dynamic_update_slice":
            cut = [axis for axis, size in enumerate(node.inputs[1].shape) if size != shape[axis]]
            return {axis: self._position(node.inputs[2 + axis], shape[axis]) for axis in cut}
        numbers, columns = node.params["dimension_numbers"], _columns(node.inputs[1])
        require(not numbers.operand_batching_dims)
        # A slice that was read at a clamped index would be dropped when it is written.
        drops = node.params["mode"] != jax.lax.GatherScatterMode.CLIP
        pairs = zip(numbers.scatter_dims_to_operand_dims, columns, strict=True)
        return {axis: self._position(own, shape[axis], drops) for axis, own in pairs}

    def _put_back(self, node: Node, target: Part, written: Part) -> Part:
        positions, shape = self._written_positions(node), node.inputs[0].shape
        update = node.inputs[1 if node.name == "dynamic_update_slice" else 2]
        require(update.size == np.prod([n for a, n in enumerate(shape) if a not in positions]))
        require(written.place == self._within(target, node.inputs[0], positions))
        require(self.reaching(written.place, target.updates) <= written.updates)
        fresh = written.updates - target.updates
        require(all(_lies_in(self[own.inputs[0]].place, written.place) for own in fresh))
        return target._replace(updates=target.updates | fresh)

    def _joined(self, node: Node) -> Part:
        pieces, (out,) = [self[value] for value in node.inputs], node.outputs
        axis = node.params["dimension" if node.name == "concatenate" else "axis"]
        require(len(pieces) == out.shape[axis] > 1)
        require(all(piece.stack is pieces[0].stack for piece in pieces))
        place = tuple(
            a if a == b else None for a, b in zip(*(p.place for p in pieces[:2]), strict=True)
        )
        whole = Part(pieces[0].stack, place, frozenset().union(*(p.updates for p in pieces)))
        for at, piece in enumerate(pieces):
            require(piece.place == self._within(whole, out, {axis: at}))
            require(self.reaching(piece.place, whole.updates) == piece.updates)
        return whole
