"""Reads a node as steps that treat each row alone, for a chain whose number of rows is given."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxint8._fusion.activations import activation_of
from jaxint8._fusion.replacement import dense_operands
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.identities import is_unsharded
from jaxint8._graph.views import Layout, NoMatch, View, arranged, atoms, new_axes, require
from jaxint8._numerics.arrays import Array


class Rows(NamedTuple):
    """An array with `width` floats for each row."""

    value: Value
    width: int


class Shared(NamedTuple):
    """An array that `expand` turns into the `width` floats of every row."""

    value: Value
    width: int
    expand: Callable[[Array], Array]


Operand = Rows | Shared | float


@dataclasses.dataclass
class Step:
    """`operation` is "product", or one of `OPERATIONS`."""

    operation: str
    out: Rows
    operands: list[Operand]
    activation: str | None = None
    offset: int = 0
    product: Any = None
    shift: Shared | None = None  # Added to a product's bias.


# In the order of `RowOperation` in xla_ffi/kernels/kernels.h.
OPERATIONS = (
    "add",
    "sub",
    "mul",
    "div",
    "max",
    "min",
    "copy",
    "abs",
    "sqrt",
    "rsqrt",
    "sum",
    "activate",
)
_OTHERS = ("neg", "square", "integer_pow", "pow")


def width_of(operand: Operand) -> int:
    return 1 if isinstance(operand, float) else operand.width


class _Reader:
    """For arrays of one size."""

    def __init__(self, whole: Value, rows: Any) -> None:
        require(whole.dtype == np.float32 and is_unsharded(whole) and whole.size % rows == 0)
        self.width = whole.size // rows
        require(isinstance(self.width, int))
        self.rows, self.columns = new_axes(rows), new_axes(self.width)
        self.view = View(whole, self.rows + self.columns)

    def operand(self, view: View) -> Operand:
        require(view.value.dtype == np.float32)
        if view.value.scalar is not None:
            return float(view.value.scalar)
        view = view.unrepeated()
        if view.axes in (self.view.axes, atoms(self.rows)):
            return Rows(view.value, self.width if view.axes == self.view.axes else 1)
        require(set(view.axes) <= set(atoms(self.columns)))
        wanted: Layout = self.columns if view.axes else []
        return Shared(
            view.value,
            self.width if view.axes else 1,
            lambda array: arranged(array, view.layout, wanted).ravel(),
        )

    def whole(self) -> Rows:
        operand = self.operand(self.view)
        if not (isinstance(operand, Rows) and operand.width == self.width):
            raise NoMatch
        return operand


def _element_wise(node: Node, rows: Any) -> Step:
    name, reader = node.name, _Reader(node.outputs[0], rows)
    out, operands = Rows(node.outputs[0], reader.width), reader.view.operands()
    power = {"square": 2, "integer_pow": node.params.get("y"), "pow": node.inputs[-1].scalar}.get(
        name
    )
    a, *rest = map(reader.operand, operands[:1] if power is not None else operands)
    require(max(map(width_of, (a, *rest))) == out.width)
    require(any(isinstance(operand, Rows) for operand in (a, *rest)))
    if activation := activation_of(node):
        return Step("activate", out, [a], activation)
    if name == "max" and rest == [0.0]:
        return Step("activate", out, [a], "relu")
    if name == "neg":
        return Step("mul", out, [a, -1.0])
    if power is not None and power in (2, -1):
        return Step("mul", out, [a, a]) if power == 2 else Step("div", out, [1.0, a])
    if power is not None and power in (0.5, -0.5):
        return Step("sqrt" if power > 0 else "rsqrt", out, [a])
    require(name in OPERATIONS)
    return Step(name, out, [a, *rest])


def _sum(node: Node, rows: Any) -> Step:
    reader = _Reader(node.inputs[0], rows)
    summed = atoms(*(reader.view.dimensions[axis] for axis in sorted(node.params["axes"])))
    require(summed == atoms(reader.columns))
    return Step("sum", Rows(node.outputs[0], 1), [reader.whole()])


def _slices(node: Node, rows: Any) -> list[Step]:
    whole, steps = node.inputs[0], []
    reader = _Reader(whole, rows)
    require(whole.shape[-1:] == (reader.width,))
    for move, out in zip(node.moves, node.outputs, strict=True):
        require(len(move.cuts) == 1)
        axis, start, count, step = move.cuts[0]
        require(axis == len(whole.shape) - 1 and step == 1 and count != 0)
        require(isinstance(start, int | np.integer))
        steps.append(Step("copy", Rows(out, int(count)), [reader.whole()], offset=int(start)))
    return steps


def steps_of(node: Node, rows: Any) -> list[Step]:
    """Raises `NoMatch` for a node that a chain cannot hold."""
    require(not node.passes)
    if dense := dense_operands(node):
        x, residual, product = dense
        require(x.size == rows * product.weights.shape[0])
        operands = [_Reader(value, rows).whole() for value in (x, residual) if value]
        out, activation = node.outputs[0], node.params["use"].operation.activation
        return [Step("product", Rows(out, out.shape[-1]), [*operands], activation, product=product)]
    if node.name == "reduce_sum":
        return [_sum(node, rows)]
    if node.moves:
        return _slices(node, rows)
    require(node.name in (*OPERATIONS, *_OTHERS) or activation_of(node))
    return [_element_wise(node, rows)]
