"""Where fused calls end before the model's last layer, and why, for the report."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jaxint8._graph.graph import Node
from jaxint8._graph.sources import line_of
from jaxint8._ops.operation import operation_p


@dataclasses.dataclass(frozen=True)
class FusionEnd:
    """An operation that `count` fused calls could not take in. See docs/api.md."""

    operation: str
    line: str | None
    reason: str
    count: int


def _is_ours(node: Node) -> bool:
    return bool(node.fused) or node.name == operation_p.name


def _name(node: Node) -> str:
    is_layer = node.name == operation_p.name
    return type(node.params["use"].operation).__name__.lower() if is_layer else node.name


def _obstacles(call: Node, leads_on: set[Node]) -> Iterator[tuple[Node, str]]:
    """The first node with a reason on each way from the call to a later one."""
    pending, seen = [call], set[Node]()
    while pending:
        users = {user for value in pending.pop().outputs for user in value.users} & leads_on
        for node in sorted(users - seen, key=lambda node: node.position):
            seen.add(node)
            if node.name == "attention":
                yield node, "it is a call of its own"
            elif node.inner:
                yield node, "its body is fused by itself"
            elif node.refusal:
                yield node, node.refusal
            elif not _is_ours(node):
                pending.append(node)


def ends_of(nodes: Sequence[tuple[Node, int]]) -> tuple[FusionEnd, ...]:
    """Takes every node with how often it runs, and gives the most frequent ends first."""
    leads_on = set[Node]()
    for node, _ in reversed(nodes):
        onward = (user for value in node.outputs for user in value.users)
        inside = (own for body in node.inner for own in body.nodes)
        if _is_ours(node) or not leads_on.isdisjoint((*onward, *inside)):
            leads_on.add(node)
    counts: collections.Counter[tuple[str, str | None, str]] = collections.Counter()
    for node, repeats in nodes:
        if node.name in ("program", operation_p.name):
            found = (
                (_name(own), line_of(own.traceback), why) for own, why in _obstacles(node, leads_on)
            )
            counts.update(dict.fromkeys(found, repeats))
    return tuple(FusionEnd(*place, count) for place, count in counts.most_common())
