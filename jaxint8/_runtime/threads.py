"""How many threads a call may use. XLA's pool has one for each core, whatever the CPU quota."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Limit(NamedTuple):
    threads: int
    cause: str


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of the process's control group and of those around it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        mount, group = root / "sys/fs/cgroup" / ("cpu" * bool(controllers)), PurePosixPath(own[1:])
        # A container may see its own group as the root, and the others not at all.
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No quota is "max" or -1.
                text = " ".join((mount / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


@functools.cache
def quota_limit(root: Path = Path("/")) -> Limit | None:
    with contextlib.suppress(OSError):
        if cores := min(_quotas(root), default=None):
            return Limit(math.ceil(cores), f"the control group's quota of {cores:g} CPUs")
    return None


def limit() -> Limit | None:
    """The lower of the quota and `JAXINT8_THREADS`."""
    limits = [quota_limit()]
    if setting := os.environ.get("JAXINT8_THREADS"):
        if not (setting.strip().isdecimal() and int(setting) > 0):
            raise ValueError(f"JAXINT8_THREADS={setting!r} must be a whole number of at least 1.")
        limits.append(Limit(min(int(setting), 1 << 16), "JAXINT8_THREADS"))
    return min(filter(None, limits), default=None)


def own_threads() -> int:
    """For work outside XLA's programs."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, known.threads) if (known := limit()) else cores or 1
