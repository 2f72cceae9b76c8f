"""Evaluates the body of a scan on symbols, so that a cell is known by what it computes.

Each array is a row of blocks along its feature axis, and each block is a polynomial.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxint8._graph.axes import Move
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import require
from jaxint8._weights.reference import Reference, follow, is_reference


class StepInput(NamedTuple):
    """A carry or an input of the step."""

    value: Value


class Projection(NamedTuple):
    given: StepInput
    weight: Reference
    block: Strided


class BiasBlock(NamedTuple):
    """One block of a vector that is the same in every step."""

    value: Value
    block: int


class Gate(NamedTuple):
    function: str  # "logistic" or "tanh"
    argument: "Formula"


# Pairs of a set of the factors above and its coefficient.
Formula = frozenset[tuple[frozenset[Any], float]]
FEATURES = "features"


def polynomial(*terms: tuple[Any, float]) -> Formula:
    sums: dict[frozenset[Any], float] = collections.defaultdict(float)
    for factors, coefficient in terms:
        sums[frozenset(factors)] += coefficient
    return frozenset(term for term in sums.items() if term[1])


def symbol(factor: Any) -> Formula:
    return polynomial(([factor], 1))


def _times(a: Formula, b: Formula) -> Formula:
    require(len(a) * len(b) <= 64 and all(x.isdisjoint(y) for x, _ in a for y, _ in b))
    return polynomial(*((x | y, m * n) for x, m in a for y, n in b))


_ARITHMETIC: dict[str, Any] = {
    "add": lambda a, b: polynomial(*a, *b),
    "sub": lambda a, b: polynomial(*a, *((factors, -n) for factors, n in b)),
    "mul": _times,
    "logistic": lambda a: symbol(Gate("logistic", a)),
    "tanh": lambda a: symbol(Gate("tanh", a)),
}


class Blocks(NamedTuple):
    """Each axis is `FEATURES`, the number of a batch axis, or None where the array repeats."""

    axes: tuple[Any, ...]
    widths: tuple[int, ...]
    items: tuple[Formula, ...]

    @property
    def features(self) -> int:
        return self.axes.index(FEATURES)


def given_rows(value: Value, item: Formula) -> Blocks:
    """With its features last."""
    batch = (None if size == 1 else axis for axis, size in enumerate(value.shape[:-1]))
    return Blocks((*batch, FEATURES), value.shape[-1:], (item,))


def given_vector(value: Value, units: int) -> Blocks | None:
    if [size for size in value.shape if size != 1] != [value.size] or value.size % units:
        return None
    items = tuple(symbol(BiasBlock(value, block)) for block in range(value.size // units))
    axes = tuple(None if size == 1 else FEATURES for size in value.shape)
    return Blocks(axes, (units,) * len(items), items)


def _common_axes(operands: Sequence[Blocks]) -> tuple[Any, ...]:
    names = [set(own) - {None} for own in zip(*(x.axes for x in operands), strict=True)]
    require(all(len(own) <= 1 for own in names))
    return tuple(min(own, default=None) for own in names)


def _element_wise(node: Node, inputs: Sequence[Any]) -> Blocks:
    rows = [x for x in inputs if isinstance(x, Blocks)]
    require(len({x.widths for x in rows}) == 1)
    operands = []
    for x, value in zip(inputs, node.inputs, strict=True):
        require(isinstance(x, Blocks) or value.scalar is not None)
        constant = [] if isinstance(x, Blocks) else [polynomial(((), float(value.scalar)))]
        operands.append(constant * len(rows[0].items) or x.items)
    items = tuple(map(_ARITHMETIC[node.name], *operands))
    return Blocks(_common_axes(rows), rows[0].widths, items)


def _projected(node: Node, inputs: Sequence[Any], units: int) -> Blocks:
    side = int(is_reference(inputs[1]))
    (contracted, batch), weight, x = node.params["dimension_numbers"], inputs[side], inputs[~side]
    require(is_reference(weight) and isinstance(x, Blocks) and len(weight.view.axes) == 2)
    require(not batch[0] and list(contracted[~side]) == [x.features])
    view = weight.view.transposed([contracted[side][0], 1 - contracted[side][0]])
    require(view.shape[1] % units == 0)
    parts = []
    for at, item in enumerate(x.items):
        given = next((own for term, _ in item for own in term if isinstance(own, StepInput)), None)
        require(given and item == symbol(given))
        parts.append((given, view.sliced(0, sum(x.widths[:at]), x.widths[at])))
    items = tuple(
        polynomial(*(([Projection(g, weight, v.sliced(1, first, units))], 1) for g, v in parts))  # type: ignore[arg-type]
        for first in range(0, view.shape[1], units)
    )
    rest = [name for name in x.axes if name != FEATURES]
    return Blocks((*rest, FEATURES) if side else (FEATURES, *rest), (units,) * len(items), items)


def _moved(x: Blocks, move: Move, out: Value) -> Blocks:
    require(not move.flips and move.shape == out.shape)
    for axis, start, count, step in move.cuts:
        edges = [sum(x.widths[:at]) for at in range(len(x.widths) + 1)]
        require(axis == x.features and step == 1 and start in edges and start + count in edges)
        kept = slice(edges.index(start), edges.index(start + count))
        x = Blocks(x.axes, x.widths[kept], x.items[kept])
    axes = tuple(move.placed(x.axes))
    require(FEATURES in axes)  # A single feature may be squeezed away or repeated.
    return x._replace(axes=axes)


def evaluate(units: int, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    """A step for `Graph.run`. `units` is the width of the state."""
    require(not node.has_effects)  # The fused cell would not carry them out.
    if all(value.scalar is not None for value in node.outputs):
        return [None] * len(node.outputs)
    if inputs and is_reference(inputs[0]) and node.name != "dot_general":
        return follow(node, inputs)
    if node.name == "dot_general":
        return [_projected(node, inputs, units)]
    if node.name in _ARITHMETIC:
        return [_element_wise(node, inputs)]
    require(inputs and all(isinstance(x, Blocks) for x in inputs))
    if node.name == "concatenate":
        require(all(x.features == node.params["dimension"] for x in inputs))
        widths, items = (sum(own, ()) for own in zip(*(x[1:] for x in inputs), strict=True))
        return [Blocks(_common_axes(inputs), widths, items)]
    require(node.moves)
    require(all(out.dtype == node.inputs[0].dtype for out in node.outputs))
    return list(map(functools.partial(_moved, inputs[0]), node.moves, node.outputs))
