"""Finds the equations that give a known number or a copy, so that rules can see past them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxint8._graph.axes import PLACEMENTS, is_array, moves_of
from jaxint8._numerics.arrays import is_traced


def _case(which: Any, *cases: Any) -> Any:
    return cases[min(max(int(which), 0), len(cases) - 1)]


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "convert_element_type": lambda x: x,
    "select_n": _case,
}


def has_numbers(value: Any) -> bool:
    """Whether the value is an array with a NumPy dtype, unlike an array of PRNG keys."""
    return is_array(value) and isinstance(value.dtype, np.dtype)


def as_scalar(value: Any) -> Any:
    is_known = value.constant is not None and not is_traced(value.constant)
    is_number = is_known and has_numbers(value) and value.shape == ()
    return np.asarray(value.constant, value.dtype)[()] if is_number else None


@np.errstate(all="ignore")
def evaluate(node: Any, numbers: Sequence[Any]) -> Any:
    """Returns an element-wise node's result on these numbers, or None if that is not known."""
    if any(number is None for number in numbers) or not has_numbers(node.outputs[0]):
        return None
    name, dtype = node.name, node.outputs[0].dtype
    if name not in _ARITHMETIC or (name in ("div", "pow") and dtype.kind in "iu"):
        return None
    exact = np.asarray(_ARITHMETIC[name](*numbers))
    if exact.dtype.kind == "c" and dtype.kind != "c":
        return None
    result = exact.astype(dtype)[()]
    # XLA saturates a float that no integer holds, and NumPy does not.
    return None if dtype.kind in "iu" and not abs(float(result) - float(exact)) < 1 else result


def _passed(node: Any) -> Any:
    inputs, move = node.inputs, node.move
    if node.name == "select_n" and inputs[0].scalar is not None:
        return _case(inputs[0].scalar, *inputs[1:])
    if node.name == "max" and (rest := [v for v in inputs if v.scalar != -np.inf]) != inputs:
        return rest[0] if rest else None
    if node.name == "concatenate" and len(parts := [v for v in inputs if v.size != 0]) == 1:
        return parts[0]
    if node.name == "sub" and inputs[1].scalar == 0:
        return inputs[0]
    return inputs[0] if move and not (move.reorders or move.repeats) else None


def annotate(node: Any) -> None:
    """Sets the node's `moves`, `move` and `passes` and what is known of its outputs."""
    node.moves = moves_of(node)
    is_pure = not node.has_effects and (node.inputs or node.name == "iota")
    for output in node.outputs if is_pure else ():
        output.is_static = all(value.is_static for value in node.inputs)
    values = (*node.inputs, *node.outputs)
    if len(node.outputs) != 1 or not node.inputs or not all(map(is_array, values)):
        return
    (output,), first = node.outputs, node.inputs[0]
    for move in node.moves if node.name not in PLACEMENTS else ():
        node.move = move if first.dtype == output.dtype and not (move.cuts or move.flips) else None
    passed = _passed(node)
    if passed and passed.dtype == output.dtype and passed.size == output.size:
        node.passes, output.scalar = passed, passed.scalar
    elif node.moves and node.name not in (*PLACEMENTS, "convert_element_type"):
        output.scalar = first.scalar
    else:
        output.scalar = evaluate(node, [value.scalar for value in node.inputs])
