"""What `quantize` decided about a model's fusion: attention in bfloat16, and rules to leave out.

Each decision is a named scope, so it follows the model's equations into any larger program.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxint8._graph.bodies import all_equations, opened
from jaxint8._runtime.backend import tuned_extension

# Attention over fewer keys is too small a part of a model to be worth any loss.
LONG_ATTENTION = 128
# With fewer keys, a trial shows too little of what rounding the scores does to their softmax.
SHORTEST_TRIAL = 8
_ROUNDS, _WITHOUT = "bfloat16_from_", "fused_without_"
NEVER = 2**31 - 1


class Permits(NamedTuple):
    """`rounded_from` is the number of keys from which attention may multiply in bfloat16."""

    rounded_from: int | None = None
    left_out: tuple[str, ...] = ()


def bfloat16_is_faster() -> bool:
    native = tuned_extension()
    return bool(native and native.fast_bfloat16())


@contextlib.contextmanager
def permitting(permits: Permits | None) -> Iterator[None]:
    """Marks what is traced inside it with these `Permits`, if any."""
    keys, left_out = permits or Permits()
    with contextlib.ExitStack() as scopes:
        for name in [f"{_ROUNDS}{keys}"] * (keys is not None) + [_WITHOUT + n for n in left_out]:
            scopes.enter_context(jax.named_scope(name))
        yield


def rounded_from(scope: Any) -> int:
    return min(map(int, re.findall(rf"{_ROUNDS}(\d+)", str(scope))), default=NEVER)


def left_out_of(program: Any) -> set[str]:
    """The rules that some model in the program must not be fused by."""
    scopes = {
        equation.source_info.name_stack for equation in all_equations(opened(opened(program)))
    }
    return set(re.findall(rf"{_WITHOUT}(\w+)", " ".join(map(str, scopes))))


def without_permission(scope: Any) -> str:
    return re.sub(rf"({_ROUNDS}|{_WITHOUT})\w+/?", "", str(scope))
