"""What `quantize` decided about a model's fusion: attention in bfloat16, and rules to leave out.

The decisions are a parameter of the model's fused call, so they follow it into any larger program.
"""

from typing import Any, NamedTuple

from jaxint8._graph.bodies import all_equations, opened
from jaxint8._graph.marks import marked


class Permits(NamedTuple):
    """`rounded_from` is the number of keys from which attention may multiply in bfloat16."""

    rounded_from: int | None = None
    left_out: tuple[str, ...] = ()


def keeping(permits: Permits | None, arrays: Any) -> Any:
    """For a model that runs outside its own fused call, where a larger one may still take it in."""
    return marked(arrays, permits) if permits and permits.left_out else arrays


def left_out_of(program: Any) -> set[str]:
    """The rules that some model in the program must not be fused by."""
    params = (
        own for each in all_equations(opened(opened(program))) for own in each.params.values()
    )
    return {rule for own in params if isinstance(own, Permits) for rule in own.left_out}
