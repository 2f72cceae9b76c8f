"""Defers computation on parameters and constants alone, in case its result is a `Fold`."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._graph.graph import Node
from jaxint8._layers.kind import Path
from jaxint8._numerics.arrays import Array
from jaxint8._weights.reference import Reference, is_reference


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """A node that has not been run. Its inputs are references and concrete arrays.

    Attributes:
        leaves: The parameters that it depends on.
        picks: The size of each stacked axis that a loop has indexed in them, with that index.
    """

    node: Node
    inputs: tuple[Any, ...]
    leaves: Mapping[Path, Any]
    picks: tuple[tuple[int, Array], ...]

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.picks)


class Deferred(NamedTuple):
    """One output of deferred `Work`, which can be the leaf of a `Reference`."""

    work: Work
    output: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.work.node.outputs[self.output].shape

    @property
    def dtype(self) -> np.dtype:
        return self.work.node.outputs[self.output].dtype

    @property
    def size(self) -> int:
        """The number of elements, in all slices if it is computed in a scan over layers."""
        return math.prod((*self.work.stack, *self.shape))

    def unpacked(self) -> Array:
        def execute(node: Node, inputs: Sequence[Any]) -> Sequence[Array]:
            return node.run(*(own.values() if is_reference(own) else own for own in inputs))

        return carry_out(Reference.to(self), execute)


def is_deferred(operand: Any) -> bool:
    return is_reference(operand) and isinstance(operand.leaf, Deferred)


def carry_out(
    target: Reference,
    execute: Callable[[Node, list[Any]], Sequence[Array]],
    is_pending: Callable[[Any], bool] = is_deferred,
) -> Array:
    """Executes each node behind the target once. References that are not pending stay as they are.

    It does not recurse, since a power iteration may be hundreds of nodes deep.
    """
    done: dict[Work, Sequence[Array]] = {}

    def finished(own: Any) -> Any:
        return own.viewing(done[own.leaf.work][own.leaf.output]) if is_pending(own) else own

    pending = [target.leaf.work]
    while pending:
        work = pending[-1]
        needed = [own.leaf.work for own in work.inputs if is_pending(own)]
        if missing := [own for own in needed if own not in done]:
            pending += reversed(missing)
        elif pending.pop() not in done:
            done[work] = execute(work.node, list(map(finished, work.inputs)))
    return finished(target)
