"""Shields the package's own work from JAX's debugging modes, and tunes the process for it."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def in_default_modes(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates an entry point to run with jit on, transfers allowed and leak checks off."""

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


def process_wide(setting: Callable[[], Iterator[None]]) -> Callable[[], Any]:
    """Makes a context manager that the first thread to enter sets up and the last undoes."""
    lock, made, users = threading.Lock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                made.enter_context(contextlib.contextmanager(setting)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    made.close()

    return shared


@process_wide
def collecting_seldom() -> Iterator[None]:
    """Makes garbage collection rarer, since tracing a deep model creates millions of objects."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
