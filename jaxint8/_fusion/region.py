"""Grows a set of nodes that one call can replace, and puts that call in their place."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.views import NoMatch, is_view


class Member(NamedTuple):
    """A node as the call would compute it.

    Attributes:
        varying: The inputs that the call may make itself. A product's own input comes first.
        shared: The inputs that must exist before the call.
        multiplies: Whether it is a product, which joins any other of the same input.
    """

    steps: Sequence[Any]
    varying: Sequence[Value]
    shared: Sequence[Value]
    multiplies: bool


def _readers(value: Value) -> Iterator[Node]:
    """Its users, and those of its reshapes and broadcasts."""
    for user in value.users:
        yield user
        if is_view(user):
            yield from _readers(user.outputs[0])


class Region:
    """`read` raises `NoMatch` for a node that the call cannot hold."""

    def __init__(self, graph: Graph, seed: Node, read: Callable[[Node], Member]) -> None:
        self._graph, self._seed, self._read = graph, seed, read
        self.members: dict[Node, Member] = {}
        self._values: set[Value] = set()
        self._multiplied: set[Value] = set()
        self._dependent: set[Value] = set()  # Made outside the region, from what it makes.
        self._before: list[Node] = []
        self._after: list[Node] = []
        self._span = range(0)

    def member(self, node: Node) -> Member | None:
        with contextlib.suppress(NoMatch, InconclusiveDimensionOperation):
            member = self._read(node)
            # Inside `shard_map`, all the results of one call vary along the same axes.
            own, seeds = (n.outputs[0].aval.manual_axis_type for n in (node, self._seed))
            return member if own == seeds else None
        return None

    def _takes(self, member: Member, wanted: bool) -> bool:
        if self._dependent.intersection([*member.varying, *member.shared]):
            return False
        is_sibling = member.multiplies and member.varying[0] in self._multiplied
        belongs = wanted or is_sibling or not self._values.isdisjoint(member.varying)
        return belongs and self._values.isdisjoint(member.shared)

    def grow(self, wanted: set[Node]) -> "Region":
        begin = at = min(node.position for node in wanted)
        end, near, effects_wait = self._seed.position + 1, set(wanted), False
        while at < end:
            node, at = self._graph.nodes[at], at + 1
            member = self.member(node) if node in near else None
            if member and self._takes(member, node in wanted):
                self.members[node] = member
                self._values.update(node.outputs)
                fed = member.varying[:1] if member.multiplies else []
                self._multiplied.update(fed)
                readers = [reader for value in (*node.outputs, *fed) for reader in _readers(value)]
                near.update(readers)
                end = max([end, *(reader.position + 1 for reader in readers)])
            elif (node.has_effects and (effects_wait or node.name == "return")) or any(
                value in self._values or value in self._dependent for value in node.inputs
            ):
                self._after.append(node)
                self._dependent.update(node.outputs)
                effects_wait |= node.has_effects
            else:
                self._before.append(node)
        self._span = range(begin, end)
        return self

    def replace(self, make: Callable[[list[Any], list[Value]], Node]) -> None:
        """`make(steps, results)` gives the call. The results are what anything else reads."""
        results = [
            value
            for node in self.members
            for value in node.outputs
            if any(not (is_view(reader) or reader in self.members) for reader in _readers(value))
        ]
        new = make([step for member in self.members.values() for step in member.steps], results)
        new.scope = self._seed.scope
        for member in self.members:
            member.unlink()
        nodes = [*self._before, new.link(results), *self._after]
        self._graph.splice(self._span.start, self._span.stop, nodes)
