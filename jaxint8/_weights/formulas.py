"""Evaluates the body of a scan on symbols, so that a cell is known by what it computes.

Each array is a row of blocks along its feature axis, and each block is a polynomial.
"""

import collections
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._graph.axes import Cut, Move
from jaxint8._graph.graph import Node, Value, evaluate
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import NoMatch, require
from jaxint8._weights.reference import Reference, follow, is_reference, is_wide


class StepInput(NamedTuple):
    """Stands for a carry or an input of the step."""

    value: Value


class Projection(NamedTuple):
    """Stands for the matmul of `given` with one block of a weight's columns."""

    given: "Formula"
    weight: Reference
    block: Strided


class BiasBlock(NamedTuple):
    """Stands for one block of a vector that is the same in every step."""

    value: Value
    block: int


class Gate(NamedTuple):
    """Stands for an activation function's result."""

    function: str  # "logistic" or "tanh"
    argument: "Formula"


class Condition(NamedTuple):
    """Flags that choose between whole rows. They vary along these batch `axes`."""

    value: Value
    axes: tuple[int, ...]


# A sum of terms. Each is a set of the factors above, with its coefficient.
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
    """An array as one formula for each block of its features.

    Each axis is `FEATURES`, the number of a batch axis, or None where the array repeats.
    """

    axes: tuple[Any, ...]
    widths: tuple[int, ...]
    items: tuple[Formula, ...]

    @property
    def features(self) -> int:
        return self.axes.index(FEATURES)


def is_cell_float(value: Value) -> bool:
    """Whether it holds floats that a cell, which computes in float32, may stand in for."""
    return is_wide(value) and value.dtype.itemsize <= 4


def given_rows(value: Value, item: Formula) -> Blocks:
    """Returns the value as one block, with its features on the last axis."""
    batch = (None if size == 1 else axis for axis, size in enumerate(value.shape[:-1]))
    return Blocks((*batch, FEATURES), value.shape[-1:], (item,))


def _given_vector(value: Value, units: int) -> Blocks | None:
    is_vector = [size for size in value.shape if size != 1] == [value.size]
    if not (is_vector and isinstance(value.size, int)) or value.size % units:
        return None
    items = tuple(symbol(BiasBlock(value, block)) for block in range(value.size // units))
    axes = tuple(None if size == 1 else FEATURES for size in value.shape)
    return Blocks(axes, (units,) * len(items), items)


def _common_axes(operands: Sequence[Blocks]) -> tuple[Any, ...]:
    names = [set(own) - {None} for own in zip(*(x.axes for x in operands), strict=True)]
    require(all(len(own) <= 1 for own in names))
    return tuple(min(own, default=None) for own in names)


def _alike(values: Sequence[Value], operands: Sequence[Blocks | None]) -> list[Blocks]:
    """Gives the operands of an element-wise node the same axes. None stands for a known number."""
    rows = [x for x in operands if x]
    require(len({x.widths for x in rows}) == 1)
    axes, widths = _common_axes(rows), rows[0].widths
    return [
        Blocks(axes, widths, x.items if x else (polynomial(((), float(v.scalar))),) * len(widths))
        for v, x in zip(values, operands, strict=True)
    ]


def _projected(node: Node, inputs: Sequence[Any], units: int) -> Blocks:
    side = int(is_reference(inputs[1]))
    (contracted, batch), weight, x = node.params["dimension_numbers"], inputs[side], inputs[~side]
    require(is_reference(weight) and isinstance(x, Blocks) and len(weight.view.axes) == 2)
    require(not batch[0] and list(contracted[~side]) == [x.features])
    view = weight.view.transposed([contracted[side][0], 1 - contracted[side][0]])
    require(view.shape[1] % units == 0)
    parts = [
        (item, view.sliced(0, sum(x.widths[:at]), x.widths[at])) for at, item in enumerate(x.items)
    ]
    items = tuple(
        polynomial(*(([Projection(g, weight, v.sliced(1, first, units))], 1) for g, v in parts))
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


def _as_a_slice(node: Node) -> Move:
    """Reads the gather that JAX makes of `x[:, a:b]` when the batch size is symbolic."""
    (x, start), (out,), numbers = node.inputs, node.outputs, node.params["dimension_numbers"]
    require(start.shape == (1,) and start.scalar is not None and len(x.shape) == len(out.shape))
    (axis,) = numbers.start_index_map
    require(all(out.shape[at] == size for at, size in enumerate(x.shape) if at != axis))
    cut = Cut(axis, int(start.scalar), out.shape[axis])
    return Move(tuple(range(len(x.shape))), out.shape, (cut,))


def _condition(flags: Value, axes: Sequence[Any]) -> tuple[Condition, bool]:
    """Traces flags back through broadcasts, and says whether they were negated on the way."""
    node = flags.node
    if node and node.name == "not":
        condition, is_negated = _condition(node.inputs[0], axes)
        return condition, not is_negated
    if node and node.move and node.move.shape == flags.shape:
        names = dict(zip(node.move.axes, axes, strict=True))
        return _condition(node.inputs[0], list(map(names.get, range(len(node.inputs[0].shape)))))
    varying = tuple(axis for axis, size in zip(axes, flags.shape, strict=False) if size != 1)
    require(all(isinstance(axis, int) for axis in varying) and list(varying) == sorted(varying))
    return Condition(flags, varying), False


class Reader:
    """Evaluates nodes on symbols. A value is `Blocks`, a weight's `Reference`, or else unknown.

    Args:
        units: The width of the state.
        constants: The operands that are the same in every step.
        assumed: The value that it takes the step's `condition` to have. There may be only one.
    """

    def __init__(self, units: int, constants: Mapping[Value, Any], assumed: bool = True) -> None:
        self._units, self._constants, self._assumed = units, constants, assumed
        self._derived: set[Value] = set()  # From constants alone, by cheap nodes.
        self.condition: Condition | None = None

    def run(self, nodes: Sequence[Node], given: Mapping[Value, Blocks]) -> dict[Value, Any]:
        return evaluate(nodes, {**self._constants, **given}, self._step)

    def _is_constant(self, value: Value) -> bool:
        return value in self._constants or value in self._derived or value.constant is not None

    def _step(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        if (node.moves or node.name in _ARITHMETIC) and all(map(self._is_constant, node.inputs)):
            self._derived.update(node.outputs)
        with contextlib.suppress(NoMatch, InconclusiveDimensionOperation):
            if any(isinstance(x, Blocks) for x in inputs):
                return self._evaluate(node, inputs)
            pairs = zip(inputs, node.inputs, strict=True)
            require(all(x is not None or value.scalar is not None for x, value in pairs))
            return follow(node, inputs)
        return [None] * len(node.outputs)

    def _bias(self, value: Value) -> Blocks:
        """Reads a constant as a vector, which may have been broadcast."""
        require(self._is_constant(value))
        if vector := _given_vector(value, self._units):
            return vector
        if not (value in self._derived and value.node and value.node.move):
            raise NoMatch
        return _moved(self._bias(value.node.inputs[0]), value.node.move, value)

    def _operands(self, values: Sequence[Value], inputs: Sequence[Any]) -> list[Blocks]:
        operands = [
            x if isinstance(x, Blocks) else self._bias(value) if value.scalar is None else None
            for value, x in zip(values, inputs, strict=True)
        ]
        return _alike(values, operands)

    def _selected(self, node: Node, inputs: Sequence[Any]) -> Blocks:
        flags, cases = node.inputs[0], self._operands(node.inputs[1:], inputs[1:])
        require(flags.dtype == bool and len(cases) == 2)
        condition, is_negated = _condition(flags, cases[0].axes)
        require(self.condition in (None, condition))
        self.condition = condition
        return cases[self._assumed != is_negated]

    def _evaluate(self, node: Node, inputs: Sequence[Any]) -> Sequence[Blocks]:
        require(all(map(is_cell_float, node.outputs)))
        if node.name == "dot_general":
            return [_projected(node, inputs, self._units)]
        if node.name == "select_n":
            return [self._selected(node, inputs)]
        if node.name in _ARITHMETIC:
            operands = self._operands(node.inputs, inputs)
            items = tuple(map(_ARITHMETIC[node.name], *(x.items for x in operands)))
            return [operands[0]._replace(items=items)]
        if node.name == "gather" and isinstance(inputs[0], Blocks):
            return [_moved(inputs[0], _as_a_slice(node), node.outputs[0])]
        require(all(isinstance(x, Blocks) for x in inputs))
        if node.name == "concatenate":
            require(all(x.features == node.params["dimension"] for x in inputs))
            widths, items = (sum(own, ()) for own in zip(*(x[1:] for x in inputs), strict=True))
            return [Blocks(_common_axes(inputs), widths, items)]
        require(node.moves)
        return list(map(functools.partial(_moved, inputs[0]), node.moves, node.outputs))
