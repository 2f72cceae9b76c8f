"""Reads a dense layer that stays in float, whose weights the call takes as the model stores them.

XLA would copy them out of a stack, and widen half-precision ones, each time that it ran. With
few rows that takes longer than the product.
"""

import math

from jaxint8._fusion.program.operands import Operands
from jaxint8._graph.casts import FLOATS, origin_through_casts, uncast
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.located import holder
from jaxint8._graph.views import View, atoms, new_axes, require
from jaxint8._program.program import Buffer, Head, Stage, new_buffer

_PANEL = 64  # See `StoredWeights` in xla_ffi/gemm/stored.h.
_MOST_ROWS = 16  # XLA packs the weights first, which pays off with more rows than this.


def is_parameter(value: Value) -> bool:
    """Whether it is floats from an argument of the program, only cut, rearranged or cast."""
    stored = holder(uncast(value))
    if uncast(stored) is not stored:
        return is_parameter(stored)
    return value.dtype in FLOATS and not (stored.node or stored.is_static)


def _stored(kernel: Value, contracted: tuple[int, ...]) -> tuple[Value, int]:
    """Returns the array that holds the kernel as `[outer, depth, inner]`, and that inner size."""
    dimensions = [new_axes(size) for size in kernel.shape]
    view = origin_through_casts(View(kernel, atoms(*dimensions)), broadcasts=False)
    depth = atoms(*(dimensions[axis] for axis in contracted))
    columns = atoms(*(own for axis, own in enumerate(dimensions) if axis not in contracted))
    outer = view.axes.index(depth[0]) if depth else 0
    require(view.axes == columns[:outer] + depth + columns[outer:])
    inner = math.prod(axis.size for axis in columns[outer:])
    require(outer == 0 or inner == 1 or inner % _PANEL == 0)
    return view.value, inner


def float_layer(p: Operands, node: Node) -> Buffer:
    (x, kernel), (out,) = node.inputs, node.outputs
    (summed, contracted), (batch, _) = node.params["dimension_numbers"]
    lead = len(x.shape) - len(summed)
    require(summed and not batch and sorted(summed) == list(range(lead, len(x.shape))))
    require(x.dtype in FLOATS and out.dtype in FLOATS and is_parameter(kernel))
    require(isinstance(kernel.size, int) and 0 < kernel.size < 2**31 and not is_parameter(x))
    depth, columns = math.prod(x.shape[lead:]), math.prod(out.shape[lead:])
    rows, rest = divmod(p.item_size(x), depth)
    require(rest == 0, "its batch differs from the fused call's")
    is_brief = isinstance(p.items, int) and p.items * rows <= _MOST_ROWS
    require(is_brief, "it is in float, and XLA multiplies many rows faster")
    in_order = tuple(axis for _, axis in sorted(zip(summed, contracted, strict=True)))
    stored, inner = _stored(kernel, in_order)
    image, y = p.whole(x, (rows, depth)), new_buffer(p.numbers, rows, columns)
    matrix = p.as_stored(stored, (kernel.size // inner, inner), shared=True)
    p.stages.append(Stage(Head.PRODUCT, image, y, matrix=matrix))
    return y
