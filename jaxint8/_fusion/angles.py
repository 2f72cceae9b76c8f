"""Rule: sines and cosines that are repeated, as a rotary embedding's are, are computed once.

XLA treats them as cheap, and would compute them again for every head of every layer.
"""

import numpy as np

from jaxint8._graph.axes import is_array
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.identities import has_numbers
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.custom_call import held
from jaxint8._ops.sharding import is_split

_MOST_STEPS = 100


def _is_repeated(value: Value, depth: int = 6) -> bool:
    """Whether the value feeds a larger array within `depth` steps, as in a broadcast."""
    onward = (out for user in value.users if not user.fused for out in user.outputs)
    return any(
        out.size > value.size or (depth > 0 and _is_repeated(out, depth - 1))
        for out in onward
        if is_array(out)
    )


def _is_same(a: Value, b: Value, known: set[tuple[Value, Value]]) -> bool:
    """Whether both are computed alike from the same arrays. Pairs in `known` are taken as equal."""
    if a is b or (a, b) in known:
        return True
    if a.aval != b.aval or not (is_array(a) and has_numbers(a)):
        return False
    if not (a.node and b.node):
        are_static = a.is_static and b.is_static and not (a.node or b.node)
        return are_static and np.asarray(a.constant).tobytes() == np.asarray(b.constant).tobytes()
    first, second = a.node, b.node
    is_alike = first.equation and not first.has_effects and len(first.outputs) == 1
    is_alike = is_alike and (first.name, first.params) == (second.name, second.params)
    if not is_alike or len(first.inputs) != len(second.inputs) or len(known) > _MOST_STEPS:
        return False
    known.add((a, b))  # Assumed for now: if it is false, the whole comparison fails.
    return all(_is_same(*pair, known) for pair in zip(first.inputs, second.inputs, strict=True))


def fuse(graph: Graph, node: Node, backend: str) -> None:
    # With several devices, the call that holds the table would gather its operand.
    require(node.name in ("sin", "cos") and not is_split())
    require(not node.outputs[0].aval.manual_axis_type.varying and _is_repeated(node.outputs[0]))

    # XLA merges the tables of different layers too, but not inside a loop.
    for own in graph.nodes[: node.position]:
        if own.params.get("held") == node.name and _is_same(own.inputs[0], node.inputs[0], set()):
            graph.replace(node, Node("angles", own.outputs, lambda table: [table]))
            return

    def run(angles: Array) -> list[Array]:
        return [held(node.run(angles)[0], backend)]

    graph.replace(node, Node("angles", node.inputs, run, {"held": node.name}))
