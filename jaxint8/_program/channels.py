"""Which channels a step takes from its operand, as a few evenly spaced runs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_MOST_INTERLEAVED = 4


class Run(NamedTuple):
    """Evenly spaced channels to copy. It mirrors `ChannelRun` in xla_ffi/kernels/jobs/rows.h."""

    length: int
    to: int
    to_step: int
    source: int
    source_step: int


def _runs(channels: np.ndarray, first: int, spacing: int) -> Iterator[Run]:
    own = channels[first::spacing]
    steps = np.diff(own)
    bends, at = np.flatnonzero(np.diff(steps)) + 1, 0
    while at < len(own):
        later = np.searchsorted(bends, at, "right")
        last = int(bends[later]) if later < len(bends) else len(own) - 1
        step = int(steps[at]) if last > at else 1
        yield Run(last - at + 1, first + at * spacing, spacing, int(own[at]), step)
        at = last + 1


def runs_of(channels: np.ndarray) -> tuple[Run, ...]:
    """Returns the fewest runs that take these channels, also trying interleaved runs."""
    ways = (
        tuple(run for first in range(spacing) for run in _runs(channels, first, spacing))
        for spacing in range(1, _MOST_INTERLEAVED + 1)
    )
    return min(ways, key=len)


def channels_of(runs: Sequence[Run]) -> np.ndarray:
    """Returns the operand's channel for each channel of the result."""
    channels = np.empty(sum(run.length for run in runs), np.int64)
    for run in runs:
        counted = np.arange(run.length)
        channels[run.to + run.to_step * counted] = run.source + run.source_step * counted
    return channels
