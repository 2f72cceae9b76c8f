"""Joins a scan with the matmul that projects all its inputs beforehand, as Keras's GRU has it.

The two may then be read as one recurrent layer, the same as if each step had projected its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jaxint8._graph.graph import Graph, Node, Value, evaluate
from jaxint8._weights.loops import Scan

_ON_THE_WAY = ("add", "transpose", "convert_element_type")
_MOST_NODES = 6


class ProjectedScan(Node):
    """A scan, and the `projection`: the nodes from a matmul to one of the scan's sequences."""

    def __init__(self, projection: Sequence[Node], scan: Node) -> None:
        self.projection, self.scan = projection, scan
        inputs = dict.fromkeys(value for node in (*projection, scan) for value in node.inputs)
        outside = (value for value in inputs if value.node not in projection)
        super().__init__("projected_scan", outside, lambda *arrays: self.run_apart(arrays))
        self.outputs, self.equation, self.traceback = scan.outputs, scan.equation, scan.traceback

    def run_apart(self, inputs: Sequence[Any], step: Callable[..., Any] | None = None) -> list[Any]:
        """Runs its nodes one by one, as `Graph.run` would have."""
        given = dict(zip(self.inputs, inputs, strict=True))
        results = evaluate([*self.projection, self.scan], given, step)
        return [results[value] for value in self.outputs]


def _projection(value: Value, most_nodes: int = _MOST_NODES) -> list[Node]:
    """Returns the nodes from a matmul to the value, if nothing else needs them, or else none."""
    node = value.node
    if not (node and most_nodes and len(value.users) == 1):
        return []
    if node.name == "dot_general":
        return [node]
    for operand in node.inputs if node.name in _ON_THE_WAY else ():
        if earlier := _projection(operand, most_nodes - 1):
            return [*earlier, node]
    return []


def with_projected_scans(graph: Graph) -> Graph:
    """Puts a `ProjectedScan` in place of each such scan. The graph is then only fit to be run."""
    for scan in [node for node in graph.nodes if node.name == "scan"]:
        if projection := next(filter(None, map(_projection, Scan(scan, scan.inputs).xs)), None):
            graph.nodes[graph.nodes.index(scan)] = ProjectedScan(projection, scan)
            graph.nodes = [node for node in graph.nodes if node not in projection]
    return graph
