"""Reads positions such as `start + arange(n)` as formulas that the handler evaluates itself.

XLA would run a kernel for each, and a mask over all the slots would take longer with the capacity.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxint8._fusion.attention_operands import Axes, Tensor, as_int32, listed
from jaxint8._fusion.masks import varying_axes
from jaxint8._graph.views import Axis, AxisLayout, NoMatch, View, atoms, require

_DEEPEST = 8


def _wrapped(number: int) -> int:
    return (int(number) + 2**31) % 2**32 - 2**31


def steps_along(layout: AxisLayout, step: int) -> dict[Axis, int]:
    """Returns each axis's stride in a row-major count over `layout` that goes up by `step`."""
    steps = {}
    for axis in reversed(atoms(layout)):
        steps[axis], step = step, step * axis.size
    return steps


class Positions(NamedTuple):
    """Int32 positions: `factor * stored + constant`, plus a step per index along some axes."""

    stored: View | None = None
    factor: int = 1
    constant: int = 0
    counts: tuple[tuple[AxisLayout, int], ...] = ()

    @property
    def steps(self) -> dict[Axis, int]:
        found: dict[Axis, int] = {}
        for layout, step in self.counts:
            found |= {a: found.get(a, 0) + own for a, own in steps_along(layout, step).items()}
        return {axis: step for axis, step in found.items() if step}

    @property
    def axes(self) -> list[Axis]:
        stored = varying_axes(self.stored) if self.stored else []
        return [*stored, *self.steps]

    def times(self, number: int) -> "Positions":
        counts = tuple((layout, step * number) for layout, step in self.counts)
        return Positions(self.stored, self.factor * number, self.constant * number, counts)

    def plus(self, other: "Positions") -> "Positions":
        require(not (self.stored and other.stored))
        sums = {"constant": self.constant + other.constant, "counts": self.counts + other.counts}
        return (self if self.stored else other)._replace(**sums)  # type: ignore[arg-type]

    def along(self, axes: Iterable[Axis]) -> "Positions":
        """Returns only the part of the positions that counts along these axes."""
        steps = self.steps
        return Positions(counts=tuple(([axis], steps[axis]) for axis in axes if axis in steps))

    def fields(self, axes: Axes) -> list[int | Tensor]:
        """Returns the fields that the handler's `Counted` reads, or raises `NoMatch`."""
        steps, pairs = self.steps, []
        for number in axes.numbers(list(steps)):
            run = axes.runs[number]
            step = steps.get(run[-1], 0)
            # A device would count its rows from zero.
            require(number != axes.lead and steps_along(run, step).items() <= steps.items())
            pairs.append((number, _wrapped(step)))
        factor = _wrapped(self.factor) if self.stored else 0
        numbers = [_wrapped(self.constant), *listed(pairs), factor]
        if not (self.stored and factor):
            return [*numbers]
        if (varying := varying_axes(self.stored)) != self.stored.axes:
            return [*numbers, axes.copied(self.stored, as_int32, varying)]
        return [*numbers, axes.typed(self.stored, np.int32, as_int32)]


def _counted(view: View, depth: int) -> Positions:
    value = view.value
    require(value.dtype == np.int32 and isinstance(value.size, int) and depth)
    node = value.made_by("iota", "add", "sub", "mul", "neg")
    if not node:
        raise NoMatch
    if node.name == "iota":
        return Positions(counts=((view.dimensions[node.params["dimension"]], 1),))
    first, *rest = (positions_of(own, depth - 1) for own in view.operands())
    if node.name == "neg":
        return first.times(-1)
    if node.name != "mul":
        return first.plus(rest[0].times(1 if node.name == "add" else -1))
    number, other = (rest[0], first) if first.stored or first.counts else (first, rest[0])
    require(not (number.stored or number.counts))
    return other.times(number.constant)


def positions_of(view: View, depth: int = _DEEPEST) -> Positions:
    """Reads an integer array as `Positions`. Values beyond int32 saturate."""
    view = view.origin()
    if view.value.scalar is not None:
        return Positions(constant=min(max(int(view.value.scalar), -(2**31)), 2**31 - 1))
    with contextlib.suppress(NoMatch):
        return _counted(view, depth)
    return Positions(view)
