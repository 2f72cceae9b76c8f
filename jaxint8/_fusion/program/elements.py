"""Reads an element-wise node as steps of the table in jaxint8/_program/ops.py."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from jaxint8._graph.casts import FLOATS
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.identities import has_numbers
from jaxint8._program.ops import OP_OF_PRIMITIVE
from jaxint8._program.program import Buffer, constant

Emit = Callable[..., Buffer]  # Takes an operation's name and its operands.
_SPELLED_OUT = (
    "activation",
    "convert_element_type",
    "neg",
    "square",
    "integer_pow",
    "clamp",
    "round",
)
_HIGHEST_MULTIPLIED, _LARGEST_EXACT = 16, 2**24


def fits_float32(value: Value) -> bool:
    """Whether a program can hold it in float32: floats, booleans, and integers made from those.

    An example is `where(x, 1, -1)`. Apart from small constants, other integers are left to XLA.
    """
    if not has_numbers(value) or value.dtype.kind not in "iu":
        return has_numbers(value) and value.dtype in (*FLOATS, np.bool_)
    if value.scalar is not None:
        return abs(int(value.scalar)) <= _LARGEST_EXACT
    if value.node and value.node.move:
        return fits_float32(value.node.inputs[0])
    node = value.made_by("select_n", "convert_element_type")
    return bool(node and node.inputs[0].dtype == np.bool_ and all(map(fits_float32, node.inputs)))


def is_element_wise(node: Node) -> bool:
    if node.name not in (*OP_OF_PRIMITIVE, *_SPELLED_OUT) or len(node.inputs) > 3:
        return False
    values = (*node.outputs, *(own for own in node.inputs if own.scalar is None))
    is_choice_of_two = len(node.inputs) == 3 and node.inputs[0].dtype == np.bool_
    return all(map(fits_float32, values)) and (node.name != "select_n" or is_choice_of_two)


def _power(x: Buffer, power: int, emit: Emit) -> Buffer:
    if power < 0:
        return emit("div", constant(1), _power(x, -power, emit))
    if power < 2:
        return x if power else constant(1)
    half = _power(x, power // 2, emit)
    square = emit("mul", half, half)
    return emit("mul", square, x) if power % 2 else square


def element_steps(node: Node, operands: Sequence[Buffer], emit: Emit) -> Buffer:
    name, x, dtype = node.name, operands[0], node.outputs[0].dtype
    power = {"square": 2, "integer_pow": node.params.get("y"), "pow": operands[-1].constant}.get(
        name
    )
    if power is not None and (
        name != "pow" or (power % 1 == 0 and abs(power) <= _HIGHEST_MULTIPLIED)
    ):
        return emit("copy", _power(x, int(power), emit))
    if power in (0.5, -0.5):
        return emit("sqrt" if power == 0.5 else "rsqrt", x)
    if name == "convert_element_type":
        if dtype == np.bool_:
            return emit("ne", x, constant(0))
        return emit(f"as_{dtype.name}" if dtype in FLOATS[1:] else "copy", x)
    if name == "neg":
        return emit("mul", x, constant(-1))
    if name == "clamp":
        return emit("min", emit("max", operands[1], x), operands[2])
    if name == "round":
        to_even = node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return emit("round" if to_even else "round_away", x)
    return emit(node.params["name"] if name == "activation" else OP_OF_PRIMITIVE[name], *operands)
