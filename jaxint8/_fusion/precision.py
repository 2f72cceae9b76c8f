"""What `quantize` decided about a model's fusion: attention in bfloat16, and rules to leave out.

The decisions are a parameter of the model's fused call, so they follow it into any larger program.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxint8._graph.bodies import all_equations, opened
from jaxint8._graph.graph import Graph
from jaxint8._graph.marks import label_of, marked

_HOLDERS = ("dot_general", "scan", "while", "cond", "shard_map")


class Permits(NamedTuple):
    """A model's fusion settings. Attention over `rounded_from` keys or more may use bfloat16."""

    rounded_from: int | None = None
    left_out: tuple[str, ...] = ()


def keeping(permits: Permits | None, arrays: Any) -> Any:
    """Marks an unfused model's results with its excluded rules, for any enclosing fused call."""
    return marked(arrays, permits) if permits and permits.left_out else arrays


def _run_marked(run: Callable[..., Any], permits: Permits, *arrays: Any) -> Any:
    return marked(run(*arrays), permits)


def permitted_graph(program: Any, permits: Permits | None, enters_fused: bool = True) -> Graph:
    """Builds a graph whose matmuls keep their permits if it is traced again without fused calls."""
    graph = Graph(program, permits, enters_fused=enters_fused)
    for node in graph.nodes:
        if (label := label_of(node.equation, Permits)) and node.inputs[0].node:
            node.inputs[0].node.permits = label
    for node in graph.nodes:
        if node.name in _HOLDERS and node.permits and node.permits.rounded_from:
            node.run = functools.partial(_run_marked, node.run, node.permits)
    return graph


def left_out_of(program: Any) -> set[str]:
    """Returns the names of the rules that any model in the program has excluded."""
    params = (
        own for each in all_equations(opened(opened(program))) for own in each.params.values()
    )
    return {rule for own in params if isinstance(own, Permits) for rule in own.left_out}
