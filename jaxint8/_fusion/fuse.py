"""`jaxint8.fuse`, and the switch that turns fusion off."""

import contextvars
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from jaxint8._fusion.arguments import Copies, check_arguments
from jaxint8._fusion.precision import Permits, keeping
from jaxint8._fusion.primitive import run_fused
from jaxint8._fusion.trace import Trace, first_line, is_being_traced, is_compiling
from jaxint8._graph.bodies import all_equations, opened
from jaxint8._ops.operation import operation_p
from jaxint8._runtime.backend import active_backend
from jaxint8._runtime.warning import warn

P = ParamSpec("P")
T = TypeVar("T")
_enclosing: contextvars.ContextVar[Permits | None] = contextvars.ContextVar("permits", default=None)


def is_enabled() -> bool:
    """Whether `JAXINT8_FUSION` and the backend allow fusion. They are read at trace time."""
    setting = os.environ.get("JAXINT8_FUSION") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"JAXINT8_FUSION={setting!r} is unknown. Use 0 or 1.")
    return setting == "1" and active_backend() != "xla"


def _has_operations(program: Any) -> bool:
    return any(equation.primitive is operation_p for equation in all_equations(opened(program)))


def call_fused(
    function: Callable[..., T],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    permits: Permits | None = None,
) -> T:
    is_covered = args and is_being_traced(args[0]) and permits in (None, _enclosing.get())
    if is_covered or not (is_enabled() and is_compiling()):
        return function(*args, **kwargs)
    arguments, token = (tuple(args), dict(kwargs)), _enclosing.set(permits or _enclosing.get())
    try:
        check_arguments(arguments)
        trace = Trace(lambda: (function, Copies(arguments)))
    except Warning:
        raise
    except Exception as error:
        reason = first_line(error)
    else:
        if trace.obstacle is None:
            return trace.finish(run_fused(trace.program, active_backend(), permits))
        reason = str(trace.obstacle) if _has_operations(trace.program) else ""
    finally:
        _enclosing.reset(token)
    keeping(permits, 0)
    result = function(*args, **kwargs)  # A fault of the function's own is raised here.
    if reason:
        name = getattr(function, "__name__", "The function")
        warn(f"'{name}' runs without fusion, and so more slowly: {reason}.")
    return result


def fuse(function: Callable[P, T]) -> Callable[P, T]:
    """Extends fusion to the code around a model, such as a loss or a sampling loop.

    A quantized model is fused without it. Use it under `jax.jit`, as an eager call is not fused.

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
