"""Shields the package's own work from JAX's debugging modes."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


def in_default_modes(function: Callable[P, T]) -> Callable[P, T]:
    """For entry points that compile programs and move arrays, whatever the caller has set."""

    @functools.wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with jax.disable_jit(False), jax.transfer_guard("allow"), jax.check_tracer_leaks(False):
                return function(*args, **kwargs)
        except Exception as error:
            # Ctrl-C during a host callback comes back from XLA as the text of an error.
            if "KeyboardInterrupt" in str(error):
                raise KeyboardInterrupt from None
            raise

    return shielded
