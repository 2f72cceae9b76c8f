"""Spreads NumPy's work over the cores, a whole item to each thread.

The products in `quantize` are small and lie between element-wise steps. BLAS threads would spin
through those steps, which doubles the CPU time, and takes ten times as long on a busy machine.
"""

import contextvars
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import threadpoolctl

from jaxint8._runtime.modes import in_default_modes, process_wide
from jaxint8._runtime.threads import own_threads

S = TypeVar("S")
T = TypeVar("T")
MOST_WORKERS = 4  # Each has temporaries of its own, and they share the interpreter's lock.
# Items of fewer values, on average, run on one thread: NumPy holds that lock for most of each.
_FEWEST_VALUES = 1 << 16
_threads_each: contextvars.ContextVar[int | None] = contextvars.ContextVar("threads", default=None)


def lapack() -> Any:
    """Returns SciPy's LAPACK, which is slow to import and is not needed for inference."""
    return importlib.import_module("scipy.linalg.lapack")


def threads_for_one_item() -> int:
    """Returns the threads that native code may start, given the workers that already run."""
    return _threads_each.get() or own_threads()


@functools.cache
def _blas() -> Any:
    lapack()  # SciPy loads a BLAS of its own, which must be limited too.
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@process_wide
def _one_blas_thread() -> Iterator[None]:
    with _blas().limit(limits=1):
        yield


def in_parallel(
    function: Callable[[S], T],
    items: Sequence[S],
    values: int,
    tracked: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> list[T]:
    """Maps `function` over the items, on several threads if they are large enough.

    `values` is about how many values they hold in all. `tracked` may show progress.
    """
    workers = min(own_threads(), MOST_WORKERS, len(items))
    if workers < 2 or values < _FEWEST_VALUES * len(items):
        with _one_blas_thread():
            return list(map(function, tracked(items)))
    device = jax.default_device.value

    @in_default_modes
    def work(item: S) -> T:
        _threads_each.set(own_threads() // workers)
        with jax.default_device(device):
            return function(item)

    with _one_blas_thread(), ThreadPoolExecutor(workers, "jaxint8") as pool:
        try:
            futures = [pool.submit(contextvars.copy_context().run, work, item) for item in items]
            return [future.result() for future in tracked(futures)]
        finally:
            pool.shutdown(cancel_futures=True)
