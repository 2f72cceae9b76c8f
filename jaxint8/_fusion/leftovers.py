"""Finds what a fused program still does slowly, for the report.

That is attention that XLA computes, and weights or a cache that it copies on every call.
"""

import collections
import contextlib
from collections.abc import Iterator

from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._fusion.ends import FusionEnd
from jaxint8._graph.axes import is_array
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.located import located
from jaxint8._graph.sources import line_of
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import NoMatch
from jaxint8._numerics.formats import integer_format
from jaxint8._ops.operation import operation_p

_COPIERS = ("gather", "concatenate", "stack", "select_n")
_CUT_OUT = "it is cut out of a stack that is not updated in place"


class _Finder:
    def __init__(self) -> None:
        self.counts: collections.Counter[tuple[str, str | None, str]] = collections.Counter()
        self._slicers: dict[Value, Node] = {}  # The scan that hands each slice to its body.
        self._outside: dict[Value, Value] = {}  # What any other input of a body stands for.

    def _copier(self, value: Value) -> Node | None:
        """Returns the node that copies a stored array to make this value, if there is one."""
        with contextlib.suppress(
            NoMatch, InconclusiveDimensionOperation
        ):  # XLA cancels transposes that undo each other.
            array, view, _ = located(value)
            value = (
                array if (view, array.size) == (Strided.whole(value.shape), value.size) else value
            )
        node = (value := value.source).node
        if node and (node.moves or node.name in _COPIERS):
            return None if value.is_static else node
        return self._around(value)

    def _around(self, value: Value) -> Node | None:
        """Returns the node that copies a body's input before the body gets it, if there is one."""
        outside = self._outside.get(value.source)
        return self._copier(outside) if outside else self._slicers.get(value.source)

    def _found_at(self, node: Node) -> Iterator[tuple[Node, str]]:
        if node.leaves:
            yield node, f"{node.leaves} is left to XLA, because {node.refusal}"
        if node.name in ("program", operation_p.name):
            copiers = (self._copier(own) for own in node.inputs if integer_format(own.dtype))
            yield from ((own, "weights are copied on each call") for own in copiers if own)
        if node.name == "attention":
            copies = list(node.params["copies"])
            copiers = (self._around(own.before.array) for own in node.params["call"].caches)
            copies += [(own, _CUT_OUT) for own in copiers if own]
            yield from (
                (own, f"a cache is copied on each call, because {why}") for own, why in copies
            )

    def _enter(self, node: Node, body: Graph) -> None:
        pairs = list(zip(body.inputs[::-1], node.inputs[::-1], strict=False))
        for inside, outside in pairs if node.name in ("scan", "while", "cond") else ():
            if not (is_array(inside) and is_array(outside)) or inside.shape == outside.shape:
                self._outside[inside] = outside
            elif node.name == "scan":
                self._slicers[inside] = node

    def add(self, graph: Graph, repeats: int = 1) -> None:
        for node in graph.nodes:
            found = ((own.name, line_of(own.traceback), why) for own, why in self._found_at(node))
            self.counts.update(dict.fromkeys(found, repeats))
            for body in node.inner:
                self._enter(node, body)
                self.add(body, repeats * node.params.get("length", 1))


def leftovers_of(graph: Graph | None) -> tuple[FusionEnd, ...]:
    """Returns the operations that fusion left slow, most frequent first."""
    finder = _Finder()
    if graph:
        finder.add(graph)
    return tuple(FusionEnd(*place, count) for place, count in finder.counts.most_common())
