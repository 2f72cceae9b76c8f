"""Summarises what the rules fused in a program, for the report."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jaxint8._fusion.ends import FusionEnd, ends_of
from jaxint8._fusion.leftovers import leftovers_of
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.work import own_multiply_adds


class FloatWork(NamedTuple):
    """A product of two activations that XLA computes."""

    scope: str
    is_attention: bool
    multiply_adds: int


class Summary(NamedTuple):
    """What was fused. `attention_multiply_adds` and `most_keys` count only fused attention."""

    fused: dict[str, int]
    float_work: list[FloatWork]
    attention_multiply_adds: int
    most_keys: int
    replacements: int
    ends: tuple[FusionEnd, ...]
    leftovers: tuple[FusionEnd, ...]

    def scaled(self, scale: float) -> "Summary":
        """Returns the summary with its counts of multiply-adds multiplied by `scale`."""
        work = [w._replace(multiply_adds=round(w.multiply_adds * scale)) for w in self.float_work]
        in_attention = round(self.attention_multiply_adds * scale)
        return self._replace(float_work=work, attention_multiply_adds=in_attention)


def _is_stored(value: Value) -> bool:
    node = value.source.node
    if node and node.name == "concatenate":
        return all(map(_is_stored, node.inputs))
    return not node or (bool(node.moves) and _is_stored(node.inputs[0]))


def _nearby(node: Node, forwards: bool, depth: int = 12) -> set[str]:
    """Returns the names of the nodes within `depth` steps, stopping at any matmul."""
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


def summarise_fusion(graph: Graph | None) -> Summary:
    counts: collections.Counter[str] = collections.Counter()
    float_work, in_attention, keys = [], 0, []
    nodes = list(_repeated(graph)) if graph else []
    for node, repeats in nodes:
        counts.update({kind: repeats * count for kind, count in node.fused.items()})
        if node.name == "attention":
            in_attention += repeats * node.params["multiply_adds"]
            keys.append(node.params["keys"])
        elif node.name == "dot_general" and not any(map(_is_stored, node.inputs)):
            is_attention = any("exp" in _nearby(node, forwards) for forwards in (True, False))
            # The last scope of an einsum is its equation.
            scope = "/".join(part for part in str(node.scope).split("/") if "->" not in part)
            work = repeats * own_multiply_adds(node.equation)
            float_work.append(FloatWork(scope, is_attention, work))
    replacements = sum(node.rule is not None for node, _ in nodes)
    places = ends_of(nodes), leftovers_of(graph)
    return Summary(
        dict(+counts), float_work, in_attention, max(keys, default=0), replacements, *places
    )
