"""The programs inside an equation: those of `jit`, loops, branches and custom derivatives."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var


def opened(program: Any) -> Any:
    """Returns the jaxpr inside a closed jaxpr. Newer versions of JAX have one class for both."""
    return program if isinstance(program, Jaxpr) else getattr(program, "jaxpr", None)


def shape_of(atom: Any) -> tuple[int, ...]:
    """Returns the shape of a variable or literal, which must be an array and not a token."""
    return atom.aval.shape


def size_of(atom: Any) -> int:
    return atom.aval.size


def bodies(equation: JaxprEqn) -> Iterator[tuple[Jaxpr, Sequence[Any]]]:
    """Yields each inner jaxpr, with the equation's operands that become its last inputs."""
    params = equation.params
    for name, value in params.items():
        for program in value if isinstance(value, tuple) else (value,):
            body = opened(opened(program))
            if not isinstance(body, Jaxpr):
                continue
            operands = equation.invars
            if name == "cond_jaxpr":
                own, others = params["cond_nconsts"], params["body_nconsts"]
                operands = [*operands[:own], *operands[own + others :]]
            # A loop's or a branch's own operands come before those of its body.
            yield body, operands[max(len(operands) - len(body.invars), 0) :]


def passed(body: Jaxpr, operands: Sequence[Any]) -> Iterator[tuple[Any, Var]]:
    """Pairs each operand with the body's input variable for it."""
    return zip(operands[::-1], body.invars[::-1], strict=False)


def carry_of_scan(inputs: Sequence[Any], outputs: Sequence[Any], body: Jaxpr) -> slice:
    """Returns the slice of a scan's inputs that is its carry, between constants and stacks.

    They are told apart by their ranks, as the parameters differ between versions of JAX.
    """
    fixed, carried = (
        sum(len(shape_of(outer)) == len(shape_of(own)) for outer, own in zip(*end, strict=True))
        for end in ((inputs, body.invars), (outputs, body.outvars))
    )
    return slice(fixed - carried, fixed)


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for body, _ in bodies(equation):
            yield from all_equations(body)


def called_program(equation: JaxprEqn) -> Any:
    """Returns the program inside an equation that only calls it, or None."""
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        placements = (*params["in_shardings"], *params["out_shardings"])
        placed = any(isinstance(placement, jax.sharding.Sharding) for placement in placements)
        return None if placed else params["jaxpr"]
    # Inlining what a derivative recomputes would let XLA store it after all.
    if name == "remat2" and not params["differentiated"]:
        return params["jaxpr"]
    calls = ("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr", "jaxint8_fused")
    return params["call_jaxpr"] if name in calls else None
