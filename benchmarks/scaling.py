"""How time grows with fewer cores, a rival, a large pool, and more work. Linux only."""

import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxint8
from benchmarks.calls import Call, dense_call, lstm_call
from benchmarks.cases import CASES
from benchmarks.contestants import jaxint8_backend
from benchmarks.timing import race

_LARGE = {
    "Dense 128x768x3072": functools.partial(dense_call, 128, 768, 3072),
    "Dense 1024x1024x1024": functools.partial(dense_call, 1024, 1024, 1024),
    "LSTM 1150, T 35, batch 20": functools.partial(lstm_call, 20, 35, 1150),
    "LSTM 1150, T 35, batch 1": functools.partial(lstm_call, 1, 35, 1150),
    "LSTM 256, T 160, batch 8": functools.partial(lstm_call, 8, 160, 256),
}
_SUITE = {case.name: case for case in CASES["suite"]}
_TENFOLD = {
    "Dense 1024x1024, batch 200": (dense_call, (200, 1024, 1024), (2000, 1024, 1024)),
    "Dense 256x256, batch 10,000": (dense_call, (10_000, 256, 256), (100_000, 256, 256)),
    "LSTM 256, batch 8, T 200": (lstm_call, (8, 200, 256), (8, 2000, 256)),
    "LSTM 256, T 50, batch 32": (lstm_call, (32, 50, 256), (320, 50, 256)),
}


@functools.cache
def _call(name: str) -> Call:
    call = _LARGE[name]()
    call()
    return call


@functools.cache
def _suite_call(name: str) -> Call:
    return jaxint8_backend("auto", _SUITE[name].build()).call


def _suite_seconds(name: str) -> float:
    return race({name: _suite_call(name)}, 0.2)[name]


def _mean_seconds(name: str, seconds: float) -> float:
    """Returns the mean time, as a quantile would leave out the calls that a rival interrupted."""
    call, calls, start = _call(name), 0, time.perf_counter()
    while not calls or time.perf_counter() < start + seconds:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def _confine(cores: list[int], environment: dict[str, str]) -> None:
    # XLA sizes its thread pool by the affinity that it starts with, or by PJRT_NPROC.
    os.sched_setaffinity(0, cores)
    os.environ.update(environment)


def _worker(cores: list[int], **environment: str) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _confine, (cores, environment))


def _print_large_pool(cores: list[int]) -> None:
    """Times with 64 threads in XLA's pool, as in a container with a quota on a large host."""
    print("\n| Case | Time with 64 threads in XLA's pool, and the limit known |\n|---|--:|")
    slowdowns = []
    crowded = _worker(cores, PJRT_NPROC="64", JAXINT8_THREADS=str(len(cores)))
    with _worker(cores) as usual, crowded:
        for name in _SUITE:
            pairs = [
                [worker.submit(_suite_seconds, name).result() for worker in (crowded, usual)]
                for _ in range(9)
            ]
            slowdowns.append(statistics.median(slow / fast for slow, fast in pairs))
            print(f"| {name} | {slowdowns[-1]:.2f}x |")
    print(f"| Geometric mean | {statistics.geometric_mean(slowdowns):.2f}x |")


def _call_with_arrays(jit: Callable[..., Any], count: int) -> Call:
    """Returns a jitted call that reads `count` arrays. `jit` would drop any that it did not."""
    arrays = nnx.List(nnx.Param(jnp.full(4, float(i))) for i in range(count))
    total = jit(lambda arrays: sum(array[0] for array in arrays))
    given = arrays if jit is nnx.jit else jax.tree.leaves(arrays)
    total(given)
    return lambda: total(given).block_until_ready()


def main() -> None:
    print(jaxint8.info(), end="\n\n")
    cores = sorted(os.sched_getaffinity(0))[:2]
    print("| Case | Two threads against one | Slowdown beside a second process |\n|---|--:|--:|")
    with _worker(cores[:1]) as single, _worker(cores) as double, _worker(cores) as rival:
        for name in _LARGE:
            for worker in (single, double, rival):
                worker.submit(_mean_seconds, name, 0).result()
            gains, slowdowns = [], []
            for _ in range(7):
                one, two = (w.submit(_mean_seconds, name, 0.15).result() for w in (single, double))
                shared = [w.submit(_mean_seconds, name, 0.3) for w in (double, rival)]
                gains.append(one / two)
                slowdowns.append(max(job.result() for job in shared) / two)
            gain, slowdown = map(statistics.median, (gains, slowdowns))
            print(f"| {name} | {gain:.2f}x | {slowdown:.2f}x |")
    _print_large_pool(cores)

    print("\n| Case | Time for ten times the last size |\n|---|--:|")
    for name, (make, small, large) in _TENFOLD.items():
        seconds = race({"small": make(*small), "large": make(*large)}, 1.5)
        print(f"| {name} | {seconds['large'] / seconds['small']:.1f}x |")

    print("\n| Under | Microseconds for each array that is passed |\n|---|--:|")
    for name, jit in (("jax.jit", jax.jit), ("nnx.jit", nnx.jit)):
        seconds = race({str(count): _call_with_arrays(jit, count) for count in (50, 250)}, 1.5)
        print(f"| `{name}` | {(seconds['250'] - seconds['50']) / 200 * 1e6:.1f} |")


if __name__ == "__main__":
    main()
