"""The pieces of a softmax, for the rules that look for one."""

from jaxint8._graph.casts import origin_through_casts, uncast
from jaxint8._graph.graph import Node
from jaxint8._graph.views import Axis, NoMatch, View, atoms, dimensions, require


def node_of(view: View, *names: str) -> Node:
    if node := view.value.made_by(*names):
        return node
    raise NoMatch


def reduced_axes(result: View, name: str, whole: View) -> list[Axis]:
    """The axes along which `result` reduces `whole`, and is then repeated."""
    result = origin_through_casts(result)  # A half-precision sum is taken in float32.
    node = node_of(result, name)
    # `vmap` may transpose an array for one of its uses and not for another.
    whole = origin_through_casts(whole, broadcasts=False, until=uncast(node.inputs[0]))
    require(uncast(node.inputs[0]) is whole.value)
    own = list(enumerate(dimensions(whole.layout, node.inputs[0].shape)))
    require(atoms(*(axes for at, axes in own if at not in node.params["axes"])) == result.axes)
    return atoms(*(axes for at, axes in own if at in node.params["axes"]))


def _without_finite_guard(maximum: View) -> View:
    """`logsumexp` shifts by zero where the maximum is not finite."""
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


def softmax_input(weights: View) -> tuple[View, list[Axis]]:
    """Reads `softmax(x)` as x and its axes."""
    node_of(weights, "div")
    powers, total = weights.operands()
    node_of(powers := powers.origin(False, False), "exp")
    x, axes = unshifted(powers.operands()[0])
    require(
        powers.axes == weights.axes and reduced_axes(total, "reduce_sum", powers) == atoms(axes)
    )
    return x, axes
