"""References: lazy views of a weight that was transposed, reshaped, sliced or cast."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxint8._graph.graph import Node, Value
from jaxint8._graph.strided import Runs, Strided, views_after
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array, is_float


class Detached(Node):
    """A node without its graph's arrays, which equals any other that computes the same."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name, (Value(own.aval) for own in node.inputs), node.run, node.params)
        self.outputs = [Value(own.aval) for own in node.outputs]
        self.equation, self._wanted = node.equation, node.wanted

    @property
    def wanted(self) -> list[bool]:
        return self._wanted

    def _key(self) -> Any:
        types = (value.aval for value in self.inputs)
        return self.name, self.equation.ctx, *self.params.items(), *types, *self._wanted

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Detached) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


class Rearrangement(NamedTuple):
    """One output of a node that rearranged a weight, with the node's other operands."""

    node: Any  # It has a `name` and a `run`, and is hashable.
    output: int
    operands: tuple[Array, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """A view of one leaf of the parameters.

    Attributes:
        picks: The axes that a loop or a traced number has indexed, each with that index.
        steps: What the program did to the leaf, replayed if a use needs the float values.
    """

    leaf: Any
    view: Strided
    picks: tuple[tuple[Runs, Array], ...] = ()
    steps: tuple[Rearrangement, ...] = ()

    @classmethod
    def to(cls, leaf: Any) -> "Reference":
        return cls(leaf, Strided.whole(leaf.shape))

    def values(self) -> Array:
        return self.viewing(self.leaf.unpacked())

    def viewing(self, array: Array) -> Array:
        """Returns the reference's values, given `array`, the values of its whole leaf."""
        for node, output, operands in self.steps:
            array = node.run(array, *operands)[output]
        return array

    def fields(self, of_leaf: Callable[[Any], Any], of_array: Callable[[Any], Any]) -> Any:
        """Returns the fields as a tuple, with `of_leaf` and `of_array` applied to their parts."""
        picks = tuple((runs, of_array(index)) for runs, index in self.picks)
        steps = (step._replace(operands=tuple(map(of_array, step.operands))) for step in self.steps)
        return of_leaf(self.leaf), self.view, picks, tuple(steps)

    @property
    def is_whole(self) -> bool:
        return not self.picks and self.view == Strided.whole(self.leaf.shape)

    @property
    def is_in_order(self) -> bool:
        """Whether it is the whole leaf, perhaps reshaped."""
        return (
            not self.picks
            and self.view == Strided.whole(self.view.shape)
            and (self.view.distinct == math.prod(self.leaf.shape))
        )

    @property
    def stops_gradient(self) -> bool:
        return any(step.node.name == "stop_gradient" for step in self.steps)

    @property
    def indices(self) -> list[int]:
        """The identities of the indices in `picks`, to tell whether two references share them."""
        return [id(index) for _, index in self.picks]

    def is_same(self, other: "Reference") -> bool:
        same_place = self.stacked(self.view) == other.stacked(other.view)
        return self.leaf is other.leaf and same_place and self.indices == other.indices

    def seeing(self, view: Strided) -> "Reference":
        return dataclasses.replace(self, view=view)

    def picked(self, axis: int, index: Array) -> "Reference":
        """Returns the reference indexed along `axis`, which stays with a size of 1."""
        view = self.view
        pick = () if view.repeats_along(axis) else ((view.axes[axis], index),)
        rest = view.regrouped(*([at] * (at != axis) for at in range(len(view.axes))))
        return dataclasses.replace(self, view=rest, picks=self.picks + pick)

    def stacked(self, view: Strided) -> Strided:
        """Returns `view`, which derives from this reference's, with the picked axes in front."""
        return Strided(view.offset, (*(runs for runs, _ in self.picks), *view.axes))


def is_reference(value: Any) -> bool:
    return isinstance(value, Reference)


def is_wide(value: Any) -> bool:
    """Whether it holds floats of at least 16 bits."""
    return is_float(value) and value.dtype.itemsize > 1


def _dynamic_slice(node: Node, weight: Reference, starts: Sequence[Array]) -> Reference:
    for axis, start, count, _ in node.moves[0].cuts:
        if isinstance(start, int):
            weight = weight.seeing(weight.view.sliced(axis, start, count))
        else:
            require(count == 1)
            weight = weight.picked(axis, starts[axis])
    return weight


def follow(node: Node, inputs: Sequence[Any]) -> list[Reference]:
    """Returns references for a node that only rearranges a weight. Others raise `NoMatch`."""
    if node.name == "select_n":  # A `cond` under `vmap` chooses between two copies of each operand.
        require(all(is_reference(own) and own.is_same(inputs[1]) for own in inputs[1:]))
        return [inputs[1]]
    require(node.moves and is_reference(inputs[0]))
    weight, *others = inputs
    for out in node.outputs:
        # A cast to fewer than 16 bits rounds more than INT8 does, so it is part of the model.
        is_exact = out.dtype == node.inputs[0].dtype or all(map(is_wide, (out, node.inputs[0])))
        require(out.size != 0 and is_exact)
    if node.name == "dynamic_slice":
        found = [_dynamic_slice(node, weight, others)]
    else:
        require(not others)
        found = list(map(weight.seeing, views_after(node, weight.view)))
    done = Detached(node)
    return [
        dataclasses.replace(one, steps=(*weight.steps, Rearrangement(done, at, tuple(others))))
        for at, one in enumerate(found)
    ]
