"""Reads a `dynamic_update_slice` or a `scatter` as a `CacheWrite` of attention_write.h."""

import contextlib
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxint8._fusion.attention_handler import Fields
from jaxint8._fusion.attention_operands import Axes, Distance, Run, Tensor, as_int32, bare
from jaxint8._fusion.positions import Positions, positions_of, steps_along
from jaxint8._graph.casts import FLOATS
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.located import index_of
from jaxint8._graph.views import Axis, NoMatch, View, atoms, new_axes, require


class _Index(NamedTuple):
    """An index of a write. `column` picks from its last dimension, if XLA has to slice that."""

    view: View
    wrap: int = 0
    column: int | None = None


def _index(view: View) -> _Index:
    view = view.origin()
    value, wrap = index_of(view.value)
    return _Index(View(value, view.layout), wrap)


def _columns(indices: Value, layout: list[Axis], count: int) -> list[_Index]:
    """Splits a scatter's indices into the `count` that it has for each position."""
    if count == 1:
        return [_index(View(indices, layout))]
    joined = indices.source.made_by("concatenate", "stack")
    axis = joined.params["dimension" if joined.name == "concatenate" else "axis"] if joined else 0
    if joined and indices.source.shape[axis:] == (count,):
        widths = [own.size * count // indices.size for own in joined.inputs]
        parts = zip(joined.inputs, widths, strict=True)
        return [index for own, width in parts for index in _columns(own, layout, width)]
    return [_Index(View(indices, layout), column=at) for at in range(count)]


class Write:
    """One update of a cache. It raises `NoMatch` for an update that the handler cannot do.

    Attributes:
        window: For each dimension of the array, the axes along which the new entries cover it.
        indices: Where the new entries begin, for the dimensions that have an index.
        points: The axes along which the indices may vary.
    """

    def __init__(self, node: Node) -> None:
        self.array, self.shape = node.inputs[0].source, node.inputs[0].shape
        values = *node.inputs, *node.outputs
        require(all(isinstance(v.size, int) for v in values), "its shape is symbolic")
        require(self.array.dtype in (*FLOATS, np.int32), f"it holds {self.array.dtype}")
        require(max(self.shape, default=0) < 2**31)
        self.window: dict[int, list[Axis]] = {}
        self.indices: dict[int, _Index] = {}
        self.points: list[Axis] = []
        self.drops = False
        self.new = self._scatter(node) if node.name == "scatter" else self._update_slice(node)
        self.new = bare(self.new)
        self.positions = {
            at: positions_of(own.view) for at, own in self.indices.items() if own.column is None
        }
        for at, own in list(self.positions.items()):
            # As in `cache.at[arange(rows), positions]`.
            axes = [axis for axis in atoms(self.points) if axis in own.axes]
            is_count = not (own.stored or own.constant) and own.steps == steps_along(axes, 1)
            covers = math.prod(axis.size for axis in axes) == self.shape[at]
            if is_count and covers and self._extent(at) == 1:
                self.window[at] = axes
                del self.indices[at], self.positions[at]

    def _update_slice(self, node: Node) -> View:
        _, new, *starts = node.inputs
        self.window = dict(enumerate(map(new_axes, new.shape)))
        for at, start in enumerate(starts):
            if new.shape[at] != self.shape[at]:
                self.indices[at] = _index(View(start, []))
        return View(new, atoms(*self.window.values()))

    def _scatter(self, node: Node) -> View:
        (_, indices, new), numbers = node.inputs, node.params["dimension_numbers"]
        require(node.params["update_jaxpr"] is None)
        self.drops = node.params["mode"] != jax.lax.GatherScatterMode.CLIP
        own = list(map(new_axes, new.shape))
        points = [axes for at, axes in enumerate(own) if at not in numbers.update_window_dims]
        lacked = *numbers.inserted_window_dims, *numbers.operand_batching_dims
        covered = (at for at in range(len(self.shape)) if at not in lacked)
        self.window = dict(
            zip(covered, (own[at] for at in numbers.update_window_dims), strict=True)
        )
        batching = (points[at] for at in numbers.scatter_indices_batching_dims)
        self.window |= zip(numbers.operand_batching_dims, batching, strict=True)
        self.points = atoms(*points)
        columns = _columns(indices, self.points, indices.shape[-1])
        self.indices = dict(zip(numbers.scatter_dims_to_operand_dims, columns, strict=True))
        return View(new, atoms(*own))

    def _stride(self, dimension: int) -> int:
        return math.prod(self.shape[dimension + 1 :])

    def _extent(self, dimension: int) -> int:
        return math.prod(axis.size for axis in self.window.get(dimension, ()))

    def misses(self, tensor: Tensor) -> bool:
        """Whether a constant index keeps the write away from the tensor.

        An example is a write to the values in an array that holds both keys and values. The sharded
        batch axis is ignored, since the write treats all its rows alike.
        """
        spans = [(run.size - 1, run.stride) for run in tensor.runs[bool(tensor.period) :]]
        spans += [(start.highest, start.stride) for start in tensor.starts]
        for at, own in self.positions.items():
            stride, extent = self._stride(at), self._extent(at)
            period, start = stride * self.shape[at], own.constant
            if own.stored or own.counts or not 0 <= start <= self.shape[at] - extent:
                continue
            low = tensor.offset % period
            high = low + sum(steps * step for steps, step in spans if step % period)
            if high < period and (high < start * stride or low >= (start + extent) * stride):
                return True
        return False

    def _index_fields(self, at: int, axes: Axes, period: int) -> Fields:
        view, wrap, column = self.indices[at]
        highest = self.shape[at] - self._extent(at)
        fields: Fields = [wrap, highest, Distance(self._stride(at), period)]
        if column is not None:
            width = view.value.size // math.prod(axis.size for axis in view.axes)
            taken = axes.copied(view, lambda x: as_int32(x).reshape(-1, width)[:, column])
            return [*fields, 0, 0, 1, taken]
        with contextlib.suppress(NoMatch):
            return [*fields, *self.positions[at].fields(axes)]
        return [*fields, *Positions(view).fields(axes)]

    def fields(self, rows: int | None, read: Tensor) -> Fields:
        """Describes the write. `rows` is the size of a sharded batch, laid out as in `read`."""
        period = read.period
        counts = tuple((own, self._stride(at)) for at, own in self.window.items())
        strides = Positions(counts=counts).steps
        points = atoms(self.points)
        inner = [axis for axis in atoms(*self.window.values()) if axis not in points]
        order = [*(None, None, *inner)[-2:], *points, *inner[:-2]]  # Rows and columns come first.
        axes = Axes([axis] if axis else [] for axis in order)
        runs = tuple(Run(n, a.size, strides.get(a, 0)) for n, a in enumerate(order) if a)
        if rows is not None:
            first = (run.axis for run in runs if (run.size, run.stride) == (rows, period // rows))
            axes.lead, reason = next(first, None), "several devices may share its batch"
            require(axes.lead is not None, reason)
            # Each index moves within a row, or from one stacked array to another.
            for at in self.indices:
                stride = self._stride(at)
                require(stride % period == 0 or stride * self.shape[at] <= period // rows, reason)
        if self.array.dtype == np.int32:
            new = axes.typed(self.new, np.int32, as_int32)
        else:
            new = axes.floats(self.new)
        indices = [field for at in self.indices for field in self._index_fields(at, axes, period)]
        target = axes.divided(Tensor(self.array, runs))
        if rows is not None:  # The handler gets the array in the shape that is read.
            lead = target.runs[0]._replace(stride=read.runs[0].stride)
            target = target._replace(runs=(lead, *target.runs[1:]))
        return [int(self.drops), *target.description, new, len(self.indices), *indices]
