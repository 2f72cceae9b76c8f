"""What the rules make of a program, for the report."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxint8._fusion.fuse import is_enabled
from jaxint8._fusion.precision import without_permission
from jaxint8._fusion.rules import rewrite
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.work import own_multiply_adds
from jaxint8._runtime.backend import active_backend


class FloatWork(NamedTuple):
    """A product of two activations that XLA computes."""

    scope: str
    is_attention: bool
    multiply_adds: int


class Summary(NamedTuple):
    fused: dict[str, int]
    float_work: list[FloatWork]
    attention_multiply_adds: int  # Of the attention that was fused.


def _is_stored(value: Value) -> bool:
    node = value.source.node
    if node and node.name == "concatenate":
        return all(map(_is_stored, node.inputs))
    return not node or (bool(node.moves) and _is_stored(node.inputs[0]))


def _nearby(node: Node, forwards: bool, depth: int = 12) -> set[str]:
    """The names of the nodes within reach, as far as the next product."""
    names, layer = set[str](), {node}
    for _ in range(depth):
        onward = (user for n in layer for value in n.outputs for user in value.users)
        layer = set(onward if forwards else filter(None, (v.node for n in layer for v in n.inputs)))
        layer = {n for n in layer if n.name != "dot_general" and not n.name.startswith("jaxint8")}
        layer = {n for n in layer if not n.fused}
        names |= {n.name for n in layer}
    return names


def _repeated(graph: Graph, repeats: int = 1) -> Iterator[tuple[Node, int]]:
    for node in graph.nodes:
        yield node, repeats
        for body in node.inner:
            yield from _repeated(body, repeats * node.params.get("length", 1))


def summarise_fusion(program: Any) -> Summary:
    counts: collections.Counter[str] = collections.Counter()
    float_work, in_attention = [], 0
    for node, repeats in _repeated(rewrite(program, active_backend(), apply_rules=is_enabled())):
        counts.update({kind: repeats * count for kind, count in node.fused.items()})
        if node.name == "attention":
            in_attention += repeats * node.params["multiply_adds"]
        elif node.name == "dot_general" and not any(map(_is_stored, node.inputs)):
            is_attention = any("exp" in _nearby(node, forwards) for forwards in (True, False))
            # The last scope of an einsum is its equation.
            scope = "/".join(
                part for part in without_permission(node.scope).split("/") if "->" not in part
            )
            work = repeats * own_multiply_adds(node.equation)
            float_work.append(FloatWork(scope, is_attention, work))
    return Summary(dict(+counts), float_work, in_attention)
