"""Finds where fused calls end before the model's last layer, and why, for the report."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jaxint8._graph.graph import Node
from jaxint8._graph.sources import line_of
from jaxint8._ops.operation import operation_p


@dataclasses.dataclass(frozen=True)
class FusionEnd:
    """An operation that could not be fused, and runs `count` times in a call. See docs/api.md."""

    operation: str
    line: str | None
    reason: str
    count: int


def _is_ours(node: Node) -> bool:
    return bool(node.fused) or node.name == operation_p.name


def _name(node: Node) -> str:
    is_layer = node.name == operation_p.name
    return type(node.params["use"].operation).__name__.lower() if is_layer else node.name


def _users(node: Node) -> set[Node]:
    return {user for value in node.outputs for user in value.users}


def _reason(node: Node) -> str | None:
    if node.name == "attention":
        return "it runs as a separate call"
    return "its body is fused separately" if node.inner else node.refusal


def _obstacles(call: Node, leads_on: set[Node]) -> Iterator[tuple[Node, str]]:
    """Yields the first node on each path to a later call that was refused, with the reason."""
    pending, behind = _users(call) & leads_on, set[Node]()
    while pending:
        pending.remove(node := min(pending, key=lambda node: node.position))
        reason = _reason(node)
        if reason and node not in behind:
            yield node, reason
        if not (_is_ours(node) or node.inner):
            pending |= _users(node) & leads_on
            behind |= _users(node) if reason or node in behind else set()


def ends_of(nodes: Sequence[tuple[Node, int]]) -> tuple[FusionEnd, ...]:
    """Returns where fused calls end, most frequent first, given each node and how often it runs."""
    leads_on = set[Node]()
    for node, _ in reversed(nodes):
        inside = (own for body in node.inner for own in body.nodes)
        if _is_ours(node) or not leads_on.isdisjoint((*_users(node), *inside)):
            leads_on.add(node)
    counts: collections.Counter[tuple[str, str | None, str]] = collections.Counter()
    for node, repeats in nodes:
        if node.name in ("program", operation_p.name):
            found = (
                (_name(own), line_of(own.traceback), why) for own, why in _obstacles(node, leads_on)
            )
            counts.update(dict.fromkeys(found, repeats))
    return tuple(FusionEnd(*place, count) for place, count in counts.most_common())
