"""The pieces of a softmax, for the rules that look for one."""

import contextlib

import numpy as np

from jaxint8._fusion.steps import Scaling, choices, node_of, same
from jaxint8._graph.casts import origin_through_casts, uncast
from jaxint8._graph.views import Axis, AxisLayout, NoMatch, View, atoms, dimensions, require


def _reduction(result: View, name: str, whole: View) -> tuple[View, list[Axis]]:
    """Returns the array that `result` reduces, in the layout of `whole`, and the reduced axes."""
    result = origin_through_casts(result)  # A half-precision sum is taken in float32.
    node = node_of(result, name)
    # `vmap` may transpose an array for one of its uses and not for another.
    whole = origin_through_casts(whole, broadcasts=False, until=uncast(node.inputs[0]))
    require(node.inputs[0].size == whole.value.size)
    own = list(enumerate(dimensions(whole.layout, node.inputs[0].shape)))
    require(atoms(*(axes for at, axes in own if at not in node.params["axes"])) == result.axes)
    reduced = atoms(*(axes for at, axes in own if at in node.params["axes"]))
    return View(node.inputs[0], whole.layout), reduced


def reduced_axes(result: View, name: str, whole: View) -> list[Axis]:
    """Returns the axes along which `result` reduces `whole`, or raises `NoMatch`."""
    operand, axes = _reduction(result, name, whole)
    require(same(operand, whole))
    return axes


def _without_finite_guard(maximum: View) -> View:
    """Looks through the `where` by which `logsumexp` replaces a non-finite maximum with zero."""
    if not maximum.value.made_by("select_n"):
        return maximum
    test, otherwise, value = (operand.origin() for operand in maximum.operands())
    require(otherwise.value.scalar == 0)
    require(node_of(test, "is_finite").inputs[0].source is value.value)
    return value


def unshifted(shifted: View, guarded: bool = False) -> tuple[View, list[Axis]]:
    """Reads `x - max(x)` as x and the axes of the maximum."""
    node_of(shifted := shifted.origin(False, False), "sub")
    x, maximum = shifted.operands()
    require(x.axes == shifted.axes)
    maximum = _without_finite_guard(maximum.origin()) if guarded else maximum
    return x, reduced_axes(maximum, "reduce_max", x)


def without_shift(x: View, axes: AxisLayout) -> View:
    """Strips a subtraction of the maximum along `axes`, which does not change a softmax."""
    with contextlib.suppress(NoMatch):
        earlier, own = unshifted(origin_through_casts(x, broadcasts=False), guarded=True)
        return earlier if own == atoms(axes) else x
    return x


def _adds_only_zeros(summed: View, powers: View, x: View) -> bool:
    """Whether the sum skips only scores that were masked to -inf, as `softmax(where=)` does."""
    return any(
        (own.fill.value.scalar, mask.fill.value.scalar, own.wanted) == (0, -np.inf, mask.wanted)
        and same(own.kept, powers)
        and same(own.condition, mask.condition)
        for own in choices(origin_through_casts(summed))
        for mask in choices(origin_through_casts(x))
    )


def normalises(scaling: Scaling, powers: View, x: View, axes: list[Axis]) -> bool:
    """Whether it divides by the sum of `powers`, which are `exp(x - max(x))` along the axes."""
    total, divides = origin_through_casts(scaling.factor), scaling.divides
    node = total.value.made_by("div", "integer_pow")
    with contextlib.suppress(NoMatch):
        if node and (node.params.get("y") == -1 or node.inputs[0].scalar == 1):
            total, divides = total.operands()[-1], not divides
        summed, own = _reduction(total, "reduce_sum", powers)
        is_whole = same(summed, powers) or _adds_only_zeros(summed, powers, x)
        return divides and is_whole and own == atoms(axes)
    return False


def log_softmax_input(table: View) -> tuple[View, list[Axis], bool]:
    """Reads `log_softmax(x)` as x and its axes, and tells whether it is `x - logsumexp(x)`."""
    node_of(table := table.origin(False, False), "sub")
    x, total = table.operands()
    require(x.axes == table.axes)
    return logsumexp_input(total, x)


def logsumexp_input(total: View, x: View) -> tuple[View, list[Axis], bool]:
    """Checks that `total` is `logsumexp(x)`, which needs no shift if x is `y - max(y)`.

    Returns y or else x, the axes, and whether the total has a shift of its own.
    """
    total, shift = origin_through_casts(total), None
    if total.value.made_by("add"):
        a, b = (operand.origin() for operand in total.operands())
        total, shift = (a, b) if a.value.made_by("log") else (b, a)
    node_of(total, "log")
    total = total.operands()[0].origin()
    total = total.operands()[0].origin() if total.value.made_by("abs") else total
    powers, axes = _reduction(total, "reduce_sum", x)
    node_of(powers := origin_through_casts(powers, broadcasts=False), "exp")
    shifted = powers.operands()[0].origin(False, False)
    y, own = unshifted(shifted, guarded=True)
    require(own == atoms(axes) and same(shifted if shift is None else y, x))
    require(shift is None or same(shift, shifted.operands()[1]))
    return y, axes, shift is not None
