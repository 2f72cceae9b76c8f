"""Traces one call, so that its program can be run in another way."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._fusion.arguments import Copies, Untraceable, check_plain, flatten
from jaxint8._fusion.closures import has_stale_derivative
from jaxint8._numerics.arrays import is_traced

_copies: contextvars.ContextVar[Copies | None] = contextvars.ContextVar("copies", default=None)


def is_being_traced(module: Any) -> bool:
    """Whether the module is inside a `Trace` already, so that its methods need no other."""
    copies = _copies.get()
    return copies is not None and id(module) in copies.modules


def is_compiling() -> bool:
    return is_traced(jax.lax.iota(np.int32, 1))


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


class Trace:
    """One traced call. Its arguments are not inputs of the program, so concrete ones stay so.

    `prepare` takes a traced array for each of `inputs`, and gives the function and its arguments.
    The program's outputs are the traced results, and then the new values of NNX variables.
    `targets` has the variable of each output, which is None for a result.
    """

    def __init__(
        self, prepare: Callable[..., tuple[Callable[..., Any], Copies]], inputs: Sequence[Any] = ()
    ) -> None:
        self.obstacle: Untraceable | None = None
        self.program = jax.make_jaxpr(lambda *given: self._call(*prepare(*given)))(*inputs)
        if has_stale_derivative(self.program):
            self.obstacle = Untraceable("the rule of a custom derivative closes over an array")

    def _call(self, function: Callable[..., Any], copies: Copies) -> list[Any]:
        token = _copies.set(copies)
        try:
            result = function(*copies.arguments[0], **copies.arguments[1])
        finally:
            _copies.reset(token)
        try:
            self._variables, values = copies.updates()
            leaves, self._rebuild = flatten((result, values))
            check_plain(leaves, "results")
        except Untraceable as obstacle:
            self.obstacle = Untraceable(str(obstacle))
            return []
        self._leaves = [(is_traced(leaf), None if is_traced(leaf) else leaf) for leaf in leaves]
        owners = [(None, result), *zip(self._variables, values, strict=True)]
        self.targets = [own for own, tree in owners for x in flatten(tree)[0] if is_traced(x)]
        return list(filter(is_traced, leaves))

    def finish(self, outputs: Iterable[Any]) -> Any:
        """Builds the call's result from the outputs, and updates each variable that has one."""
        arrays = iter(outputs)
        result, values = self._rebuild(next(arrays) if own else leaf for own, leaf in self._leaves)
        for variable, value in zip(self._variables, values, strict=True):
            if value is not None:
                variable.set_raw_value(value)
        return result
