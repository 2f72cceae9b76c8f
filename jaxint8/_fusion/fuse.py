"""`fuse`."""

import contextvars
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxint8._fusion.arguments import Copies, Untraceable, check_plain, flatten
from jaxint8._fusion.primitive import run_fused
from jaxint8._graph.bodies import all_equations, opened
from jaxint8._numerics.arrays import is_traced
from jaxint8._ops.operation import operation_p
from jaxint8._runtime.backend import active_backend
from jaxint8._runtime.warning import warn

P = ParamSpec("P")
T = TypeVar("T")

# The copies of modules that are being traced. Their methods need no trace of their own.
_inside: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("inside", default=())


def is_enabled() -> bool:
    """`JAXINT8_FUSION`, checked. It is read when a function is traced."""
    setting = os.environ.get("JAXINT8_FUSION") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"JAXINT8_FUSION={setting!r} is unknown. Use 0 or 1.")
    return setting == "1" and active_backend() != "xla"


def _is_compiling() -> bool:
    return is_traced(jax.lax.iota(np.int32, 1))


class _Trace:
    """The function is traced with no arguments, so it sees concrete values as they are."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self.obstacle: Untraceable | None = None
        self.program = jax.make_jaxpr(lambda: self._call(function, arguments))()

    def _call(self, function: Callable[..., Any], arguments: Any) -> list[Any]:
        copies = Copies(arguments)
        token = _inside.set(copies.objects)
        try:
            result = function(*copies.arguments[0], **copies.arguments[1])
        finally:
            _inside.reset(token)
        try:
            self._variables, values = copies.updates()
            leaves, self._rebuild = flatten((result, values))
            check_plain(leaves, "results")
        except Untraceable as obstacle:
            self.obstacle = Untraceable(str(obstacle))
            return []
        self._leaves = [(is_traced(leaf), None if is_traced(leaf) else leaf) for leaf in leaves]
        return list(filter(is_traced, leaves))

    def finish(self) -> Any:
        arrays = iter(run_fused(self.program, active_backend()))
        result, values = self._rebuild(next(arrays) if own else leaf for own, leaf in self._leaves)
        for variable, value in zip(self._variables, values, strict=True):
            variable.set_raw_value(value)
        return result

    def has_operations(self) -> bool:
        return any(e.primitive is operation_p for e in all_equations(opened(self.program)))


def call_fused(function: Callable[..., T], args: Sequence[Any], kwargs: Mapping[str, Any]) -> T:
    nested = args and any(args[0] is copy for copy in _inside.get())
    if nested or not (is_enabled() and _is_compiling()):
        return function(*args, **kwargs)
    try:
        trace = _Trace(function, (tuple(args), dict(kwargs)))
    except Warning:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
    else:
        if trace.obstacle is None:
            return trace.finish()
        reason = str(trace.obstacle) if trace.has_operations() else ""
    result = function(*args, **kwargs)  # A fault of the function's own is raised here.
    if reason:
        name = getattr(function, "__name__", "The function")
        warn(f"'{name}' runs without fusion, and so more slowly: {reason}.")
    return result


def fuse(function: Callable[P, T]) -> Callable[P, T]:
    """Extends fusion to the code around a model, such as a loss or a sampling loop.

    Quantized models are fused by themselves. Use it under `jax.jit`: an eager call runs as it is.

    >>> loss = jax.jit(fuse(lambda x: jax.nn.dot_product_attention(x, x, x).sum()))
    >>> float(loss(np.ones((1, 4, 2, 8), np.float32)))
    64.0
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, but got {type(function).__name__}.")

    @functools.wraps(function, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> T:
        return call_fused(function, args, kwargs)

    return fused
