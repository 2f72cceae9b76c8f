"""oneDNN against the native kernels over many shapes: the timings behind xla_ffi/gemm/select.cc.

Set ONEDNN_MAX_CPU_ISA=AVX2 to sweep an older instruction set on a newer CPU.
"""

import itertools
import os
import statistics
import time
from unittest import mock

import jaxint8
from benchmarks.calls import Call, dense_call
from jaxint8._runtime.info import product_kernel

_ROWS = (1, 4, 16, 64, 1024, 131_072)
_SIDES = (32, 256, 1024, 4096)
_MOST_MULTIPLY_ADDS = 5e9
_MOST_VALUES = 4e7
# Beyond this, a first call mostly times the first touch of its buffers.
_MOST_VALUES_FOR_FIRST_CALLS = 2.5e6
_BACKENDS = ("onednn", "native")


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(shape: tuple[int, int, int]) -> dict[str, tuple[float, float]]:
    """For each backend, the seconds of a warm call and what the first call took beyond that."""
    calls, first = {}, {}
    for backend in _BACKENDS:
        with mock.patch.dict(os.environ, JAXINT8_BACKEND=backend):
            calls[backend] = dense_call(*shape)
        first[backend] = _seconds(calls[backend])
    times: dict[str, list[float]] = {backend: [] for backend in _BACKENDS}
    for _, backend in itertools.product(range(5), _BACKENDS):
        end = time.perf_counter() + 0.01
        while time.perf_counter() < end:
            times[backend].append(_seconds(calls[backend]))
    warm = {backend: sorted(own)[len(own) // 4] for backend, own in times.items()}
    return {backend: (warm[backend], first[backend] - warm[backend]) for backend in _BACKENDS}


def main() -> None:
    print(jaxint8.info(), end="\n\n")
    print("| M | K | N | onednn us | native us | auto picks | against the best | first call +ms |")
    print("|--:|--:|--:|--:|--:|---|--:|--:|")
    regrets, extras = [], []
    for depth, columns, rows in itertools.product(_SIDES, _SIDES, _ROWS):
        if rows * depth * columns > _MOST_MULTIPLY_ADDS or rows * (depth + columns) > _MOST_VALUES:
            continue
        timed = measure((rows, depth, columns))
        picked = product_kernel(rows, depth, columns).split()[0]
        regrets.append(timed[picked][0] / min(warm for warm, _ in timed.values()))
        extra = max(extra for _, extra in timed.values())
        if rows * (depth + columns) <= _MOST_VALUES_FOR_FIRST_CALLS:
            extras.append(extra)
        warm = " | ".join(f"{timed[backend][0] * 1e6:.1f}" for backend in _BACKENDS)
        print(
            f"| {rows} | {depth} | {columns} | {warm} | {picked} | {regrets[-1]:.2f} "
            f"| {extra * 1e3:.2f} |",
            flush=True,
        )
    print(
        f"\n{len(regrets)} shapes. auto takes {statistics.geometric_mean(regrets):.3f} of the best "
        f"backend's time, and {max(regrets):.2f} at worst. Up to 10 MB of data, a first call takes "
        f"{statistics.median(extras) * 1e3:.2f} ms more (median), and {max(extras) * 1e3:.2f} ms "
        "at worst."
    )


if __name__ == "__main__":
    main()
