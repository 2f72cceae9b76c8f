"""Reads padding, cropping, flipping, repeating and resizing as the pixels that each one takes.

They come in many spellings: gathers, products with a constant matrix, and concatenations of
slices. Each acts on one axis at a time, so a run of them is one set of samples for each axis.
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxint8._graph.axes import PLACEMENTS, Move
from jaxint8._graph.casts import FLOATS, is_idle_cast
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.static import static_array
from jaxint8._graph.views import NoMatch, View, atoms, new_axes, require
from jaxint8._program.samples import PADDING, Samples

_MOST_TAPS, _LARGEST_MATRIX = 16, 2**24
_NOT_MOVES = (*PLACEMENTS, "convert_element_type")


class Resampled(NamedTuple):
    """An array as samples of another.

    Attributes:
        axes: For each of its axes, the source's axis that it runs along.
        samples: What it takes along each axis of the source, or None for all of it.
        fill: The value of the padding, if there is any.
    """

    source: Value
    axes: tuple[int, ...]
    samples: tuple[Samples | None, ...]
    fill: float | None = None

    def along(self, axis: int) -> Samples:
        size = self.source.shape[axis]
        require(isinstance(size, int))
        return self.samples[axis] or Samples.taking(np.arange(size))

    def then(self, own_axis: int, samples: Samples, fill: float | None = None) -> "Resampled":
        """Adds a resampling along one axis, or raises `NoMatch`.

        Nonzero padding is allowed only if every sample takes a single whole pixel.
        """
        axis = self.axes[own_axis]
        require(axis != len(self.axes) - 1 and len(samples))
        require(fill is None or self.fill in (None, fill))
        both = samples.after(self.along(axis))
        every = (*self.samples[:axis], both, *self.samples[axis + 1 :])
        fill = self.fill if fill is None else fill
        require(both.taps <= _MOST_TAPS)
        require(not fill or all((own.weights == 1).all() and own.taps == 1 for own in every if own))
        return self._replace(samples=every, fill=fill)

    def transposed(self, order: tuple[int, ...] | list[int]) -> "Resampled":
        return self._replace(axes=tuple(self.axes[axis] for axis in order))


def _sparse(matrix: np.ndarray) -> Samples:
    """Reads an `[outputs, inputs]` matrix as samples. Spare taps repeat the first, at weight 0."""
    taps = max(int(np.count_nonzero(matrix, axis=1).max()), 1)
    require(taps <= _MOST_TAPS)
    offsets = np.argsort(matrix == 0, axis=1, kind="stable")[:, :taps]
    weights = np.take_along_axis(matrix, offsets, 1)
    return Samples(np.where(weights == 0, offsets[:, :1], offsets), weights)


class Resamplings:
    """Reads values as resamplings, and caches them, as static arrays are slow to compute."""

    def __init__(self) -> None:
        self._known: dict[Value, Resampled] = {}

    def of(self, value: Value) -> Resampled | None:
        """Returns the value as a resampling, or None if it is none or it reorders the axes."""
        own = self._follow(value)
        order = [axis for axis, size in zip(own.axes, value.shape, strict=True) if size != 1]
        return own if any(own.samples) and order == sorted(order) else None

    def _follow(self, value: Value) -> Resampled:
        if value not in self._known:
            rank, node = len(value.shape), value.node
            self._known[value] = Resampled(value, tuple(range(rank)), (None,) * rank)
            with contextlib.suppress(NoMatch):
                if node and (read := _reading(node)):
                    self._known[value] = read(self, node, value)
        return self._known[value]

    def _moved(self, node: Node, value: Value) -> Resampled:
        x = node.passes or node.inputs[0]
        is_copy = node.passes and node.name != "transpose"
        move: Move | None = None if is_copy else node.moves[node.outputs.index(value)]
        if not move and x.shape == value.shape:
            return self._follow(x)
        if not move or move.repeats:
            return self._repeated(value)
        require(move.shape == value.shape and set(move.axes) == set(range(len(x.shape))))
        own = self._follow(x)
        for axis, start, count, step in move.cuts:
            require(isinstance(start, int | np.integer) and isinstance(count, int | np.integer))
            own = own.then(axis, Samples.taking(start + step * np.arange(count)))
        for axis in move.flips:
            own = own.then(axis, Samples.taking(np.arange(len(own.along(own.axes[axis])))[::-1]))
        return own.transposed([axis for axis in move.axes if axis is not None])

    def _repeated(self, value: Value) -> Resampled:
        """Reads a repeat: a broadcast along a new axis that a reshape merges with its neighbour."""
        dimensions = [new_axes(size) for size in value.shape]
        origin = View(value, atoms(*dimensions)).origin(transposes=False)
        kept = [[a if a in origin.axes else None for a in atoms(own)] for own in dimensions]
        sizes = [[a.size if a else 1 for a in own] for own in kept]
        require(origin.value is not value)
        require(origin.value.shape == tuple(math.prod(own) for own in sizes))
        own = self._follow(origin.value)
        for axis, (every, given) in enumerate(zip(dimensions, sizes, strict=True)):
            if (wanted := [atom.size for atom in atoms(every)]) != given:
                require(all(isinstance(size, int) for size in wanted))
                taken = np.broadcast_to(np.arange(math.prod(given)).reshape(given), wanted)
                own = own.then(axis, Samples.taking(taken.ravel()))
        return own

    def _padded(self, node: Node, value: Value) -> Resampled:
        (x, fill), own = node.inputs, self._follow(node.inputs[0])
        require(fill.scalar is not None and x.size != 0)
        for axis, (before, after, between) in enumerate(node.params["padding_config"]):
            if before or after or between:
                require(isinstance(value.shape[axis], int))
                at, rest = np.divmod(np.arange(value.shape[axis]) - before, between + 1)
                taken = np.where((rest == 0) & (at >= 0) & (at < x.shape[axis]), at, PADDING)
                own = own.then(axis, Samples.taking(taken), float(fill.scalar))
        return own

    def _gathered(self, node: Node, value: Value) -> Resampled:
        (x, indices), numbers = node.inputs, node.params["dimension_numbers"]
        require(indices.is_static and indices.shape[1:] == (1,))
        (axis,) = numbers.start_index_map
        others = tuple(own for own in range(len(x.shape)) if own != axis)
        require(numbers.collapsed_slice_dims == (axis,) and numbers.offset_dims == others)
        require(axis < len(others) and all(x.shape[own] == value.shape[own] for own in others))
        taken = static_array(indices)[:, 0]
        require(isinstance(x.shape[axis], int) and ((taken >= 0) & (taken < x.shape[axis])).all())
        return self._follow(x).then(axis, Samples.taking(taken))

    def _multiplied(self, node: Node, value: Value) -> Resampled:
        contracted, (batch, _) = node.params["dimension_numbers"]
        side = int(node.inputs[1].is_static)
        matrix, x = node.inputs[side], node.inputs[1 - side]
        pairs = sorted(zip(contracted[side], contracted[1 - side], strict=True))
        require(pairs and not batch and len(matrix.shape) == 2 * len(pairs))
        require(value.dtype in FLOATS and isinstance(matrix.size, int))
        own, axes = self._follow(x), [axis for _, axis in pairs]
        require(0 < matrix.size <= _LARGEST_MATRIX)
        require(all(own.axes[axis] != len(own.axes) - 1 for axis in axes))
        # To resize one pixel, JAX first multiplies the axes' matrices, which hold only ones.
        require(len(pairs) == 1 or all(x.shape[axis] == 1 for axis in axes))
        weights = static_array(matrix).astype(np.float32)
        require(len(pairs) == 1 or (weights == 1).all())
        free = (axis for axis in range(weights.ndim) if axis not in contracted[side])
        for (inner, axis), outer in zip(pairs, free, strict=True):
            alone = np.moveaxis(weights, (outer, inner), (-2, -1))[(0,) * (weights.ndim - 2)]
            own = own.then(axis, _sparse(alone))
        rest = [other for other in range(len(x.shape)) if other not in axes]
        return own.transposed([*rest, *axes] if side else [*axes, *rest])

    def _concatenated(self, node: Node, value: Value) -> Resampled:
        require(value.size != 0)
        first, *others = parts = [self._follow(own) for own in node.inputs if own.size != 0]
        axis = first.axes[node.params["dimension"]]
        require(axis != len(first.axes) - 1)

        def elsewhere(own: Resampled) -> Resampled:
            return own._replace(samples=(*own.samples[:axis], None, *own.samples[axis + 1 :]))

        require(all(elsewhere(own) == elsewhere(first) for own in others))
        each = [own.along(axis) for own in parts]
        require(len({own.taps for own in each}) == 1)
        whole = Samples(np.vstack([s.offsets for s in each]), np.vstack([s.weights for s in each]))
        return first._replace(samples=(*first.samples[:axis], whole, *first.samples[axis + 1 :]))


def _reading(node: Node) -> Callable[[Resamplings, Node, Value], Resampled] | None:
    if node.passes or is_idle_cast(node) or (node.moves and node.name not in _NOT_MOVES):
        return Resamplings._moved
    if node.name == "dot_general":
        return Resamplings._multiplied if any(own.is_static for own in node.inputs) else None
    return {
        "pad": Resamplings._padded,
        "gather": Resamplings._gathered,
        "concatenate": Resamplings._concatenated,
    }.get(node.name)


def may_resample(node: Node) -> bool:
    """Whether a program might compute the node's result for itself, when a later step reads it."""
    return _reading(node) is not None
