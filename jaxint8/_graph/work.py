"""Counts the multiply-adds that a program does outside our operations."""

import math
from typing import Any

from jaxint8._graph.bodies import bodies


def multiply_adds(jaxpr: Any) -> int:
    """A `while_loop` counts once, as its length is unknown."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if "jaxint8." in str(equation.source_info.name_stack):
            continue
        if name == "dot_general":
            left = equation.invars[0].aval.shape
            depth = math.prod(left[axis] for axis in params["dimension_numbers"][0][0])
            total += equation.outvars[0].aval.size * depth
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            features = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += equation.outvars[0].aval.size * kernel.size // max(features, 1)
        else:
            inner = max((multiply_adds(body) for body, _ in bodies(equation)), default=0)
            total += inner * (params["length"] if name == "scan" else 1)
    return total
