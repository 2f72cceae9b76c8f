"""A weight on its way to a product: transposed, reshaped, sliced or cast, but not computed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxint8._graph.graph import Node
from jaxint8._graph.strided import Runs, Strided, views_after
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array, is_float


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """A view of one leaf of the parameters.

    Attributes:
        values: Computes it after all, for a use that is no product.
        picks: The axes that a loop or a traced number has indexed, each with that index.
    """

    leaf: Any
    view: Strided
    values: Callable[[], Array]
    picks: tuple[tuple[Runs, Array], ...] = ()

    @classmethod
    def to(cls, leaf: Any, values: Callable[[], Array]) -> "Reference":
        return cls(leaf, Strided.whole(leaf.shape), values)

    @property
    def is_whole(self) -> bool:
        return not self.picks and self.view == Strided.whole(self.leaf.shape)

    @property
    def indices(self) -> list[int]:
        """Equal for references that were picked by the same traced numbers."""
        return [id(index) for _, index in self.picks]

    def is_same(self, other: "Reference") -> bool:
        same_place = self.stacked(self.view) == other.stacked(other.view)
        return self.leaf is other.leaf and same_place and self.indices == other.indices

    def seeing(self, view: Strided) -> "Reference":
        return dataclasses.replace(self, view=view)

    def picked(self, axis: int, index: Array) -> "Reference":
        """The axis stays, with a size of one."""
        view = self.view
        pick = () if view.repeats_along(axis) else ((view.axes[axis], index),)
        rest = view.regrouped(*([at] * (at != axis) for at in range(len(view.axes))))
        return dataclasses.replace(self, view=rest, picks=self.picks + pick)

    def stacked(self, view: Strided) -> Strided:
        """A view that was made from its own, with the picked axes back in front."""
        return Strided(view.offset, (*(runs for runs, _ in self.picks), *view.axes))


def is_reference(value: Any) -> bool:
    return isinstance(value, Reference)


def _dynamic_slice(node: Node, weight: Reference, starts: Sequence[Array]) -> Reference:
    sizes = zip(weight.view.shape, node.params["slice_sizes"], strict=True)
    for axis, (whole, size) in enumerate(sizes):
        if size == whole:
            continue
        if (known := node.inputs[1 + axis].scalar) is not None and isinstance(size, int):
            start = int(np.clip(known, 0, whole - size))
            weight = weight.seeing(weight.view.sliced(axis, start, size))
        else:
            require(size == 1)
            weight = weight.picked(axis, starts[axis])
    return weight


def follow(node: Node, inputs: Sequence[Any]) -> list[Reference]:
    """The outputs of a node that only rearranges a weight. Any other raises `NoMatch`."""
    if node.name == "select_n":  # A `cond` under `vmap` chooses between two copies of each operand.
        require(all(is_reference(own) and own.is_same(inputs[1]) for own in inputs[1:]))
        return [inputs[1]]
    weight, *others = inputs
    require(is_reference(weight) and node.outputs)
    require(all(out.size != 0 and is_float(out) for out in node.outputs))
    if node.name == "dynamic_slice":
        found = [_dynamic_slice(node, weight, others)]
    else:
        require(not others)
        found = list(map(weight.seeing, views_after(node, weight.view)))
    return [
        dataclasses.replace(one, values=lambda at=at: node.run(weight.values(), *others)[at])  # type: ignore[misc]
        for at, one in enumerate(found)
    ]
