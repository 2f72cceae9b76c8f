"""Updates a stacked cache in place, where the model updates its slices and stacks them again.

Each update of a slice becomes one of the whole stack, and each reader slices the newest stack.
XLA keeps one copy only if every read is done before the next update, so reads that the next update
does not wait for are moved behind it.
"""

import collections
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.precision import permitted_graph
from jaxint8._graph.graph import Graph, Node, Value, evaluate
from jaxint8._graph.located import Index
from jaxint8._graph.parts import UPDATES, Counter, Part, Parts
from jaxint8._numerics.arrays import Array
from jaxint8._ops.slices import as_index


class _Unfit(Exception):
    """The stack that is its argument cannot be updated in place."""


def _indices(part: Part) -> list[Value]:
    return [at.value for at in part.place if isinstance(at, Index)]


def _starts(part: Part, arrays: Iterator[Array]) -> list[Array]:
    """Returns the index at which the part begins along each of the stack's axes."""

    def start(at: int | Index | None, size: int) -> Array:
        if not isinstance(at, Index):
            return np.array(at or 0, np.int32)
        index = as_index(next(arrays), size - 1)
        if isinstance(at, Counter):
            return index
        return jnp.clip(jnp.where(index < 0, index + at.wrap, index), 0, size - 1)

    return list(map(start, part.place, part.stack.shape))


def _read(part: Part, shape: tuple[int, ...], stack: Array, *indices: Array) -> list[Array]:
    starts = _starts(part, iter(indices))
    sizes = [n if at is None else 1 for n, at in zip(stack.shape, part.place, strict=True)]
    return [
        jax.lax.dynamic_slice(stack, starts, sizes, allow_negative_indices=False).reshape(shape)
    ]


def _scattered_axes(part: Part, shape: Sequence[int]) -> list[int]:
    """Returns the stack's axis for each of the part's, even size-1 ones that a scatter indexes."""
    free = (axis for axis, at in enumerate(part.place) if at is None)
    axes = [next((axis for axis in free if part.stack.shape[axis] == size), -1) for size in shape]
    if -1 in axes:
        raise _Unfit(part.stack)
    return axes


def _scatter(node: Node, part: Part, axes: list[int], stack: Array, *arrays: Array) -> list[Array]:
    starts = _starts(part, pending := iter(arrays))
    (indices, new), old = pending, node.params["dimension_numbers"]
    others = [axis for axis in range(stack.ndim) if axis not in axes]
    indices = jnp.asarray(indices, np.int32 if indices.dtype.itemsize < 4 else indices.dtype)
    columns = [jnp.full((*indices.shape[:-1], 1), starts[axis], indices.dtype) for axis in others]
    numbers = old._replace(
        inserted_window_dims=tuple(sorted([*others, *(axes[a] for a in old.inserted_window_dims)])),
        scatter_dims_to_operand_dims=(
            *others,
            *(axes[a] for a in old.scatter_dims_to_operand_dims),
        ),
        operand_batching_dims=tuple(axes[a] for a in old.operand_batching_dims),
    )
    options = {name: node.params[name] for name in ("unique_indices", "mode")}
    indices = jnp.concatenate([*columns, indices], -1)
    return [jax.lax.scatter(stack, indices, new, numbers, **options)]


def _update_slice(node: Node, part: Part, stack: Array, *arrays: Array) -> list[Array]:
    pending, shape = iter(arrays), node.inputs[0].shape
    starts = _starts(part, pending)
    (new, *given), sizes = pending, [1] * stack.ndim
    for axis, own in part.axes_of(shape).items():
        starts[own], sizes[own] = as_index(given[axis], shape[axis] - 1), new.shape[axis]
    new = jnp.reshape(new, sizes)
    return [jax.lax.dynamic_update_slice(stack, new, starts, allow_negative_indices=False)]


def _updates_first(graph: Graph, updates: Collection[Node]) -> list[Node]:
    """Orders the nodes so that only those that an update needs come before it."""
    effects = [node for node in graph.nodes if node.has_effects]
    earlier, order = dict(zip(effects[1:], effects, strict=False)), dict[Node, None]()
    for goal in (node for node in graph.nodes if node in updates):
        needed, pending = {goal}, [goal]
        while pending:
            node = pending.pop()
            makers = {earlier.get(node), *(value.node for value in node.inputs)}
            fresh = [own for own in makers if own and own not in needed and own not in order]
            needed.update(fresh)
            pending += fresh
        order |= dict.fromkeys(sorted(needed, key=lambda node: node.position))
    return list(order | dict.fromkeys(graph.nodes))


def _like(node: Node, inputs: Sequence[Value], run: Any, outputs: Sequence[Value]) -> Node:
    """Returns a node with the origin of `node`. It is not linked, so the graph is unchanged."""
    new = Node(node.name, inputs, run)
    new.outputs, new.scope, new.traceback = list(outputs), node.scope, node.traceback
    return new


class _Editor:
    def __init__(self, parts: Parts, updates: Mapping[Value, Collection[Node]]) -> None:
        self._parts, self._updates = parts, updates
        self._newest = {stack: stack for stack in updates}
        self._done: dict[Value, list[Node]] = {stack: [] for stack in updates}
        self.nodes: list[Node] = []

    def _is_followed(self, value: Value) -> bool:
        if not isinstance(value.aval, jax.core.ShapedArray):
            return False
        stack, _, updates = self._parts[value]
        return stack in self._updates and all(own in self._updates[stack] for own in updates)

    def _operands(self, value: Value) -> tuple[Part, list[Value]]:
        part = self._parts[value]
        # A later update overwrote it.
        if self._parts.reaching(part.place, self._done[part.stack]) != part.updates:
            raise _Unfit(part.stack)
        return part, [self._newest[part.stack], *_indices(part)]

    def _read(self, reader: Node, value: Value) -> Value:
        if not self._is_followed(value):
            return value
        (part, inputs), copy = self._operands(value), Value(value.aval)
        if part.is_whole and value.shape == part.stack.shape:
            return inputs[0]
        self.nodes.append(
            _like(reader, inputs, functools.partial(_read, part, value.shape), [copy])
        )
        return copy

    def add(self, node: Node) -> None:
        outputs = node.outputs
        if not outputs or any(not self._is_followed(v) or v in self._newest for v in outputs):
            inputs = [self._read(node, value) for value in node.inputs]
            self.nodes.append(_like(node, inputs, node.run, node.outputs))
        elif node in self._parts[outputs[0]].updates:
            rest = [self._read(node, value) for value in node.inputs[1:]]
            part, inputs = self._operands(node.inputs[0])
            self._newest[part.stack] = newest = Value(part.stack.aval)
            self._done[part.stack].append(node)
            run = functools.partial(_update_slice, node, part)
            if node.name == "scatter":
                run = functools.partial(
                    _scatter, node, part, _scattered_axes(part, node.inputs[0].shape)
                )
            self.nodes.append(_like(node, inputs + rest, run, [newest]))


class InPlace(NamedTuple):
    """A graph's nodes in a new order, with the updates of each of the `stacks` done in place."""

    graph: Graph
    nodes: list[Node]
    stacks: Mapping[Value, Collection[Node]]

    def run(self, *arguments: Any) -> list[Any]:
        arrays = evaluate(self.nodes[:-1], dict(zip(self.graph.inputs, arguments, strict=True)))
        return [arrays.get(value, value.constant) for value in self.nodes[-1].inputs]


def in_place(graph: Graph, counters: Mapping[Value, int]) -> InPlace:
    parts, updates = Parts(graph, counters), collections.defaultdict[Value, set[Node]](set)
    for part in parts.reassembled:
        updates[part.stack] |= part.updates
    while updates:
        editor = _Editor(parts, updates)
        try:
            for node in _updates_first(graph, set().union(*updates.values())):
                editor.add(node)
            return InPlace(graph, editor.nodes, updates)
        except _Unfit as unfit:
            del updates[unfit.args[0]]
    return InPlace(graph, graph.nodes, {})


def with_updates_in_place(graph: Graph) -> Graph:
    if not any(node.name in UPDATES for node in graph.nodes):
        return graph
    edited = in_place(graph, {})
    return permitted_graph(graph.traced(edited.run), graph.permits) if edited.stacks else graph
