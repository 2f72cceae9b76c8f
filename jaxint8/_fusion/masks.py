"""Reads an attention mask as conditions that must all hold.

A comparison of a query's number with a key's stays a pair of vectors, so a causal, sliding, length
or segment mask is never built. Anything else is read as an array of booleans.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._fusion.steps import same
from jaxint8._graph.identities import evaluate, has_numbers
from jaxint8._graph.views import Axis, NoMatch, View

# The bits of `Relations` in xla_ffi/operators/attention.h.
_LESS, _EQUAL, _GREATER = 1, 2, 4
_RELATIONS = {"lt": 1, "le": 3, "eq": 2, "ne": 5, "ge": 6, "gt": 4}
_DEEPEST = 12


class Truth(NamedTuple):
    """A condition that the array is nonzero, or that it is zero if `wanted` is false."""

    view: View
    wanted: bool


class Relation(NamedTuple):
    left: View
    right: View
    relations: int
    whole: Truth  # To fall back on, if neither side is the queries' alone.

    def mirrored(self) -> "Relation":
        less, greater = self.relations & _LESS, self.relations & _GREATER
        relations = self.relations & _EQUAL | (_GREATER if less else 0) | (_LESS if greater else 0)
        return Relation(self.right, self.left, relations, self.whole)


class TwoValued(NamedTuple):
    condition: View  # A boolean array.
    when_false: Any
    when_true: Any


def two_valued(view: View, depth: int = _DEEPEST) -> TwoValued | None:
    """Reads an array as a function of one array of booleans, such as `(1 - mask) * -1e9`."""
    view = view.origin()
    node = view.value.node
    unknown = [value for value in node.inputs if value.scalar is None] if node else []
    if node and len(unknown) == 1 and len(node.outputs) == 1 and has_numbers(unknown[0]) and depth:

        def result(number: Any) -> Any:
            return evaluate(node, [number if v.scalar is None else v.scalar for v in node.inputs])

        if result(np.zeros((), unknown[0].dtype)) is not None:
            inner = two_valued(view.operands()[node.inputs.index(unknown[0])], depth - 1)
            if inner:
                return TwoValued(inner.condition, result(inner.when_false), result(inner.when_true))
    return TwoValued(view, np.False_, np.True_) if view.value.dtype == np.bool_ else None


def is_zero_or_one(view: View) -> bool:
    if (known := two_valued(view)) is not None:
        return {float(known.when_false), float(known.when_true)} <= {0, 1}
    view = view.origin()
    return bool(view.value.made_by("mul")) and all(map(is_zero_or_one, view.operands()))


def conditions(view: View, wanted: bool = True) -> Iterator[Truth | Relation]:
    """Yields conditions that all hold just where the array is nonzero (zero, if not `wanted`)."""
    view = view.origin()
    known = two_valued(view)
    if known and bool(known.when_false) != bool(known.when_true):
        view, wanted = known.condition, wanted == bool(known.when_true)
    node, is_boolean = view.value.node, view.value.dtype == np.bool_
    name = node.name if node else None
    if view.value.scalar is not None and bool(view.value.scalar) == wanted:
        return
    if name not in ("and", "or", "mul", "select_n", "convert_element_type", *_RELATIONS):
        yield Truth(view, wanted)
        return
    try:
        first, *rest = operands = view.operands()
    except NoMatch:
        yield Truth(view, wanted)
        return
    if is_boolean and name == ("and" if wanted else "or"):
        parts = [(operand, wanted) for operand in operands]
    elif wanted and name == "mul" and is_zero_or_one(view):
        parts = [(operand, True) for operand in operands]
    elif wanted and name == "select_n" and len(rest) == 2 and rest[0].value.scalar == 0:
        parts = [(first, True), (rest[1], True)]
    elif is_boolean and name == "convert_element_type":
        parts = [(first, wanted)]
    elif name in ("ne", "eq") and rest[0].value.scalar == 0:
        parts = [(first, wanted == (name == "ne"))]
    elif (
        name in _RELATIONS and has_numbers(first.value) and np.can_cast(first.value.dtype, np.int32)
    ):
        relations = _RELATIONS[name] if wanted else 7 - _RELATIONS[name]
        yield Relation(first.origin(), rest[0].origin(), relations, Truth(view, wanted))
        return
    else:
        yield Truth(view, wanted)
        return
    for part in parts:
        yield from conditions(*part)


def as_truth(condition: Truth | Relation) -> Truth:
    return condition.whole if isinstance(condition, Relation) else condition


def are_among(some: Iterable[Truth | Relation], others: Sequence[Truth | Relation]) -> bool:
    return all(
        any(wanted == own.wanted and same(view, own.view) for own in map(as_truth, others))
        for view, wanted in map(as_truth, some)
    )


def varying_axes(view: View, depth: int = _DEEPEST) -> list[Axis]:
    """Returns the axes that the values vary along. A matrix made by `iota` varies along one."""
    view = view.origin()
    varying = set(view.axes)
    try:
        if node := view.value.made_by("iota"):
            varying = set(view.dimensions[node.params["dimension"]])
        elif depth and view.value.made_by("add", "sub", "mul", "convert_element_type"):
            varying = {a for operand in view.operands() for a in varying_axes(operand, depth - 1)}
    except NoMatch:
        return view.axes
    varying = set(View(view.value, list(varying)).axes)
    return [axis for axis in view.axes if axis in varying]
