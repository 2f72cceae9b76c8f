"""Reads the element-wise steps around a softmax, however they are spelled."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxint8._graph.axes import ELEMENT_WISE
from jaxint8._graph.casts import FLOATS, origin_through_casts
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.views import Axis, NoMatch, View, atoms, new_axes, require
from jaxint8._ops.operation import operation_p

_DEEPEST = 8
_MOST_VISITS = 100
_ODD_AXES = "its axes are merged or repeated in a way that the fused call cannot follow"


class Refusal(NoMatch):
    """Names the node that stopped a match, and gives the reason for the report."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node

    @staticmethod
    def of(node: Node, error: NoMatch) -> "Refusal":
        """Blames the node, unless the error already names one."""
        if isinstance(error, Refusal):
            return error
        return Refusal(node, error.args[0] if error.args else _ODD_AXES)


def node_of(view: View, *names: str) -> Node:
    if node := view.value.made_by(*names):
        return node
    raise NoMatch


def in_any_float(view: View) -> View:
    """Looks through casts between float types, since fused attention computes in float32."""
    view = view.origin(broadcasts=False)
    require(view.value.dtype in FLOATS, f"it works in {view.value.dtype}")
    node = view.value.made_by("convert_element_type")
    if node and node.inputs[0].dtype in FLOATS:
        return in_any_float(View(node.inputs[0], view.layout))
    return view


def is_product(node: Node) -> bool:
    """Whether it is a true matmul. `einsum` also emits `dot_general`s that sum over nothing."""
    return node.name == "dot_general" and bool(node.params["dimension_numbers"][0][0])


def maker_behind(value: Value, name: str) -> Node | None:
    """Returns the nearest `name` node that the value comes from, with no matmul in between."""
    pending, seen = collections.deque([value]), set[Node]()
    while pending and len(seen) < _MOST_VISITS:
        value = pending.popleft()
        if not (node := value.node) or node in seen or not node.equation:
            continue
        seen.add(node)
        if node.name == name and (name != "dot_general" or is_product(node)):
            return node
        if not is_product(node) and node.name not in (operation_p.name, "conv_general_dilated"):
            resizes = node.name in (
                "slice",
                "split",
                "concatenate",
                "pad",
                "gather",
                "dynamic_slice",
            )
            pending += [own for own in node.inputs if resizes or own.size == value.size]
    return None


def _reached(start: Node, onward: Callable[[Node], Iterable[Node]], positions: range) -> set[Node]:
    found, pending = set[Node](), [start]
    while pending:
        fresh = {node for node in onward(pending.pop()) if node.position in positions} - found
        pending += fresh
        found |= fresh
    return found


def followers(first: Node, last: Node) -> set[Node]:
    """Returns the nodes between `first` and `last` that depend on `first`."""
    positions = range(first.position, last.position)
    return _reached(first, lambda node: (n for out in node.outputs for n in out.users), positions)


def needed(first: Node, last: Node) -> set[Node]:
    """Returns the nodes, from `first` on, that `last` depends on."""
    positions = range(first.position, last.position)
    return _reached(last, lambda node: (own.node for own in node.inputs if own.node), positions)


def sides(result: View) -> tuple[list[View], list[Axis]]:
    """Returns the operands of the `dot_general` that made `result`, and its summed axes."""
    dot = node_of(result, "dot_general")
    (contracted, batch), own = dot.params["dimension_numbers"], result.dimensions
    free = iter(own[len(batch[0]) :])
    depth = [new_axes(dot.inputs[0].shape[at]) for at in contracted[0]]
    views = []
    for side, value in enumerate(dot.inputs):
        known = dict(zip(contracted[side], depth, strict=True))
        known |= zip(batch[side], own, strict=False)
        layout = [known[at] if at in known else next(free) for at in range(len(value.shape))]
        views.append(View(value, atoms(*layout)))
    return views, atoms(*depth)


class Scaling(NamedTuple):
    """`operand * factor`, or their quotient. The operand has all the axes of the result."""

    operand: View
    factor: View
    divides: bool

    @property
    def number(self) -> float | None:
        """What the operand is multiplied by, if that is known, finite and not zero."""
        number = self.factor.value.scalar
        if number is None or not 0 < abs(float(number)) < np.inf:
            return None
        return float(number) ** (-1 if self.divides else 1)


def scalings(view: View) -> Iterator[Scaling]:
    """Yields each way to read the view as one array scaled by another."""
    node = view.value.made_by("mul", "div", "dot_general")
    if node and not is_product(node):
        a, b = sides(view)[0] if node.name == "dot_general" else view.operands()
        for operand, factor in [(a, b)] if node.name == "div" else [(a, b), (b, a)]:
            if set(operand.axes) == set(view.axes):
                yield Scaling(operand, factor.origin(), node.name == "div")


class Choice(NamedTuple):
    """A masking: `kept` where the condition equals `wanted`, and `fill` elsewhere."""

    kept: View
    condition: View
    wanted: bool
    fill: View


def choices(view: View) -> Iterator[Choice]:
    """Yields each way to read the view as a masked array. `kept` has all the result's axes."""
    node = view.value.made_by("select_n")
    if node and len(node.inputs) == 3 and node.inputs[0].dtype == np.bool_:
        condition, *cases = view.operands()
        for wanted in (True, False):
            if cases[wanted].value.scalar is None:
                yield Choice(cases[wanted], condition, wanted, cases[not wanted].origin())


def same(a: View, b: View, depth: int = _DEEPEST) -> bool:
    """Whether two views hold the same elements, as one array or as the same work written twice."""
    a, b = origin_through_casts(a), origin_through_casts(b)
    x, y = a.value, b.value
    if x.scalar is not None and y.scalar is not None:
        return bool(x.scalar == y.scalar)
    if x is y or (x.constant is not None and x.constant is y.constant):
        return a.axes == b.axes
    if not (depth and x.node and y.node and (x.node.name, x.dtype) == (y.node.name, y.dtype)):
        return False
    if x.node.name == "iota":
        first, second = (v.dimensions[node_of(v, "iota").params["dimension"]] for v in (a, b))
        return atoms(first) == atoms(second)
    is_alike = x.node.params.get("y") == y.node.params.get("y")  # The exponent of `integer_pow`.
    if x.node.name not in (*ELEMENT_WISE, "and", "or", "not") or not is_alike:
        return False
    first_operands, second_operands = a.operands(), b.operands()
    pairs = zip(first_operands, second_operands, strict=False)
    return len(first_operands) == len(second_operands) and all(same(*p, depth - 1) for p in pairs)
