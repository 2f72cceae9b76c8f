"""Follows the axes of a computation through reshapes, transposes and broadcasts.

A layout lists the axes that an array varies along, outermost first. A reshape leaves it alone, and
may split an axis into parts.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxint8._graph.graph import Node, Value
from jaxint8._numerics.arrays import Array


class NoMatch(Exception):
    """The graph is not what a rule is looking for. Its argument may say why, for the report."""


def require(condition: object, *reason: str) -> None:
    if not condition:
        raise NoMatch(*reason)


class Axis:
    def __init__(self, size: Any) -> None:
        self.size = size
        self.parts: tuple[Axis, ...] = ()


AxisLayout = Sequence[Axis]


def new_axes(*sizes: Any) -> list[Axis]:
    require(all(size != 0 for size in sizes))
    return [Axis(size) for size in sizes if size != 1]


def atoms(*layouts: Iterable[Axis]) -> list[Axis]:
    """Joins the layouts, replacing each axis that has been split with its parts."""
    axes = itertools.chain(*layouts)
    return [atom for axis in axes for atom in (atoms(axis.parts) if axis.parts else (axis,))]


def dimensions(layout: AxisLayout, shape: Sequence[Any]) -> list[list[Axis]]:
    """Returns the axes that make up each dimension of `shape`, splitting axes as needed."""
    pending, found = atoms(layout)[::-1], []
    for size in shape:
        found.append(own := list[Axis]())
        while size != 1:
            require(pending and size != 0)
            axis = pending.pop()
            if size % axis.size != 0:
                require(axis.size % size == 0)
                axis.parts = Axis(size), Axis(axis.size // size)
                pending.append(axis.parts[1])
                axis = axis.parts[0]
            own.append(axis)
            size //= axis.size
    require(not pending)
    return found


class View(NamedTuple):
    value: Value
    layout: AxisLayout

    @property
    def axes(self) -> list[Axis]:
        return atoms(self.layout)

    @property
    def dimensions(self) -> list[list[Axis]]:
        return dimensions(self.layout, self.value.shape)

    def operands(self) -> list["View"]:
        """Returns views of the operands of the element-wise node that made this value."""
        assert self.value.node
        own = self.dimensions
        return [
            View(v, atoms(*(axes for axes, size in zip(own, v.shape, strict=False) if size != 1)))
            for v in self.value.node.inputs
        ]

    def origin(
        self, transposes: bool = True, broadcasts: bool = True, until: Value | None = None
    ) -> "View":
        """Returns the earliest array that holds these elements, stopping at `until` if given."""
        view = View(self.value.source, self.layout)
        node = view.value.node
        move = node.move if node and view.value is not until else None
        if not (node and move) or move.reorders > transposes or move.repeats > broadcasts:
            return view
        try:
            own = dict(zip(move.axes, dimensions(view.layout, move.shape), strict=True))
        except NoMatch:
            return view
        kept = atoms(*(own.get(axis, ()) for axis in range(len(node.inputs[0].shape))))
        return View(node.inputs[0], kept).origin(transposes, broadcasts, until)

    def unrepeated(self) -> "View":
        """Returns the origin, looking through transposes only if a broadcast lies behind them."""
        near, far = self.origin(transposes=False), self.origin()
        return far if len(far.axes) < len(near.axes) else near

    def onward(self) -> "View":
        """Follows the value forward through reshapes and transposes that are its only user."""
        if len(self.value.users) == 1:
            (user,) = self.value.users
            if user.passes is self.value:
                return View(user.outputs[0], self.layout).onward()
            if user.move and not user.move.repeats and user.inputs[0] is self.value:
                try:
                    own = self.dimensions
                except NoMatch:
                    return self
                moved = atoms(*user.move.placed(own, ()))
                return View(user.outputs[0], moved).onward()
        return self


def is_view(node: Node) -> bool:
    return bool(node.passes or (node.move and node.move.repeats))


def arranged(array: Array, layout: AxisLayout, wanted: AxisLayout) -> Array:
    """Rearranges `array` to a dimension per `wanted` axis, repeating new ones, dropping others."""
    own, axes = atoms(layout), atoms(wanted)
    array = jnp.reshape(array, [axis.size for axis in own])
    if not set(own) <= set(axes):
        array = array[tuple(slice(None) if axis in axes else 0 for axis in own)]
        own = [axis for axis in own if axis in axes]
    array = array.transpose([own.index(axis) for axis in axes if axis in own])
    array = array.reshape([axis.size if axis in own else 1 for axis in axes])
    return jnp.broadcast_to(array, [axis.size for axis in axes])
