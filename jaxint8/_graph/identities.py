"""Finds the equations that give a known number or a copy, so that rules can see past them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxint8._numerics.arrays import is_traced

_COPIES = ("copy", "stop_gradient", "name", "pvary", "squeeze", "expand_dims")
_RESHAPES_IF_NO_SMALLER = ("broadcast_in_dim", "slice", "dynamic_slice")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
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
    "select_n": lambda which, *cases: cases[int(which)],
}


def as_scalar(constant: Any, aval: Any) -> Any:
    is_number = isinstance(getattr(aval, "dtype", None), np.dtype) and aval.shape == ()
    is_known = constant is not None and not is_traced(constant)
    return np.asarray(constant, aval.dtype)[()] if is_number and is_known else None


@np.errstate(all="ignore")
def evaluate(node: Any, numbers: Sequence[Any]) -> Any:
    """An element-wise node's result on these numbers, or None if that is not known."""
    dtype = node.outputs[0].dtype
    if any(number is None for number in numbers) or not isinstance(dtype, np.dtype):
        return None
    if node.name == "div" and dtype.kind not in "iu":
        return dtype.type(numbers[0] / numbers[1])
    if node.name in _ARITHMETIC:
        return np.asarray(_ARITHMETIC[node.name](*numbers)).astype(dtype)[()]
    return None


def _keeps_order(node: Any) -> bool:
    """For a node whose first input is as large as its output."""
    name, params, first = node.name, node.params, node.inputs[0]
    if name == "transpose":
        moved = [axis for axis in params["permutation"] if first.shape[axis] != 1]
        return moved == sorted(moved)
    if name == "gather":  # As `take(x, 0)` along an axis of one.
        return node.inputs[1].scalar == 0 and tuple(params["slice_sizes"]) == first.shape
    if name == "reshape":
        return params["dimensions"] is None
    return name in (*_COPIES, *_RESHAPES_IF_NO_SMALLER, "convert_element_type")


def _passed(node: Any) -> Any:
    inputs = node.inputs
    if node.name == "select_n" and inputs[0].scalar is not None:
        return inputs[1 + int(inputs[0].scalar)]
    if node.name == "max" and (rest := [v for v in inputs if v.scalar != -np.inf]) != inputs:
        return rest[0] if rest else None
    if node.name == "sub" and inputs[1].scalar == 0:
        return inputs[0]
    return inputs[0] if _keeps_order(node) else None


def annotate(node: Any) -> None:
    """Sets the node's `passes` and its output's `scalar`, where they apply."""
    values = (*node.inputs, *node.outputs)
    if (
        len(node.outputs) != 1
        or not node.inputs
        or not all(hasattr(v.aval, "dtype") for v in values)
    ):
        return
    (output,), passed = node.outputs, _passed(node)
    if passed and passed.dtype == output.dtype and passed.size == output.size:
        node.passes, output.scalar = passed, passed.scalar
    elif node.name in ("broadcast_in_dim", "transpose"):
        output.scalar = node.inputs[0].scalar
    else:
        output.scalar = evaluate(node, [value.scalar for value in node.inputs])
