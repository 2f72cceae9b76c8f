"""Arrays whose transposes have been put off, and are computed only if something needs them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxint8._graph.axes import Move, inverse, ranks
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array


class Pending:
    """A lazy `base.transpose(order)`."""

    def __init__(self, base: Array, order: Sequence[int]) -> None:
        self.base, self.order = base, list(order)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.base.shape[axis] for axis in self.order)

    @functools.cached_property
    def array(self) -> Array:
        in_order = self.order == sorted(self.order)
        return self.base if in_order else self.base.transpose(self.order)


class Merged(NamedTuple):
    """A pending transpose, after which each of the `groups` of its axes becomes one axis."""

    split: Pending
    groups: list[range]
    shape: tuple[Any, ...]


def computed(x: Any) -> Array:
    if isinstance(x, Merged):
        return x.split.array.reshape(x.shape)
    return x.array if isinstance(x, Pending) else x


def transpose(x: Any, order: Sequence[int]) -> Pending:
    if isinstance(x, Pending):
        return Pending(x.base, [x.order[axis] for axis in order])
    return Pending(jnp.asarray(computed(x)), order)


def placed(x: Pending, move: Move) -> Pending:
    """Applies a move lazily. New size-1 axes go first in the base, to keep features last."""
    order = move.placed(x.order)
    if None not in order and len(order) == len(x.order):
        return Pending(x.base, order)
    kept = [axis for axis, size in zip(order, move.shape, strict=True) if size != 1]
    units = len(order) - len(kept)
    base = x.base.reshape((1,) * units + tuple(size for size in x.base.shape if size != 1))
    places = iter(range(units)), iter(units + rank for rank in ranks(kept))
    return Pending(base, [next(places[size != 1]) for size in move.shape])


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    """Reshapes lazily by splitting the base's axes. Raises `NoMatch` if no split gives `shape`."""
    x = x.split if isinstance(x, Merged) else x
    if not isinstance(x, Pending):
        return jnp.reshape(x, shape)
    require(isinstance(x.base.size, int) and x.base.size > 0)
    view = Strided.whole(x.base.shape).transposed(x.order).reshaped(shape)
    axes = [runs or ((1, x.base.size),) for runs in view.axes]  # Axes of one go first.
    sizes, strides = ([run[part] for runs in axes for run in runs] for part in range(2))
    stored = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
    split = Pending(x.base.reshape([sizes[axis] for axis in stored]), inverse(stored))
    ends = itertools.accumulate(map(len, axes), initial=0)
    groups = list(itertools.starmap(range, itertools.pairwise(ends)))
    return split if len(sizes) == len(shape) else Merged(split, groups, tuple(shape))
