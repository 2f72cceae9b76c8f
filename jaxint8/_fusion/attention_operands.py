"""Finds an attention's operands in the arrays that hold them, so that XLA need not copy them.

xla_ffi/handlers/attention_reader.h reads their descriptions.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxint8._graph.casts import FLOATS, origin_through_casts, uncast
from jaxint8._graph.graph import Value
from jaxint8._graph.located import Start, holder, located
from jaxint8._graph.parts import UPDATES
from jaxint8._graph.views import Axis, AxisLayout, NoMatch, View, arranged, atoms, require
from jaxint8._numerics.arrays import Array

_MOST_AXES = 12
# As a run's size: take the size and stride of the array's dimension that `stride` names.
_OF_THE_ARRAY = -1


class Distance(NamedTuple):
    """A stride or an offset in an array, whose rows of the batch repeat every `period` elements."""

    elements: int
    period: int = 0

    def numbers(self, rows: int, own_rows: int) -> tuple[int, int]:
        """Returns the distance as two int32 halves, on a device with `own_rows` of the `rows`."""
        periods, rest = divmod(self.elements, self.period) if self.period else (0, self.elements)
        return divmod(int(periods * (self.period // rows * own_rows) + rest), 2**31)


def listed(entries: Iterable[Sequence[Any]]) -> list[Any]:
    entries = list(entries)
    return [len(entries), *(number for entry in entries for number in entry)]


class Run(NamedTuple):
    axis: int
    size: int
    stride: int


class Tensor(NamedTuple):
    """Some elements of `array`, or of `prepare(array)`, as an operand of the handler.

    Devices may shard that array's dimension `row_axis`. If it is read in place, `period` is the
    number of elements in one whole batch, of which a stacked cache holds several.
    """

    array: Value
    runs: tuple[Run, ...]
    offset: int = 0
    starts: tuple[Start, ...] = ()
    prepare: Callable[[Array], Array] | None = None
    row_axis: int | None = None
    is_copy: bool = False
    period: int = 0

    @property
    def description(self) -> list[int | Distance]:
        distance = functools.partial(Distance, period=self.period)
        runs = listed(
            (axis, size, Distance(stride) if size == _OF_THE_ARRAY else distance(stride))
            for axis, size, stride in self.runs
        )
        starts = listed((own.highest, own.at.wrap, distance(own.stride)) for own in self.starts)
        return [*runs, distance(self.offset), *starts]


class Axes:
    """The handler's axes, each of which merges a run of the graph's axes.

    `lead` is the number of the axis that is sharded over devices, or None.
    """

    def __init__(self, runs: Iterable[AxisLayout], lead: int | None = None) -> None:
        self._runs, self.lead = list(runs), lead
        require(len(self._runs) <= _MOST_AXES, f"it has more than {_MOST_AXES} axes")

    @property
    def runs(self) -> list[list[Axis]]:
        return [atoms(run) for run in self._runs]

    def numbers(self, axes: AxisLayout) -> list[int]:
        """Returns the handler's numbers for `axes`: the lead first, then in order of appearance.

        In that order, most arrays need no copy.
        """
        known = {axis: number for number, run in enumerate(self.runs) for axis in run}
        found = (known[axis] for axis in atoms(axes))
        return sorted(dict.fromkeys(found), key=lambda number: number != self.lead)

    def layout(self, numbers: Iterable[int]) -> list[Axis]:
        return atoms(*(self.runs[number] for number in numbers))

    def shape(self, numbers: Iterable[int]) -> list[Any]:
        return [math.prod(axis.size for axis in self.runs[number]) for number in numbers]

    def copied(
        self, view: View, convert: Callable[[Array], Array], axes: AxisLayout | None = None
    ) -> Tensor:
        """Returns a tensor that XLA converts and arranges along `axes`, by default the view's."""
        numbers = self.numbers(view.axes if axes is None else axes)

        def prepare(array: Array) -> Array:
            spread = arranged(convert(array), view.layout, self.layout(numbers))
            return spread.reshape(self.shape(numbers))

        row_axis = 0 if self.lead in numbers else None
        return Tensor(view.value, dense_runs(numbers), 0, (), prepare, row_axis, True)

    def in_place(self, view: View) -> Tensor:
        """Returns a tensor that reads the view without a copy, or raises `NoMatch`."""
        (array, whole, starts), own = located(view.value), view.axes
        numbers = self.numbers(own)
        require(set(self.layout(numbers)) == set(own))
        by_axis = whole.reshaped([axis.size for axis in own])
        merged = by_axis.regrouped(*(map(own.index, self.runs[number]) for number in numbers))
        require(all(len(parts) == 1 for parts in merged.axes))
        runs = (Run(n, *run) for n, (run,) in zip(numbers, merged.axes, strict=True))
        return self.divided(Tensor(_stored(array), tuple(runs), merged.offset, starts))

    def divided(self, tensor: Tensor) -> Tensor:
        """Rewrites the tensor's description so that it fits any device's share of the rows."""
        lead = next((run for run in tensor.runs if run.axis == self.lead), None)
        if not lead:
            return tensor
        others, period = [run for run in tensor.runs if run is not lead], lead.size * lead.stride
        spans = [(run.size - 1, run.stride) for run in others]
        spans += [(start.highest, start.stride) for start in tensor.starts]
        reason = "several devices may share its batch, which is not a whole axis of it"
        require(period > 0 and tensor.array.size % period == 0, reason)
        reach = tensor.offset % period + sum(steps * step for steps, step in spans if step % period)
        require(reach < lead.stride, reason)
        stack, shape = tensor.array.size // period, tensor.array.shape
        # XLA copies an array whose reshape leaves a device one row, so its own axes are kept.
        fronts = (shape[: at + 1] for at in range(len(shape)) if math.prod(shape[:at]) == stack)
        front = next((own for own in fronts if own[-1] == lead.size), (stack, lead.size))

        def in_rows(array: Array) -> Array:
            return array if array.shape[: len(front)] == front else array.reshape(*front, -1)

        runs = Run(lead.axis, _OF_THE_ARRAY, len(front) - 1), *others
        return tensor._replace(runs=runs, prepare=in_rows, row_axis=len(front) - 1, period=period)

    def floats(self, view: View) -> Tensor:
        """Returns a float32, bfloat16 or float16 view as a tensor, in place if it can."""
        view = bare(view)
        with contextlib.suppress(NoMatch):
            return self.in_place(view)
        return self.copied(view, jnp.asarray)

    def typed(self, view: View, dtype: Any, convert: Callable[[Array], Array]) -> Tensor:
        """Returns the view as a tensor of `dtype`, in place if it can.

        A slice of a computed array is left to XLA, which then computes only that part.
        """
        whole = holder(view.value)
        with contextlib.suppress(NoMatch):
            if view.value.dtype == dtype and (
                whole.size == view.value.size or not whole.node or is_updated(whole)
            ):
                require(_stored(whole) is whole)
                return self.in_place(view)
        return self.copied(view, convert)


def dense_runs(numbers: Iterable[int]) -> tuple[Run, ...]:
    """Returns the runs of a contiguous array that has a dimension for each of these axes."""
    return tuple(Run(number, _OF_THE_ARRAY, at) for at, number in enumerate(numbers))


def is_updated(array: Value) -> bool:
    """Whether the array is the result of an in-place update, alone or inside an attention."""
    attention = array.made_by("attention")
    return bool(array.made_by(*UPDATES) or (attention and array is not attention.outputs[0]))


def _cast_from(value: Value) -> Value | None:
    node = value.source.made_by("convert_element_type")
    return node.inputs[0] if node and {node.inputs[0].dtype, value.dtype} <= set(FLOATS) else None


def is_cache(value: Value) -> bool:
    earlier = _cast_from(whole := holder(value))
    return is_cache(earlier) if earlier else is_updated(whole)


def _stored(array: Value) -> Value:
    """Returns the array before its casts. XLA would cast a whole cache for every token."""
    earlier = _cast_from(array)
    return _stored(earlier) if earlier and is_cache(earlier) else uncast(array)


def bare(view: View) -> View:
    """Returns the view's origin, looking through casts that change nothing and casts of a cache."""
    view = origin_through_casts(view)
    earlier = _cast_from(view.value)
    later = bare(View(earlier, view.layout)) if earlier else view
    return later if is_cache(later.value) else view


def as_int32(array: Array) -> Array:
    """Casts to int32 with saturation, so that an index that is out of range stays so."""
    array = jnp.asarray(array)
    if not np.can_cast(array.dtype, np.int32):
        array = jnp.clip(array, max(jnp.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
    return array.astype(np.int32)
