"""Applies every rule to a program, and to the bodies of its loops and branches."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._fusion import activations, angles, attention, chain, heads, network
from jaxint8._fusion.transposes import without_transposes
from jaxint8._graph.graph import Graph, Node, bind
from jaxint8._graph.views import NoMatch

# Each is tried on every node, in this order. A chain takes whatever the others have left.
_RULES = (
    attention.fuse,
    heads.fuse_log_prob,
    heads.fuse_one_hot,
    heads.fuse_top_k,
    angles.fuse,
    activations.fuse,
    network.fuse,
    chain.fuse,
)
_BODIES = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "jit": ("jaxpr",),
    "shard_map": ("jaxpr",),
}


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.inner:
            yield from all_nodes(body)


def _run_with_bodies(node: Node, graphs: dict[str, Any], *arrays: Any) -> Sequence[Any]:
    params = node.params
    if node.name == "shard_map":
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        return jax.shard_map(
            lambda *local: tuple(graphs["jaxpr"].run(*local)),
            axis_names=params["newly_manual_axes"],
            **options,
        )(*arrays)

    def traced(graph: Graph) -> Any:
        return jax.make_jaxpr(graph.run)(*(value.aval for value in graph.inputs))

    # A body keeps its signature, so the equation's other parameters hold whatever they mean.
    return bind(node.equation, params | jax.tree.map(traced, graphs), *arrays)


def _rewrite_bodies(node: Node, backend: str, apply_rules: bool, scope: str) -> None:
    bodies = {name: node.params[name] for name in _BODIES[node.name]}
    graphs = jax.tree.map(lambda body: rewrite(body, backend, apply_rules, scope), bodies)
    node.inner = jax.tree.leaves(graphs)
    if any(inner.fused for graph in node.inner for inner in all_nodes(graph)):
        node.run = functools.partial(_run_with_bodies, node, graphs)


def rewrite(program: Any, backend: str, apply_rules: bool = True, scope: str = "") -> Graph:
    graph = Graph(program, scope)
    graph = without_transposes(graph) if apply_rules else graph
    for rule in _RULES if apply_rules else ():
        for node in list(graph.nodes):
            if graph.nodes[node.position : node.position + 1] == [node]:  # It may have been fused.
                with contextlib.suppress(NoMatch, InconclusiveDimensionOperation):
                    rule(graph, node, backend)
        graph.prune()
    for node in graph.nodes:
        if node.name in _BODIES:
            _rewrite_bodies(node, backend, apply_rules, f"{scope}/{node.scope}")
    return graph
