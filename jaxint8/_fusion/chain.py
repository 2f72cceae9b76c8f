"""Rule: INT8 products and the row-wise work around them become one call.

A chain grows from a product through whatever treats each row alone. Norms, gates and residuals need
no pattern of their own, so any spelling of them is fused.
"""

import contextlib
import math
from collections.abc import Iterator

import jax
from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._fusion.chain_call import chain_node
from jaxint8._fusion.chain_steps import Rows, Shared, Step, steps_of
from jaxint8._fusion.replacement import dense_operands
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.views import NoMatch, is_view, require


def _readers(value: Value) -> Iterator[Node]:
    """Its users, and those of its reshapes and broadcasts."""
    for user in value.users:
        yield user
        if is_view(user):
            yield from _readers(user.outputs[0])


def _inputs(steps: list[Step]) -> list[Value]:
    operands = [o.value for step in steps for o in step.operands if not isinstance(o, float)]
    return operands + [value for step in steps for value in jax.tree.leaves(step.product)]


class _Chain:
    def __init__(self, graph: Graph, seed: Node) -> None:
        self._graph, self._seed = graph, seed
        self.batch = seed.outputs[0].shape[:-1]
        self.members: dict[Node, list[Step]] = {}
        self._values: set[Value] = set()
        self._multiplied: set[Value] = set()
        self._dependent: set[Value] = set()  # Made outside the chain, from what it makes.

    def _steps(self, node: Node) -> list[Step]:
        with contextlib.suppress(NoMatch, InconclusiveDimensionOperation):
            steps = steps_of(node, math.prod(self.batch))
            # Inside `shard_map`, all the results of one call vary along the same axes.
            own, seeds = (n.outputs[0].aval.manual_axis_type for n in (node, self._seed))
            return steps if own == seeds else []
        return []

    def prologue(self) -> set[Node]:
        """The row-wise work that leads up to the first product, such as a norm."""
        found, pending = set(), [self._seed]
        while pending:
            for step in self._steps(pending.pop()):
                for node in (o.value.node for o in step.operands if isinstance(o, Rows)):
                    if (
                        node
                        and node not in found
                        and not dense_operands(node)
                        and self._steps(node)
                    ):
                        found.add(node)
                        pending.append(node)
        return found

    def _takes(self, steps: list[Step], wanted: bool) -> bool:
        inputs = _inputs(steps)
        shared = [o.value for step in steps for o in step.operands if isinstance(o, Shared)]
        shared += jax.tree.leaves([step.product for step in steps])
        if not steps or self._dependent.intersection(inputs) or self._values.intersection(shared):
            return False
        is_sibling = steps[0].product is not None and inputs[0] in self._multiplied
        return wanted or is_sibling or not self._values.isdisjoint(inputs)

    def grow(self, wanted: set[Node]) -> tuple[range, list[Node], list[Node]]:
        """Returns the span that it looked at, and the nodes there that go before and after it."""
        before, after = list[Node](), list[Node]()
        begin = at = min(node.position for node in wanted)
        end, near, effects_wait = self._seed.position + 1, set(wanted), False
        while at < end:
            node, at = self._graph.nodes[at], at + 1
            steps = self._steps(node) if node in near else []
            if self._takes(steps, node in wanted):
                self.members[node] = steps
                self._values.update(node.outputs)
                fed = _inputs(steps)[:1] if steps[0].product is not None else []
                self._multiplied.update(fed)
                readers = [reader for value in (*node.outputs, *fed) for reader in _readers(value)]
                near.update(readers)
                end = max([end, *(reader.position + 1 for reader in readers)])
            elif (node.has_effects and (effects_wait or node.name == "return")) or any(
                value in self._values or value in self._dependent for value in node.inputs
            ):
                after.append(node)
                self._dependent.update(node.outputs)
                effects_wait |= node.has_effects
            else:
                before.append(node)
        return range(begin, end), before, after

    def results(self) -> list[Value]:
        return [
            value
            for node in self.members
            for value in node.outputs
            if any(not (is_view(reader) or reader in self.members) for reader in _readers(value))
        ]


def fuse(graph: Graph, seed: Node, backend: str) -> None:
    require(dense_operands(seed))
    chain = _Chain(graph, seed)
    span, before, after = chain.grow(chain.prologue() | {seed})
    if seed not in chain.members:  # Something that no chain can hold lies between the two.
        chain = _Chain(graph, seed)
        span, before, after = chain.grow({seed})
    require(len(chain.members) > 1)
    steps, results = [step for own in chain.members.values() for step in own], chain.results()
    new = chain_node(steps, results, chain.batch, backend)
    new.scope = seed.scope
    for member in chain.members:
        member.unlink()
    graph.splice(span.start, span.stop, [*before, new.link(results), *after])
