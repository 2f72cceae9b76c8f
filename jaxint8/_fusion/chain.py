"""Rule: INT8 products and the row-wise work around them become one call.

A chain grows from a product through whatever treats each row alone. Norms, gates and residuals need
no pattern of their own, so any spelling of them is fused.
"""

import functools
import math
from typing import Any

import jax

from jaxint8._fusion.chain_call import chain_node
from jaxint8._fusion.chain_steps import Rows, Shared, steps_of
from jaxint8._fusion.region import Member, Region
from jaxint8._fusion.replacement import dense_operands
from jaxint8._graph.graph import Graph, Node
from jaxint8._graph.views import require


def _member(rows: Any, node: Node) -> Member:
    steps = steps_of(node, rows)
    operands = [operand for step in steps for operand in step.operands]
    products = jax.tree.leaves([step.product for step in steps])
    return Member(
        steps,
        [operand.value for operand in operands if isinstance(operand, Rows)],
        [operand.value for operand in operands if isinstance(operand, Shared)] + products,
        bool(products),
    )


def _prologue(region: Region, seed: Node) -> set[Node]:
    """The row-wise work that leads up to the first product, such as a norm."""
    found, pending = set(), [region.member(seed)]
    while pending:
        member = pending.pop()
        for node in (value.node for value in member.varying) if member else ():
            if node and node not in found and (own := region.member(node)) and not own.multiplies:
                found.add(node)
                pending.append(own)
    return found


def fuse(graph: Graph, seed: Node, backend: str) -> None:
    require(dense_operands(seed))
    batch = seed.outputs[0].shape[:-1]
    new_region = functools.partial(
        Region, graph, seed, functools.partial(_member, math.prod(batch))
    )
    chain = new_region()
    chain.grow(_prologue(chain, seed) | {seed})
    if seed not in chain.members:  # Something that no chain can hold lies between the two.
        chain = new_region().grow({seed})
    require(len(chain.members) > 1)
    chain.replace(lambda steps, results: chain_node(steps, results, batch, backend))
