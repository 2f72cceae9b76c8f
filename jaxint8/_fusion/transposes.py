"""Moves transposes past the work that follows them, until they cancel.

Our operations have their features last. A program with channels first, or with its weights on the
left, gets a transpose around each one, and those would keep every rule from matching. So would a
model's own transpose of its heads, if it rotates or normalizes them after that.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxint8._fusion.pending import Merged, Pending, computed, placed, reshaped, transpose
from jaxint8._fusion.precision import permitted_graph
from jaxint8._fusion.program.float_layers import is_parameter
from jaxint8._graph.axes import (
    ELEMENT_WISE,
    REDUCTIONS,
    before_transpose,
    inverse,
    is_array,
)
from jaxint8._graph.graph import Graph, Node, Value, bind
from jaxint8._graph.marks import label_of, marked
from jaxint8._graph.views import NoMatch, require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import operation_p

_DEEPEST = 6


@dataclasses.dataclass(frozen=True)
class _OwnTranspose:
    """Marks the result of a transpose that we added, and the model did not ask for."""


def transposed(x: Array, order: Sequence[int]) -> Array:
    """Transposes `x`, and marks the transpose as one that fusion should try to cancel."""
    return x if list(order) == sorted(order) else marked(jnp.transpose(x, order), _OwnTranspose())


def _within_heads(node: Node, inputs: Sequence[Any]) -> list[Any] | None:
    """Runs a node before the transposes, if it changes only last axes that they leave alone."""
    if not all(isinstance(x, Pending) and x.order == inputs[0].order for x in inputs):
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
    return [Pending(y, [*order[:lead], *range(lead, y.ndim)]) for y in results]


def _on_bases(node: Node, inputs: Sequence[Any]) -> list[Any] | None:
    pending = [x for x in inputs if isinstance(x, Pending) and x.order]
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
        computed(transpose(x, back) if value.shape else x)
        for x, value in zip(inputs, node.inputs, strict=True)
    ]
    return [Pending(y, moved[1]) for y in bind(node.equation, moved[0], *bases)]


def _gathered(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Runs a gather of whole slices, as in nearest-neighbour resizing, before the transpose."""
    (x, indices), params = inputs, dict(node.params)
    numbers, rank = params["dimension_numbers"], len(node.inputs[0].shape)
    require(isinstance(x, Pending) and node.inputs[1].shape[1:] == (1,))

    def along(axis: int) -> Any:
        others = tuple(own for own in range(rank) if own != axis)
        return type(numbers)(others, (axis,), (axis,))

    require(numbers == along(axis := numbers.start_index_map[0]) and node.inputs[1].is_static)
    params["dimension_numbers"] = along(x.order[axis])
    params["slice_sizes"] = tuple(params["slice_sizes"][own] for own in inverse(x.order))
    return [Pending(y, x.order) for y in bind(node.equation, params, x.base, computed(indices))]


def _on_split_axes(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Runs a node as if the axes had not been merged, as GroupNorm merges channels and pixels."""
    require(node.name in (*ELEMENT_WISE, *REDUCTIONS))
    split, groups, _ = next(x for x in inputs if isinstance(x, Merged))
    sizes = [[split.shape[axis] for axis in group] for group in groups]
    finer, operands = copy.copy(node), list(inputs)
    if node.name in REDUCTIONS:
        axes = tuple(own for axis in sorted(node.params["axes"]) for own in groups[axis])
        finer.params = node.params | {"axes": axes}
    for at, value in enumerate(node.inputs):
        pairs = list(zip(value.shape, sizes, strict=False))
        require(all(size in (1, math.prod(own)) for size, own in pairs))
        shape = [n if size != 1 else 1 for size, own in pairs for n in own]
        operands[at] = reshaped(inputs[at], shape) if shape else inputs[at]
    require(results := _on_bases(finer, operands))
    return [reshaped(y, node.outputs[0].shape) for y in results or ()]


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
    if node.name != "transpose":
        return False
    (out,), order = node.outputs, node.params["permutation"]
    if any(label_of(user.equation, _OwnTranspose) for user in out.users):
        return True
    keeps_features = not node.passes and order[-1] == len(order) - 1
    return keeps_features and _follows_a_layer(node.inputs[0]) and _is_worked_on(out)


def _has_weights_first(node: Node) -> bool:
    """Whether `einsum` put a float layer's weights on the left, and transposes the result."""
    if node.name != "dot_general" or node.params["dimension_numbers"][1][0]:
        return False
    is_transposed = [user.name for user in node.outputs[0].users] == ["transpose"]
    return is_transposed and list(map(is_parameter, node.inputs)) == [True, False]


def _with_rows_first(node: Node, weights: Array, x: Array) -> Pending:
    summed, batch = node.params["dimension_numbers"]
    params = node.params | {"dimension_numbers": (summed[::-1], batch)}
    (y,), rows = bind(node.equation, params, x, weights), x.ndim - len(summed[1])
    return Pending(y, [*range(rows, y.ndim), *range(rows)])


def _put_off(node: Node, inputs: Sequence[Any]) -> list[Any] | None:
    """Runs the node with the transposes of its inputs still pending. Returns None if it cannot."""
    if outputs := _within_heads(node, inputs):
        return outputs
    move = node.move if node.name not in ELEMENT_WISE else None
    is_placed = move and not move.repeats and move.shape == node.outputs[0].shape
    if move and is_placed and isinstance(inputs[0], Pending):
        return [placed(inputs[0], move)]
    if move and node.passes:
        return [reshaped(inputs[0], node.outputs[0].shape)]
    if any(isinstance(x, Merged) for x in inputs):
        return _on_split_axes(node, inputs)
    return _gathered(node, inputs) if node.name == "gather" else _on_bases(node, inputs)


def _step(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    if label_of(node.equation, _OwnTranspose):
        return inputs
    if _is_movable(node):
        return [transpose(inputs[0], node.params["permutation"])]
    if _has_weights_first(node):
        return [_with_rows_first(node, *map(computed, inputs))]
    is_plain = all(map(is_array, (*node.inputs, *node.outputs)))
    if is_plain and node.outputs and any(isinstance(x, Pending | Merged) for x in inputs):
        with contextlib.suppress(NoMatch):
            if outputs := _put_off(node, inputs):
                return outputs
    return node.run(*map(computed, inputs))


def without_transposes(graph: Graph) -> Graph:
    has_layers = any(node.name == operation_p.name for node in graph.nodes)
    if not any(_is_movable(n) or (has_layers and _has_weights_first(n)) for n in graph.nodes):
        return graph

    def run(*arguments: Array) -> list[Array]:
        return list(map(computed, graph.run(*arguments, step=_step)))

    return permitted_graph(graph.traced(run), graph.permits)
