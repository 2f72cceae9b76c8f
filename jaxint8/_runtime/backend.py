"""Chooses the backend, and the weight layout that goes with it."""

import functools
import os
import platform
import sys
from types import ModuleType

from jaxint8._runtime import extension
from jaxint8._runtime.warning import warn

# As xla_ffi/gemm/select.h numbers them.
BACKEND_CODES = {"auto": 0, "onednn": 1, "native": 2}


def tuned_extension() -> ModuleType | None:
    """Returns the native extension, or None if it is missing or has no kernels for this CPU."""
    native = extension.load()
    if isinstance(native, str) or not native.native_isa():
        return None
    extension.limit_threads(native)
    return native


def available_backends() -> tuple[str, ...]:
    native = tuned_extension()
    if native is None:
        return ("xla",)
    return ("onednn", "native", "xla") if native.onednn_kernel() else ("native", "xla")


def shortfall() -> str | None:
    """Returns why this machine lacks a backend that its platform can have, or None."""
    native = extension.load()
    if isinstance(native, str):
        return f"jaxint8 has no tuned path, because {native}"
    if not native.native_isa():
        if os.environ.get("JAXINT8_ISA", "").lower() == "none":
            return "jaxint8 has no tuned path, because JAXINT8_ISA is none"
        return (
            f"jaxint8 has no tuned path for this {platform.machine()} CPU: it needs x86 AVX2, or "
            "Arm's dot-product instructions"
        )
    if native.native_isa() == "neon" or sys.platform != "linux":  # These never have oneDNN.
        return None
    if not native.onednn_version():
        return "jaxint8 was built without oneDNN"
    if not native.onednn_kernel():
        return "oneDNN has no INT8 kernel for this CPU that passes the exactness check"
    return None


@functools.cache
def _automatic_backend() -> str:
    best = available_backends()[0]
    if reason := shortfall():
        speed = ", which is correct but may be slower than float32" if best == "xla" else ""
        warn(f"{reason}. Using the '{best}' backend{speed}.")
    return "xla" if best == "xla" else "auto"


def active_backend() -> str:
    """Returns the validated `JAXINT8_BACKEND` setting. It is read when a function is traced."""
    name = os.environ.get("JAXINT8_BACKEND") or "auto"
    if name == "auto":
        tuned_extension()  # Passes a new limit on threads to the handlers.
        return _automatic_backend()
    if name != "xla" and name not in available_backends():
        problem = (
            f"is not available ({shortfall() or 'it needs x86-64 Linux'})"
            if name in BACKEND_CODES
            else "is unknown"
        )
        usable = ", ".join(("auto", *available_backends()))
        raise ValueError(f"JAXINT8_BACKEND={name!r} {problem}. Use one of: {usable}.")
    return name


def panel_width() -> int:
    """Returns the columns in a panel of packed weights: 1 for XLA, which wants them contiguous."""
    native = None if active_backend() == "xla" else tuned_extension()
    return native.panel_width() if native else 1
