"""Finds custom derivatives that would not survive a trace.

JAX calls their rules only when it differentiates. By then, an array of the trace that a rule closes
over is gone.
"""

import functools
from typing import Any

import jax
from jax.extend.core import JaxprEqn, take_current_trace

from jaxint8._graph.bodies import all_equations, opened
from jaxint8._graph.graph import bind
from jaxint8._numerics.arrays import is_traced


def _is_differentiating() -> bool:
    with take_current_trace() as trace:
        while trace is not None and type(trace).__name__ not in ("JVPTrace", "LinearizeTrace"):
            trace = getattr(trace, "parent_trace", None)
        return trace is not None


def _rule_holds_a_tracer(equation: JaxprEqn) -> bool:
    def there_and_back(*operands: Any) -> Any:
        results, back = jax.vjp(functools.partial(bind, equation, equation.params), *operands)
        return back(results)

    try:
        program = jax.make_jaxpr(there_and_back)(*(atom.aval for atom in equation.invars))
    except Exception as error:  # Any other fault is the rule's own, and may never matter.
        return isinstance(error, jax.errors.UnexpectedTracerError)
    return is_traced(*program.consts)


def has_stale_derivative(program: Any) -> bool:
    """Whether a custom derivative closes over a tracer. It is False unless differentiating."""
    return _is_differentiating() and any(
        _rule_holds_a_tracer(equation)
        for equation in all_equations(opened(program))
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    )
