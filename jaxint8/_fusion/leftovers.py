"""Finds what a fused program still does slowly, for the report.

That is attention that XLA computes, and weights or a cache that it copies on every call.
"""

import collections
from collections.abc import Iterator

import numpy as np

from jaxint8._fusion.ends import FusionEnd
from jaxint8._graph.bodies import carry_of_scan, opened
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.sources import line_of
from jaxint8._ops.operation import operation_p

_WEIGHTS = "weights are copied on each call"


class _Finder:
    def __init__(self) -> None:
        self.counts: collections.Counter[tuple[str, str | None, str]] = collections.Counter()
        self._scans: dict[Value, Node] = {}  # For each slice that a scan hands to its body.

    def _copier(self, value: Value) -> Node | None:
        """The node that cuts or rearranges a stored array into this one."""
        node = value.source.node
        if node and (node.moves or node.name in ("gather", "concatenate", "stack", "select_n")):
            return node
        return self._scans.get(value.source)

    def _found_at(self, node: Node) -> Iterator[tuple[Node, str]]:
        if node.leaves:
            yield node, f"{node.leaves} is left to XLA, because {node.refusal}"
        if node.name in ("program", operation_p.name):
            packed = (own for own in node.inputs if own.dtype == np.int8 and not own.is_static)
            yield from ((own, _WEIGHTS) for own in map(self._copier, packed) if own)
        if node.name == "attention":
            for own, reason in node.params.get("copies", ()):
                yield own, f"a cache is copied on each call, because {reason}"

    def add(self, graph: Graph, repeats: int = 1) -> None:
        for node in graph.nodes:
            found = ((own.name, line_of(own.traceback), why) for own, why in self._found_at(node))
            self.counts.update(dict.fromkeys(found, repeats))
            for body in node.inner:
                if node.name == "scan":
                    at = carry_of_scan(node.inputs, node.outputs, opened(node.params["jaxpr"]))
                    self._scans |= dict.fromkeys(body.inputs[at.stop :], node)
                self.add(body, repeats * node.params.get("length", 1))


def leftovers_of(graph: Graph | None) -> tuple[FusionEnd, ...]:
    """The most frequent come first."""
    finder = _Finder()
    if graph:
        finder.add(graph)
    return tuple(FusionEnd(*place, count) for place, count in finder.counts.most_common())
