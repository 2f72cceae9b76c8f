"""Grows a set of nodes that one call can replace, and puts that call in their place."""

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._fusion.program.nodes import read_node
from jaxint8._fusion.program.operands import Operands
from jaxint8._fusion.program.resampling import may_resample
from jaxint8._graph.casts import is_idle_cast
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.views import NoMatch, is_view
from jaxint8._ops.operation import operation_p
from jaxint8._program.program import Buffer, Stage

_UNKNOWN = "no fused step computes it"


class _Member(NamedTuple):
    """A node as the call would compute it. A product's own input is the first that it reads."""

    stages: list[Stage]
    outputs: list[Buffer]
    read: list[Value]
    needed: list[Value]


def _readers(value: Value) -> Iterator[Node]:
    """Yields the value's users, and those of its reshapes, broadcasts and casts."""
    for user in value.users:
        yield user
        if is_view(user) or is_idle_cast(user):
            yield from _readers(user.outputs[0])


class Region:
    """The nodes around a seed that one program can hold.

    Attributes:
        members: The nodes in the region, in order.
        refusals: Why each node that reads their results was left out.
    """

    def __init__(self, graph: Graph, seed: Node, operands: Operands) -> None:
        self._graph, self._seed, self.operands = graph, seed, operands
        self.members: dict[Node, _Member] = {}
        self.refusals: dict[Node, str] = {}
        self._multiplied: set[Value] = set()
        self._dependent: set[Value] = set()  # Made outside the region, from what it makes.
        self._before: list[Node] = []
        self._after: list[Node] = []
        self._span = range(0)

    def _read(self, node: Node) -> _Member | None:
        operands = self.operands
        try:
            outputs = read_node(operands, node)
        except (NoMatch, InconclusiveDimensionOperation) as error:
            if isinstance(error, NoMatch) and error.args:
                self.refusals[node] = error.args[0]
            elif not may_resample(node):
                self.refusals[node] = _UNKNOWN
            return None
        # Inside `shard_map`, all the results of one call vary along the same axes.
        own, seeds = (n.outputs[0].aval.manual_axis_type for n in (node, self._seed))
        return (
            _Member(operands.stages, outputs, operands.read, operands.needed)
            if own == seeds
            else None
        )

    def leading_up(self) -> set[Node]:
        """Returns the seed and the steps that lead up to it, such as a norm."""
        found, pending = {self._seed}, [self._read(self._seed)]
        while pending:
            member = pending.pop()
            for node in (value.node for value in member.read) if member else ():
                is_new = node and node not in found and node.name != operation_p.name
                if node and is_new and (own := self._read(node)):
                    found.add(node)
                    pending.append(own)
        return found

    def _takes(self, node: Node, member: _Member, wanted: bool) -> bool:
        made = self.operands.made.keys()
        if blocking := self._dependent.intersection([*member.read, *member.needed]):
            for maker in (value.node for value in blocking if value.node):
                self.refusals.setdefault(maker, _UNKNOWN)
            return False
        is_sibling = node.name == operation_p.name and not self._multiplied.isdisjoint(
            member.read[:1]
        )
        belongs = wanted or is_sibling or not made.isdisjoint(member.read)
        return belongs and made.isdisjoint(member.needed)

    def grow(self, wanted: set[Node]) -> "Region":
        begin = at = min(node.position for node in wanted)
        end, near, effects_wait = self._seed.position + 1, set(wanted), False
        while at < end:
            node, at = self._graph.nodes[at], at + 1
            member, onward = self._read(node) if node in near else None, list[Value]()
            if member and self._takes(node, member, node in wanted):
                self.members[node] = member
                self.operands.made.update(zip(node.outputs, member.outputs, strict=True))
                fed = member.read[:1] if node.name == operation_p.name else []
                self._multiplied.update(fed)
                onward = [*node.outputs, *fed]
            elif (node.has_effects and (effects_wait or node.name == "return")) or any(
                value in self.operands.made or value in self._dependent for value in node.inputs
            ):
                self._after.append(node)
                self._dependent.update(node.outputs)
                effects_wait |= node.has_effects
                onward = node.outputs if node in near and may_resample(node) else []
            else:
                self._before.append(node)
            readers = [reader for value in onward for reader in _readers(value)]
            near.update(readers)
            end = max([end, *(reader.position + 1 for reader in readers)])
        self._span = range(begin, end)
        return self

    def results(self) -> list[Value]:
        """Returns the members' values that nodes outside the region still read."""
        gone = set(self.members)
        for node in reversed(self._after):
            users = (user for value in node.outputs for user in value.users)
            if not node.has_effects and gone.issuperset(users):
                gone.add(node)
        return [value for value in self.operands.made if not gone.issuperset(value.users)]

    def replace(self, new: Node, results: list[Value]) -> None:
        new.scope, new.traceback = self._seed.scope, self._seed.traceback
        for member in self.members:
            member.unlink()
        nodes = [*self._before, new.link(results), *self._after]
        self._graph.splice(self._span.start, self._span.stop, nodes)
