"""Finds the marked operations whose input is the result of a LayerNorm or an RMSNorm."""

from collections.abc import Hashable, Iterator
from typing import Any

from jaxint8._graph.bodies import bodies
from jaxint8._graph.graph import Graph, Value
from jaxint8._graph.marks import label_of

_MOVES = ("convert_element_type", "transpose", "broadcast_in_dim", "slice")
_ROOTS = ("rsqrt", "sqrt", "pow")
_FURTHEST = 10


def _follows_a_sum(value: Value, depth: int = _FURTHEST) -> bool:
    if not (depth and (node := value.source.node)):
        return False
    is_arithmetic = node.name in (*_MOVES, "add", "sub", "mul", "div", "max")
    return node.name == "reduce_sum" or (
        is_arithmetic and any(_follows_a_sum(own, depth - 1) for own in node.inputs)
    )


def _is_normalized(value: Value, depth: int = _FURTHEST) -> bool:
    """Whether it was scaled by the root of a sum, and since then only scaled and shifted."""
    if not (depth and (node := value.source.node)):
        return False
    if node.name in _ROOTS:
        return _follows_a_sum(node.inputs[0])
    if node.name == "add":
        whole = [own for own in node.inputs if own.size == value.size]
        return len(whole) == 1 and _is_normalized(whole[0], depth - 1)
    scales = node.name in (*_MOVES, "mul", "div")
    return scales and any(_is_normalized(own, depth - 1) for own in node.inputs)


def _calls(program: Any) -> Iterator[tuple[Hashable, bool]]:
    for node in Graph(program).nodes:
        if label := label_of(node.equation, str):
            operation = node.inputs[0].source.node
            yield label, bool(operation and _is_normalized(operation.inputs[0]))
        for body, _ in bodies(node.equation) if node.equation else ():
            yield from _calls(body)


def behind_norms(program: Any) -> set[Any]:
    """Returns the labels of the operations whose input comes from a norm in every call."""
    calls = set(_calls(program))
    return {label for label, holds in calls if holds and (label, False) not in calls}
