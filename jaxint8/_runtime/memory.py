"""Keeps the memory that XLA and the C library hold for `quantize` small."""

import contextlib
import ctypes
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxint8._runtime.shelf import unload_shelves


@functools.cache
def _if_known(option: str, value: Any) -> dict[str, Any]:
    try:
        jax.jit(lambda: ()).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return {}
    return {option: value}


def compiled_in_little_memory(traced: Any, runs_once: bool = False) -> Any:
    """Compiles a traced program with options that keep its peak memory low.

    On a CPU, XLA widens half-precision weights to float32 to multiply by them. Its usual schedule
    widens those of all the layers first, and it moves the widening of a whole stack out of a scan
    over layers.
    """
    options = _if_known("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
    if any(own.dtype in (jnp.bfloat16, jnp.float16) for own in jax.tree.leaves(traced.args_info)):
        options = options | _if_known("xla_disable_hlo_passes", "while-loop-invariant-code-motion")
    if (
        runs_once
    ):  # Products come from libraries, and the rest takes longer to optimize than to run.
        options = options | _if_known("xla_backend_optimization_level", 0)
    return traced.lower().compile(options)


def release_freed_memory() -> None:
    """Returns freed memory to the system, and drops the resident pages of temporary files.

    glibc keeps freed arrays of up to 32 MB, which larger ones and other threads cannot reuse.
    """
    unload_shelves()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc has `malloc_trim`.
        ctypes.CDLL(None).malloc_trim(0)
