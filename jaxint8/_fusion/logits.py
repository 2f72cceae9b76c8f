"""Reads what happens to logits between their product and the head that reduces them.

Positions are selected from the product's input instead, so the others are never multiplied. The
head itself keeps a range of the columns, and runs the element-wise steps on each tile.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxint8._fusion.steps import followers
from jaxint8._graph.axes import PLACEMENTS, Move
from jaxint8._graph.casts import FLOATS
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.views import View, arranged, atoms, new_axes, require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.heads import Adjustment, Kind, Operand
from jaxint8._program.ops import OP_OF_PRIMITIVE

_ELEMENT_WISE = ("mul", "div", "add", "sub", "tanh", "max", "min", "select_n")


class Logits(NamedTuple):
    """Logits that are not yet computed: the matmul's input, and the steps on its result."""

    x: Array
    adjustment: Adjustment

    def mapped(self, kind: Kind, change: Callable[[Array], Array]) -> "Logits":
        """Returns the logits with `change` applied to every operand of that kind."""
        steps = tuple(
            (
                name,
                [Operand(kind, change(own.array)) if own.kind == kind else own for own in operands],
            )
            for name, operands in self.adjustment.steps
        )
        return self._replace(adjustment=dataclasses.replace(self.adjustment, steps=steps))

    def with_rows(self, shape: Sequence[Any], select: Callable[[Array], Array]) -> "Logits":
        """Applies `select` to the input and to each per-row operand, shaped as `[*shape, n]`."""
        own = self.mapped(Kind.ROW, lambda array: select(array.reshape(*shape, 1)))
        return own._replace(x=select(self.x.reshape(*shape, self.x.shape[-1])))

    def then(self, name: str, *operands: Operand) -> "Logits":
        steps = (*self.adjustment.steps, (name, operands))
        return self._replace(adjustment=dataclasses.replace(self.adjustment, steps=steps))


class Step(NamedTuple):
    """A step on the logits. `apply(logits, *arrays)` takes an array for each of `values`."""

    node: Node
    values: list[Value]
    apply: Callable[..., Logits]
    selects_rows: bool = False


def _moved(node: Node, move: Move) -> Step:
    shape = node.inputs[0].shape
    last = len(shape) - 1
    require(move.axes[-1:] == (last,) and not (move.repeats or move.flips))
    traced = [cut.start for cut in move.cuts if isinstance(cut.start, Value)]
    columns = [cut for cut in move.cuts if cut.axis == last]
    require(all(isinstance(cut.start, int) and cut.step == 1 for cut in columns))

    def select(starts: Iterator[Array], array: Array) -> Array:
        for axis, start, count, step in (cut for cut in move.cuts if cut.axis != last):
            if isinstance(start, Value):
                array = jax.lax.dynamic_slice_in_dim(
                    array, next(starts), count, axis, allow_negative_indices=False
                )
            else:
                array = jax.lax.slice_in_dim(
                    array, start, start + (count - 1) * step + 1, step, axis
                )
        order = [axis for axis in move.axes if axis is not None]
        return array.transpose([*(axis for axis in range(last) if axis not in order), *order])

    def apply(logits: Logits, *starts: Array) -> Logits:
        logits = logits.with_rows(shape[:-1], lambda array: select(iter(starts), array))
        for _, first, count, _ in columns:
            logits = logits.mapped(Kind.COLUMN, functools.partial(_columns, first, count))
            kept = logits.adjustment.columns[first : first + count]
            logits = logits._replace(
                adjustment=dataclasses.replace(logits.adjustment, columns=kept)
            )
        return logits

    return Step(node, traced, apply, not columns)


def _columns(first: int, count: int, array: Array) -> Array:
    return array[first : first + count]


def _gathered(node: Node) -> Step:
    """Reads a gather of whole rows, as in `logits[arange(batch), lengths - 1]`."""
    (table, indices), params = node.inputs, node.params
    numbers, last = params["dimension_numbers"], len(table.shape) - 1
    require(last not in (*numbers.start_index_map, *numbers.collapsed_slice_dims))
    require(
        params["slice_sizes"][-1] == table.shape[-1] and last not in numbers.operand_batching_dims
    )
    require(numbers.offset_dims[-1] == len(node.outputs[0].shape) - 1)
    # A row of NaN has logits of NaN.
    require(params["mode"].name != "FILL_OR_DROP" or np.isnan(float(params["fill_value"])))

    def select(indices: Array, array: Array) -> Array:
        sizes = (*params["slice_sizes"][:-1], array.shape[-1])
        return jax.lax.gather(
            array, indices, numbers, sizes, mode=params["mode"], fill_value=np.nan
        )

    def apply(logits: Logits, indices: Array) -> Logits:
        return logits.with_rows(table.shape[:-1], functools.partial(select, indices))

    return Step(node, [indices], apply, True)


def _rounded(logits: Logits, dtype: np.dtype) -> Logits:
    """Rounds the logits to a half-precision dtype, since the ties that makes decide an `argmax`."""
    return logits if dtype == np.float32 else logits.then(f"as_{dtype.name}", Operand(Kind.LOGITS))


def _element_wise(node: Node, following: set[Node]) -> tuple[Step, Value]:
    (out,) = node.outputs
    require(node.name != "select_n" or node.inputs[0].dtype == np.bool_)
    rows, columns = new_axes(*out.shape[:-1]), new_axes(out.shape[-1])
    (earlier, *again) = (value for value in node.inputs if value.node in following)
    require(not again and earlier.shape == out.shape and earlier.dtype in FLOATS)
    views = [v.origin() for v in View(out, rows + columns).operands() if v.value is not earlier]
    forms = {Kind.NUMBER: [], Kind.ROW: rows, Kind.COLUMN: columns}
    kinds = [
        next((kind for kind, axes in forms.items() if set(view.axes) <= set(atoms(axes))), None)
        for view in views
    ]
    require(None not in kinds)
    shapes = {Kind.NUMBER: (), Kind.ROW: (*out.shape[:-1], 1), Kind.COLUMN: out.shape[-1:]}

    def operand(view: View, kind: Any, array: Array) -> Operand:
        array = arranged(array, view.layout, forms[kind])
        return Operand(kind, array.astype(np.float32).reshape(shapes[kind]))

    def apply(logits: Logits, *arrays: Array) -> Logits:
        operands = list(map(operand, views, kinds, arrays))
        operands.insert(node.inputs.index(earlier), Operand(Kind.LOGITS))
        return _rounded(logits.then(OP_OF_PRIMITIVE[node.name], *operands), out.dtype)

    return Step(node, [view.value for view in views], apply), earlier


def _step(value: Value, following: set[Node]) -> tuple[Step, Value]:
    """Returns the step that made the logits, and the logits before it."""
    node = value.node
    assert node
    first = node.inputs[0]
    if node.name in _ELEMENT_WISE:
        return _element_wise(node, following)
    require(first.node in following and first.shape)
    if node.name == "convert_element_type":
        return Step(node, [], functools.partial(_rounded, dtype=value.dtype)), first
    if node.moves and node.name not in PLACEMENTS:
        move = node.moves[node.outputs.index(value)]
        require(move.shape[-1:] == value.shape[-1:])
        return _moved(node, move), first
    require(node.name == "gather")
    return _gathered(node), first


def steps_behind(value: Value, width: Any, dense: Node, last: Node) -> Iterator[tuple[Step, Value]]:
    """Yields each step from the logits back to their matmul, with the logits before that step."""
    following = {dense, *followers(dense, last)}
    while True:
        value = value.source
        require(value.node in following and value.shape[-1:] == (width,) and value.size != 0)
        require(value.dtype in FLOATS)
        if value.node is dense:
            return
        step, value = _step(value, following)
        require(not any(own.node in following for own in step.values))
        width = value.shape[-1]
        yield step, value
