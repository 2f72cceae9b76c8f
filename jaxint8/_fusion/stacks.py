"""Rule: a call reads one layer's weights in the stack of all the layers, with no copy."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.located import Index, holder, located
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import NoMatch, require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import on_a_cpu, operation_p
from jaxint8._ops.slices import Slice, as_index
from jaxint8._ops.weights import Unpacked


class _Pick(NamedTuple):
    """A value as `stack.reshape(*sizes, *shape)[indices]`."""

    stack: Value
    sizes: tuple[int, ...]
    indices: tuple[int | Index, ...]

    @property
    def inputs(self) -> list[Value]:
        return [self.stack, *(own.value for own in self.indices if isinstance(own, Index))]

    def slice(self, shape: tuple[int, ...], arrays: Iterator[Array]) -> Slice:
        stack = next(arrays).reshape(*self.sizes, *shape)
        indices = tuple(
            as_index(next(arrays), size - 1) if isinstance(own, Index) else own
            for own, size in zip(self.indices, self.sizes, strict=True)
        )
        return Slice(stack, indices, tuple(getattr(own, "wrap", 0) for own in self.indices))


def _pick(value: Value) -> _Pick:
    stack, view, starts = located(value)
    require(view.axes == Strided.whole(value.shape).axes)
    require(0 < value.size < stack.size)
    sizes, indices, inner, offset = list[int](), list[int | Index](), value.size, view.offset
    for start in (*sorted(starts, key=lambda start: start.stride), None):
        outer = start.stride if start else stack.size
        require(outer % inner == 0 and offset % inner == 0)
        sizes.append(outer // inner)
        indices.append(offset % outer // inner)
        offset -= offset % outer
        if start:
            sizes.append(start.highest + 1)
            indices.append(start.at)
            inner = outer * sizes[-1]
    require(offset == 0 and math.prod(sizes) * value.size == stack.size)
    kept = [pair for pair in zip(sizes, indices, strict=True) if pair[0] > 1]
    return _Pick(stack, *zip(*reversed(kept), strict=True))


def _weights_of(node: Node) -> Sequence[Value]:
    """Returns the inputs for which the node's `run` also accepts a `Slice`."""
    if node.name != operation_p.name:
        return node.takes_slices
    use = node.params["use"]
    _, products = use.unflatten(node.inputs)
    require(use.backend != "xla" and not isinstance(products[0].weights, Unpacked))
    require(not getattr(use.operation, "indexes_columns", False))
    return jax.tree.leaves([own._replace(in_float=None, source=None) for own in products])


def fuse(graph: Graph, node: Node, backend: str) -> None:
    picks: dict[Value, _Pick] = {}
    for value in _weights_of(node):
        with contextlib.suppress(NoMatch):
            if holder(value).size != value.size:
                picks[value] = _pick(value)
    require(picks)

    def run(*given: Array) -> Sequence[Array]:
        arrays = iter(given)
        operands = [
            picks[own].slice(own.shape, arrays) if own in picks else next(arrays)
            for own in node.inputs
        ]
        return node.run(*operands) if node.rule else on_a_cpu(*operands, use=node.params["use"])

    inputs = [
        part for own in node.inputs for part in (picks[own].inputs if own in picks else [own])
    ]
    new = Node(node.name, inputs, run, node.params, node.fused)
    new.refusal = node.refusal
    graph.replace(node, new)
