"""Timing that stays fair on a busy machine.

A shared machine's speed drifts, so contestants take turns in short bursts and only ratios from
one race mean much. Other jobs only ever add time, so the figure is the lower quartile.
"""

import gc
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

_ROUNDS = 6
_WARM_UP_SECONDS = 0.02
# A call this long dwarfs the cost of waking threads and filling caches.
_LONG_CALL_SECONDS = 0.1
# Spans several scheduler ticks, on which other threads' CPU time is counted.
_PAUSE_SECONDS = 0.025
_MAX_PAUSES = 12


def race(contestants: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Return each contestant's seconds a call, as the lower quartile of its calls.

    A call must return only when its work is done. `seconds` is the timed part, shared equally.
    Pauses and warm-up come on top, and every burst has at least one call.
    """
    names = list(contestants)
    samples: dict[str, list[float]] = {name: [] for name in names}
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for round_index in range(_ROUNDS):
            # Reversed every other round, so that nobody always follows the same rival.
            for name in names[:: -1 if round_index % 2 else 1]:
                _wait_until_idle()
                if min(samples[name], default=0.0) < _LONG_CALL_SECONDS:
                    _burst(contestants[name], _WARM_UP_SECONDS)
                samples[name] += _burst(contestants[name], seconds / (_ROUNDS * len(names)))
    finally:
        if was_collecting:
            gc.enable()
    return {name: sorted(times)[len(times) // 4] for name, times in samples.items()}


def rival_cpu_seconds() -> float:
    """A clock of the time that other jobs took on our cores. It stands still outside Linux."""
    path = Path("/proc/stat")
    if not path.exists():
        return 0.0
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [line.split() for line in path.read_text().splitlines()]
    # The columns are user, nice, system, and the time stolen by a hypervisor.
    ticks = sum(int(row[column]) for row in rows if row[0] in cores for column in (1, 2, 3, 8))
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def _burst(call: Callable[[], object], seconds: float) -> list[float]:
    clock = time.perf_counter
    deadline = clock() + seconds
    times = []
    while True:
        start = clock()
        call()
        end = clock()
        times.append(end - start)
        if end >= deadline:
            return times


def _wait_until_idle() -> None:
    """Sleep until the last contestant's threads stop spinning, or they would tax the next one."""
    for _ in range(_MAX_PAUSES):
        before = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - before < 0.1 * _PAUSE_SECONDS:
            return
