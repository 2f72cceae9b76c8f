"""Reads an element-wise node as steps of the table in jaxint8/_program/ops.py."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from jaxint8._graph.casts import FLOATS
from jaxint8._graph.graph import Node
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
_HIGHEST_MULTIPLIED = 16


def is_element_wise(node: Node) -> bool:
    """Integers are left to XLA, since float32 does not hold them all."""
    if node.name not in (*OP_OF_PRIMITIVE, *_SPELLED_OUT) or len(node.inputs) > 3:
        return False
    values = (*node.outputs, *(own for own in node.inputs if own.scalar is None))
    is_plain = all(has_numbers(own) and own.dtype in (*FLOATS, np.bool_) for own in values)
    return is_plain and not (node.name == "select_n" and len(node.inputs) != 3)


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
        return emit("copy" if dtype == np.float32 else f"as_{dtype.name}", x)
    if name == "neg":
        return emit("mul", x, constant(-1))
    if name == "clamp":
        return emit("min", emit("max", operands[1], x), operands[2])
    if name == "round":
        to_even = node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return emit("round" if to_even else "round_away", x)
    return emit(node.params["name"] if name == "activation" else OP_OF_PRIMITIVE[name], *operands)
