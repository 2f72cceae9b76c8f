"""Finds how many threads a call may use. XLA's pool has one per core, whatever the CPU quota."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Limit(NamedTuple):
    threads: int
    cause: str


def _mounts(root: Path, is_version_1: bool) -> Iterator[tuple[str, str]]:
    """Yields each mount of the CPU control groups, as its top group and its folder."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
            before, _, after = line.partition(" - ")
            system, options = after.split(" ")[0], after.split(" ")[-1].split(",")
            if (system == "cgroup" and "cpu" in options) if is_version_1 else system == "cgroup2":
                top, folder = map(_unescaped, before.split(" ")[3:5])
                yield top, folder
    yield "/", "/sys/fs/cgroup" + "/cpu" * is_version_1


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quotas, in cores, of the process's control group and its ancestors."""
    for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        path = PurePosixPath(own)
        for top, mount in _mounts(root, bool(controllers)):
            if not path.is_relative_to(top):
                continue
            # A container may see its own group as the root, and the others not at all.
            for folder in (group := path.relative_to(top), *group.parents):
                with contextlib.suppress(OSError, ValueError):  # No quota is "max" or -1.
                    text = " ".join((root / mount[1:] / folder / n).read_text() for n in files)
                    quota, period = map(int, text.split())
                    if quota > 0 and period > 0:
                        yield quota / period


@functools.cache
def quota_limit(root: Path = Path("/")) -> Limit | None:
    with contextlib.suppress(OSError):
        if quota := min(_quotas(root), default=None):
            return Limit(math.ceil(quota), f"the control group's quota of {quota:g} CPUs")
    return None


def limit() -> Limit | None:
    """Returns the lower of the CPU quota and `JAXINT8_THREADS`, or None if neither is set."""
    limits = [quota_limit()]
    if setting := os.environ.get("JAXINT8_THREADS"):
        if not (setting.strip().isdecimal() and float(setting) > 0):
            raise ValueError(f"JAXINT8_THREADS={setting!r} must be a whole number of at least 1.")
        limits.append(Limit(int(min(float(setting), 1 << 16)), "JAXINT8_THREADS"))
    return min(filter(None, limits), default=None)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_CORES_AT_IMPORT = cores()


def pool_limit() -> Limit | None:
    """Returns how many of XLA's threads to use, or None for all of them.

    With more CPU devices than cores, XLA's pool has more threads than cores too.
    """
    limits = [limit()]
    if not any(map(os.environ.get, ("PJRT_NPROC", "NPROC"))):  # These ask XLA for a number.
        # A caller that has since pinned itself to one core has not pinned the pool.
        limits.append(Limit(max(cores(), _CORES_AT_IMPORT), "the cores that the process may use"))
    return min(filter(None, limits), key=lambda own: own.threads, default=None)


def own_threads() -> int:
    """Returns the number of threads for work that runs outside XLA."""
    return min(cores(), known.threads) if (known := limit()) else cores()
