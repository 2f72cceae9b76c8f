"""Moves transposes past the work that follows them, until they cancel.

Our operations have their features last. A program with channels first, or with its weights on the
left, gets a transpose around each one, and those would keep every rule from matching. So would a
model's own transpose of its heads, if it rotates or normalizes them after that.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxint8._graph.axes import ELEMENT_WISE, Move, before_transpose, inverse, is_array, ranks
from jaxint8._graph.graph import Graph, Node, Value, bind
from jaxint8._graph.identities import is_unsharded
from jaxint8._graph.marks import label_of, marked
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import operation_p

_DEEPEST = 6


@dataclasses.dataclass(frozen=True)
class _OwnTranspose:
    """Marks the result of a transpose that we added, and the model did not ask for."""


def transposed(x: Array, order: Sequence[int]) -> Array:
    """A transpose that fusion will try to cancel."""
    return x if list(order) == sorted(order) else marked(jnp.transpose(x, order), _OwnTranspose())


class _Pending:
    """`base.transpose(order)`, which is computed only if something needs it."""

    def __init__(self, base: Array, order: Sequence[int]) -> None:
        self.base, self.order = base, list(order)

    @functools.cached_property
    def array(self) -> Array:
        in_order = self.order == sorted(self.order)
        return self.base if in_order else self.base.transpose(self.order)


def _computed(x: Any) -> Array:
    return x.array if isinstance(x, _Pending) else x


def _transpose(x: Any, order: Sequence[int]) -> Any:
    if isinstance(x, _Pending):
        return _Pending(x.base, [x.order[axis] for axis in order])
    return _Pending(jnp.asarray(x), order)


def _placed(x: _Pending, move: Move) -> _Pending:
    """If axes of one come or go, they go first in the base, so that its features stay last."""
    order = move.placed(x.order)
    if None not in order and len(order) == len(x.order):
        return _Pending(x.base, order)
    kept = [axis for axis, size in zip(order, move.shape, strict=True) if size != 1]
    units = len(order) - len(kept)
    base = x.base.reshape((1,) * units + tuple(size for size in x.base.shape if size != 1))
    places = iter(range(units)), iter(units + rank for rank in ranks(kept))
    return _Pending(base, [next(places[size != 1]) for size in move.shape])


def _within_heads(node: Node, inputs: Sequence[Any]) -> list[Any] | None:
    """A node that changes only the last axes, which the transposes leave where they are."""
    if not all(isinstance(x, _Pending) and x.order == inputs[0].order for x in inputs):
        return None
    order, shape = inputs[0].order, node.outputs[0].shape
    lead = max((axis + 1 for axis, own in enumerate(order) if axis != own), default=0)
    if node.name in ("stack", "unstack", "rev"):
        axes = node.params.get("dimensions", (node.params.get("axis"),))
        results = node.run(*(x.base for x in inputs)) if min(axes, default=0) >= lead else []
    elif node.passes and lead and shape[:lead] == node.inputs[0].shape[:lead]:
        results = [inputs[0].base.reshape(*inputs[0].base.shape[:lead], *shape[lead:])]
    else:
        return None
    return [_Pending(y, [*order[:lead], *range(lead, y.ndim)]) for y in results]


def _on_bases(node: Node, inputs: Sequence[Any]) -> list[Any] | None:
    pending = [x for x in inputs if isinstance(x, _Pending) and x.order]
    whole = [x for x in pending if x.base.size == node.outputs[0].size]
    # The order of a smaller operand, such as a row's mean, would transpose the larger one.
    leaders = whole if whole or node.name in ELEMENT_WISE else pending
    if not leaders or not (moved := before_transpose(node, leaders[0].order)):
        return None
    lengthens = node.name == "concatenate" and moved[0]["dimension"] < len(moved[1]) - 1
    if lengthens and len(pending) < len(inputs):  # The other part may be a whole cache.
        return None
    back = inverse(leaders[0].order)
    bases = [
        _computed(_transpose(x, back) if value.shape else x)
        for x, value in zip(inputs, node.inputs, strict=True)
    ]
    return [_Pending(y, moved[1]) for y in bind(node.equation, moved[0], *bases)]


def _follows_a_layer(value: Value, depth: int = _DEEPEST) -> bool:
    node = value.source.node
    if not node or node.name == operation_p.name:
        return bool(node)
    is_step = depth > 0 and (node.moves or node.name in ELEMENT_WISE)
    whole = (own for own in node.inputs if own.size == value.size or node.moves)
    return bool(is_step) and any(_follows_a_layer(own, depth - 1) for own in whole)


def _is_worked_on(value: Value) -> bool:
    return any(
        any(map(_is_worked_on, user.outputs))
        if user.moves or user.passes
        else user.name in (*ELEMENT_WISE, "reduce_sum")
        for user in value.users
    )


def _is_movable(node: Node) -> bool:
    if node.name != "transpose" or not is_unsharded(node.inputs[0]):
        return False
    (out,), order = node.outputs, node.params["permutation"]
    if any(label_of(user.equation, _OwnTranspose) for user in out.users):
        return True
    keeps_features = not node.passes and order[-1] == len(order) - 1
    return keeps_features and _follows_a_layer(node.inputs[0]) and _is_worked_on(out)


def _step(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    if label_of(node.equation, _OwnTranspose):
        return inputs
    if _is_movable(node):
        return [_transpose(inputs[0], node.params["permutation"])]
    is_plain = all(is_array(own) and is_unsharded(own) for own in (*node.inputs, *node.outputs))
    if is_plain and node.outputs and any(isinstance(x, _Pending) for x in inputs):
        if outputs := _within_heads(node, inputs):
            return outputs
        move = node.move if node.name not in ELEMENT_WISE else None
        is_placed = move and not move.repeats and move.shape == node.outputs[0].shape
        if move and is_placed and isinstance(inputs[0], _Pending):
            return [_placed(inputs[0], move)]
        if outputs := _on_bases(node, inputs):
            return outputs
    return node.run(*map(_computed, inputs))


def without_transposes(graph: Graph) -> Graph:
    if not any(map(_is_movable, graph.nodes)):
        return graph

    def run(*arguments: Array) -> list[Array]:
        return list(map(_computed, graph.run(*arguments, step=_step)))

    return Graph(graph.traced(run), graph.permits)
