"""Times several calls in alternation, so that a busy machine slows them all alike."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def time_calls(calls: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Returns the lower quartile of each call's times, measuring for about `seconds` in all."""
    times: list[list[float]] = [[] for _ in calls]
    jax.block_until_ready([call() for call in calls])
    rounds = 3
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            end, now = time.perf_counter() + seconds / rounds / len(calls), 0.0
            while now < end:
                start = time.perf_counter()
                jax.block_until_ready(call())
                now = time.perf_counter()
                own.append(now - start)
    return [float(np.percentile(own, 25)) for own in times]
