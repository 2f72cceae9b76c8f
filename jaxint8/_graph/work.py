"""Counts the multiply-adds that a program does outside our operations."""

import math
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn

from jaxint8._graph.bodies import all_equations, bodies, shape_of, size_of


def own_multiply_adds(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        left = shape_of(equation.invars[0])
        depth = math.prod(left[axis] for axis in params["dimension_numbers"][0][0])
        return size_of(equation.outvars[0]) * depth
    if name == "ragged_dot_general":
        numbers, (rows, weights, *_) = params["ragged_dot_dimension_numbers"], equation.invars
        (_, summed), (_, batch) = numbers.dot_dimension_numbers
        shared = (*summed, *batch, *numbers.rhs_group_dimensions)
        columns = (size for axis, size in enumerate(shape_of(weights)) if axis not in shared)
        return size_of(rows) * math.prod(columns)
    if name == "conv_general_dilated":
        kernel = equation.invars[1]
        features = shape_of(kernel)[params["dimension_numbers"].rhs_spec[0]]
        return size_of(equation.outvars[0]) * size_of(kernel) // max(features, 1)
    return 0


def multiply_adds(jaxpr: Jaxpr) -> int:
    """Counts a jaxpr's multiply-adds. A `while_loop` counts once, as its length is unknown."""
    total = 0
    for equation in jaxpr.eqns:
        inner = max((multiply_adds(body) for body, _ in bodies(equation)), default=0)
        total += own_multiply_adds(equation) + inner * equation.params.get("length", 1)
    return total


def repeated_equations(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Yields each equation, with the number of times that the scans around it run it."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        for body, _ in bodies(equation):
            yield from repeated_equations(body, repeats * equation.params.get("length", 1))


def optional_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations in a branch or a `while_loop`, which a run may never reach."""
    for equation in jaxpr.eqns:
        is_optional = equation.primitive.name in ("cond", "while")
        for body, _ in bodies(equation):
            yield from all_equations(body) if is_optional else optional_equations(body)
