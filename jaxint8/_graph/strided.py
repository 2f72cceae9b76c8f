"""Which elements of an array a transposed, reshaped or sliced view of it holds."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._graph.axes import Move
from jaxint8._graph.graph import Node
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array

# The (size, stride) of each part of one axis, outermost first. An axis of one has none.
Runs = tuple[tuple[int, int], ...]


def _merged(runs: Iterable[tuple[int, int]]) -> Runs:
    """Merges runs into their unique shortest form, so that equal views compare equal."""
    merged: list[tuple[int, int]] = []
    for size, stride in runs:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)


def _size(runs: Runs) -> int:
    return math.prod(size for size, _ in runs)


class Strided(NamedTuple):
    """A strided view of a flattened array. Methods raise `NoMatch` where strides cannot do."""

    offset: int
    axes: tuple[Runs, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Strided":
        return cls(0, (_merged([(math.prod(shape), 1)]),)).reshaped(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(_size, self.axes))

    @property
    def runs(self) -> Runs:
        return sum(self.axes, ())

    @property
    def distinct(self) -> int:
        """How many different elements it holds."""
        return math.prod(size for size, stride in self.runs if stride)

    def repeats_along(self, axis: int) -> bool:
        return not any(stride for _, stride in self.axes[axis])

    def regrouped(self, *groups: Iterable[int]) -> "Strided":
        """Merges each group of axes into one. Axes in no group are taken at index 0."""
        axes = (_merged(run for axis in group for run in self.axes[axis]) for group in groups)
        return Strided(self.offset, tuple(axes))

    def transposed(self, order: Iterable[int]) -> "Strided":
        return self.regrouped(*([axis] for axis in order))

    def reshaped(self, shape: Sequence[int]) -> "Strided":
        if tuple(shape) == self.shape:
            return self
        pending, axes = list(_merged(self.runs))[::-1], []
        for wanted in shape:
            own = []
            while wanted != 1:
                size, stride = pending.pop()
                if wanted % size != 0:
                    require(size % wanted == 0)
                    pending.append((size // wanted, stride))
                    size, stride = wanted, stride * (size // wanted)
                own.append((size, stride))
                wanted //= size
            axes.append(tuple(own))
        return Strided(self.offset, tuple(axes))

    def broadcast(self, shape: Sequence[int], places: Sequence[int]) -> "Strided":
        own = dict(zip(places, self.axes, strict=True))
        axes = (own.get(axis) or _merged([(size, 0)]) for axis, size in enumerate(shape))
        return Strided(self.offset, tuple(axes))

    def moved(self, move: Move) -> "Strided":
        view = self
        for cut in move.cuts:
            view = view.sliced(*cut)
        for axis in move.flips:
            view = view.flipped(axis)
        places = [at for at, axis in enumerate(move.axes) if axis is not None]
        kept = view.transposed(axis for axis in move.axes if axis is not None)
        return kept.broadcast(move.shape, places)

    def _with_axis(self, axis: int, runs: Iterable[tuple[int, int]], moved: int) -> "Strided":
        axes = *self.axes[:axis], _merged(runs), *self.axes[axis + 1 :]
        return Strided(int(self.offset + moved), axes)

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "Strided":
        if count == self.shape[axis]:
            return self
        require(count != 0 and not any(map(_is_symbolic, (start, count))))
        (_, stride), *inner = self.axes[axis]
        unit = _size(tuple(inner))
        require(start % unit == 0 and count % unit == 0 and 1 in (unit, step))
        outer = int(count // unit), int(stride * step)
        return self._with_axis(axis, [outer, *inner], start // unit * stride)

    def flipped(self, axis: int) -> "Strided":
        runs = self.axes[axis]
        last = sum((size - 1) * stride for size, stride in runs if stride)
        return self._with_axis(axis, [(size, -stride) for size, stride in runs], last)

    def indices(self, xp: Any) -> Array:
        """Returns each element's index in the flat array. `xp` is NumPy or `jax.numpy`."""
        found = xp.asarray(self.offset, np.int32)
        for size, stride in self.runs:
            found = (
                found[..., None] + xp.arange(size, dtype=np.int32)[(None,) * found.ndim] * stride
            )
        return found.reshape(self.shape)

    def of(self, array: Array) -> np.ndarray:
        flat = np.ravel(array)[self.offset :]
        sizes, strides = zip(*self.runs, strict=True)
        in_bytes = [stride * flat.itemsize for stride in strides]
        view = np.lib.stride_tricks.as_strided(flat, sizes, in_bytes, writeable=False)
        return view.reshape(self.shape)


def _is_symbolic(size: Any) -> bool:
    return not isinstance(size, int | np.integer)


def views_after(node: Node, view: Strided) -> list[Strided]:
    """Returns the output views of a node that only rearranges. Others raise `NoMatch`."""
    require(node.moves and all(out.size != 0 for out in node.outputs))
    pairs = zip(node.moves, node.outputs, strict=True)
    return [view.moved(move).reshaped(out.shape) for move, out in pairs]
