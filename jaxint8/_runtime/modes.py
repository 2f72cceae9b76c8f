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


def process_wide(setting: Callable[[], Iterator[None]]) -> Callable[[], Any]:
    """As `contextmanager`, but the first thread in makes the setting, and the last undoes it."""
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
    """Tracing a deep model makes millions of objects, which Python would scan again and again."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
