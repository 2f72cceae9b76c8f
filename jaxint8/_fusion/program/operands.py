"""Turns what a node reads into buffers, through broadcasts, casts, slices and resizes."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._fusion.program.elements import element_steps, fits_float32, is_element_wise
from jaxint8._fusion.program.rearranging import (
    WIDEST,
    channels_in_rows,
    sources_of,
    spread_channels,
)
from jaxint8._fusion.program.resampling import Resamplings
from jaxint8._graph.casts import FLOATS, plain, uncast
from jaxint8._graph.graph import Value
from jaxint8._graph.views import Axis, NoMatch, View, arranged, atoms, new_axes, require
from jaxint8._numerics.arrays import Array
from jaxint8._program.program import (
    Buffer,
    Head,
    Stage,
    Storage,
    constant,
    new_buffer,
    one_step,
    taking,
)
from jaxint8._program.samples import Samples

Shape = tuple[int, int]  # Pixels and width.
_DEEPEST = 8
_ACROSS_ITEMS = "it mixes or rearranges the rows of a batch"
_WITHIN_A_ROW = "an operand repeats within a row"
OVER_SOME_ITEMS = "an operand repeats over only some axes of the batch"


class Split(NamedTuple):
    """The axes of an array, as those of its items, its pixels and its channels."""

    items: list[Axis]
    pixels: list[Axis]
    channels: list[Axis]

    @property
    def shape(self) -> Shape:
        return _size(self.pixels), _size(self.channels)

    def view(self, value: Value) -> View:
        return View(value, [*self.items, *self.pixels, *self.channels])


class Given(NamedTuple):
    """An operand of the call, which `expand` makes from a value of the graph."""

    value: Value
    expand: Callable[[Array], Array] = lambda array: array


def _size(axes: list[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _is_one_row(x: Buffer) -> bool:
    """Whether `x` is one row shared by all items, so that work on it runs once for the call."""
    return x.storage.shared and x.pixels == 1


def _is_stored(value: Value, rank: int, depth: int = _DEEPEST) -> bool:
    """Whether the value is made only from weights or constants, and not from activations.

    With one item, both have the same axes, but weights were stored with fewer than `rank`.
    """
    node = value.node
    if not node or value.is_static:
        return len(value.shape) < rank or value.is_static
    if node.moves:
        is_cut = any(move.cuts for move in node.moves)
        return _is_stored(node.inputs[0], rank + is_cut, depth)
    is_made = depth > 0 and is_element_wise(node)
    return is_made and all(_is_stored(own, rank, depth - 1) for own in node.inputs)


class Operands:
    """Keeps the buffers of one program, and the stages of the node that is being read.

    Attributes:
        made: The buffer of each value that the program's nodes make.
        given: Where each operand comes from.
        read: The values that the current node needs row by row.
        needed: The other values that it needs, which must exist before the call.
    """

    def __init__(self, items: Any, by_rows: bool, resamplings: Resamplings) -> None:
        self.items, self.by_rows, self.resamplings = items, by_rows, resamplings
        self.made: dict[Value, Buffer] = {}
        self.given: dict[Storage, Given] = {}
        self._storages: dict[tuple[Value, bool], Storage] = {}
        self.numbers = itertools.count()
        self.begin()

    def begin(self) -> None:
        self.stages: list[Stage] = []
        self.read: list[Value] = []
        self.needed: list[Value] = []

    def step(self, op: str, shape: Shape, *operands: Buffer, shared: bool = False) -> Buffer:
        out = new_buffer(self.numbers, *shape, shared=shared)
        self.stages.append(one_step(op, out, *operands))
        return out

    def item_size(self, value: Value) -> int:
        require(fits_float32(value), "its arrays are not floats")
        size, rest = divmod(value.size, self.items)
        require(rest == 0 and isinstance(size, int) and size > 0, _ACROSS_ITEMS)
        return size

    def split(self, shape: Shape) -> Split:
        require(max(shape) < 2**31, "its rows are too long")
        return Split(new_axes(self.items), *map(new_axes, shape))

    def shapes_of(self, value: Value) -> list[Shape]:
        """Returns the ways to split the value's items into pixels and width, likeliest first."""
        size, source = self.item_size(value), uncast(value)
        widths = [own.shape[-1] for own in (source, value) if own.shape]
        widths = [size, *widths] if self.by_rows else [*widths, size]
        widths = [self.made[source].width] if source in self.made else widths
        widths += [math.prod(value.shape[axis:]) for axis in range(len(value.shape))]
        return [
            (size // n, n) for n in dict.fromkeys(widths) if isinstance(n, int) and size % n == 0
        ]

    def as_stored(self, value: Value, shape: Shape, shared: bool, expand: Any = None) -> Buffer:
        """Makes the value an operand of the call, keeping its float dtype."""
        require(fits_float32(value), "its arrays are not floats")
        dtype = value.dtype.name if value.dtype in FLOATS else "float32"
        storage = new_buffer(self.numbers, *shape, dtype=dtype, shared=shared).storage
        storage = storage if expand else self._storages.setdefault((value, shared), storage)
        self.given[storage] = Given(value, expand) if expand else Given(value)
        (self.needed if shared else self.read).append(value)
        return Buffer(storage, *shape)

    def _operand(self, value: Value, shape: Shape, shared: bool, expand: Any = None) -> Buffer:
        buffer = self.as_stored(value, shape, shared, expand)
        if buffer.storage.dtype == "float32":
            return buffer
        return self.step("copy", shape, buffer, shared=_is_one_row(buffer))

    def take(self, x: Buffer, channels: np.ndarray) -> Buffer:
        out = new_buffer(self.numbers, x.pixels, len(channels), shared=_is_one_row(x))
        self.stages.append(taking(out, x, channels))
        return out

    def _spread(self, x: Buffer, own: list[Axis], channels: list[Axis]) -> Buffer:
        """Broadcasts `x` from some of a row's axes to all, as rotary angles go to every head."""
        if not own or own == channels:
            return x
        if own == channels[: len(own)]:
            shape = x.pixels, _size(channels)
            return self.step("repeat_channels", shape, x, shared=_is_one_row(x))
        require(_size(channels) <= WIDEST, _WITHIN_A_ROW)
        return self.take(x, spread_channels(own, channels))

    def _pixel_counts(self, value: Value, source: Value) -> Iterator[int]:
        """Yields the pixel counts to try. The channels may also be the sliced array's last axis."""
        if source in self.made:
            yield self.made[source].pixels
        whole = value.node.inputs[0] if value.node else value
        is_cut = whole.shape[:-1] == value.shape[:-1] and whole.shape != value.shape
        if is_cut and not (self.by_rows and source in self.made):
            yield self.item_size(whole) // whole.shape[-1]

    def rearranged(self, value: Value, resamples: bool = True) -> Buffer | None:
        """Reads the value as a selection of channels from a result of the program, if it is one."""
        for source, view in sources_of(value):
            is_samples = resamples and self.resamplings.of(source) and self._reaches(source)
            if not (source in self.made or is_samples):
                continue
            with contextlib.suppress(NoMatch, InconclusiveDimensionOperation):
                sizes = self.item_size(value), self.item_size(source)
                for pixels in self._pixel_counts(value, source):
                    with contextlib.suppress(NoMatch):
                        require(pixels and not any(size % pixels for size in sizes))
                        width, stride = (size // pixels for size in sizes)
                        channels = channels_in_rows(view, self.items * pixels, width, stride)
                        return self.take(self.floats(source, (pixels, stride)), channels)
        return None

    def _resample(self, x: Buffer, axes: list[Samples], fill: float = 0.0) -> Buffer:
        out = new_buffer(self.numbers, math.prod(map(len, axes)), x.width)
        require(math.prod(own.taps for own in axes) <= 256 and out.pixels < 2**31)
        self.stages.append(Stage(Head.RESAMPLE, x, out, fill=fill, samples=tuple(axes)))
        return out

    def _resampled(self, value: Value) -> Buffer | None:
        """Reads the value as a resampling of each item's pixels, if it is one.

        XLA is left to slice or crop the arrays that it made itself.
        """
        if not (own := self.resamplings.of(value)):
            return None
        shape, first = own.source.shape, next(at for at, s in enumerate(own.samples) if s)
        leads = [n for n in range(first + 1) if math.prod(shape[:n]) == self.items]
        if not (leads and all(isinstance(size, int) for size in shape[leads[-1] :])):
            return None
        if not self._reaches(own.source) and value.size < own.source.size:
            return None
        spatial = range(leads[-1], len(shape) - 1)
        axes = [own.along(axis).spaced(math.prod(shape[axis + 1 : -1])) for axis in spatial]
        x = self.whole(own.source, (math.prod(shape[leads[-1] : -1]), shape[-1]))
        return self._resample(x, axes, own.fill or 0.0)

    def floats(self, value: Value, shape: Shape) -> Buffer:
        """Returns a float32 buffer of the value's own elements, with no broadcast."""
        if value in self.made:
            self.read.append(value)
            return Buffer(self.made[value].storage, *shape)
        buffer = self.rearranged(value) or self._resampled(value)
        return Buffer(buffer.storage, *shape) if buffer else self._operand(value, shape, False)

    def _reaches(self, value: Value) -> bool:
        """Whether it only rearranges or resamples what the program makes."""
        if (value := uncast(value)) in self.made:
            return True
        if own := self.resamplings.of(value):
            return self._reaches(own.source)
        return bool(value.node and value.node.moves and self._reaches(value.node.inputs[0]))

    def _shared(self, view: View, split: Split, depth: int = _DEEPEST) -> Buffer:
        """Returns a buffer for an operand that all items share.

        Factors such as a BatchNorm's are computed in the call, as XLA would run a kernel for each.
        """
        if view.value.scalar is not None:
            return constant(view.value.scalar)
        pixels, channels = (
            atoms(own) if set(view.axes) & set(atoms(own)) else [] for own in split[1:]
        )
        shape, node = (_size(pixels), _size(channels)), view.value.node
        if depth and node and not (pixels or view.value.is_static) and is_element_wise(node):
            with contextlib.suppress(NoMatch):
                operands = [self._shared(plain(own), split, depth - 1) for own in view.operands()]
                return element_steps(
                    node, operands, lambda op, *x: self.step(op, shape, *x, shared=True)
                )
        own = [axis for axis in view.axes if axis in channels]
        if view.axes == pixels + own and (own == channels or shape[1] <= WIDEST):
            x = self._operand(view.value, (shape[0], _size(own)), True)
            return self._spread(x, own, channels)
        require(not pixels or set(view.axes) >= set(channels), _WITHIN_A_ROW)
        return self._operand(
            view.value, shape, True, lambda x: arranged(x, view.layout, pixels + channels)
        )

    def operand(self, given: View, split: Split) -> Buffer:
        """Returns a buffer for an array that is broadcast along some of the split's axes."""
        view = plain(given)
        items, pixels, channels = (atoms(own) for own in split)
        has_items = bool(set(items) & set(view.axes))
        is_weights = not set(pixels) & set(view.axes) and _is_stored(
            view.value, len(given.value.shape) or 1
        )
        if view.value.scalar is not None or (not has_items if items else is_weights):
            return self._shared(view, split)
        require(set(items) <= set(view.axes), OVER_SOME_ITEMS)
        own_pixels = [axis for axis in pixels if axis in view.axes]
        own_channels = [axis for axis in view.axes if axis in channels]
        require(view.axes == items + own_pixels + own_channels, _ACROSS_ITEMS)
        x = self.floats(view.value, (_size(own_pixels), _size(own_channels)))
        if own_pixels and own_pixels != pixels:
            strides = {a: _size(own_pixels[at + 1 :]) for at, a in enumerate(own_pixels)}
            x = self._resample(
                x, [Samples.taking(np.arange(a.size) * strides.get(a, 0)) for a in pixels]
            )
        return self._spread(x, own_channels, channels)

    def whole(self, value: Value, shape: Shape) -> Buffer:
        """Returns a buffer with a row for every pixel of every item, as a stage's head needs."""
        require(self.item_size(value) == math.prod(shape), _ACROSS_ITEMS)
        split = self.split(shape)
        x = self.operand(split.view(value), split)
        return x if x.shape == shape and not x.storage.shared else self.step("copy", shape, x)
