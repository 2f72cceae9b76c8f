"""Other INT8 runtimes, a file for each. Importing them needs none of the runtimes."""

import importlib
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
"""An ONNX model's inputs, by name."""


class UnavailableError(Exception):
    """A contestant cannot run this case here. The message says why."""


@dataclass(frozen=True)
class Entry:
    """A contestant that is ready to run one case."""

    call: Callable[[], object]
    output: Any  # One call's result in the Flax model's structure and layout.


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_field(name: str) -> str:
    """A field of Linux's /proc/cpuinfo, or "" where there is none."""
    path = Path("/proc/cpuinfo")
    for line in path.read_text().splitlines() if path.exists() else []:
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def products_saturate() -> bool:
    """Whether this is x86 without VNNI, where full-range weights saturate int16 sums."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and not {"avx_vnni", "avx512_vnni"} & set(cpu_field("flags").split())


def require(*modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UnavailableError(f"cannot import {module} ({error})") from error
