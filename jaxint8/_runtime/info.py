"""What jaxint8 runs on."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
from pathlib import Path

import jax
import numpy as np

from jaxint8._runtime import backend, extension, threads

_POOL = "XLA's pool"


@dataclasses.dataclass(frozen=True)
class Info:
    """The CPU, the backend and the versions in use. `dataclasses.asdict` gives plain data."""

    version: str
    jax_version: str
    cpu: str
    isa: str | None
    backend: str
    available_backends: tuple[str, ...]
    onednn_version: str | None
    onednn_kernel: str | None
    threads: int
    note: str | None
    thread_limit: str = _POOL

    def __str__(self) -> str:
        onednn = f"{self.onednn_version} ({self.onednn_kernel or 'unused'})"
        lines = {
            "jaxint8": f"{self.version} on jax {self.jax_version}",
            "CPU": f"{self.cpu} ({self.isa or 'no tuned path'})",
            "backend": f"{self.backend} (available: {', '.join(self.available_backends)})",
            "oneDNN": onednn if self.onednn_version else "none",
            "threads": f"{self.threads} (limited by {self.thread_limit})",
            "note": self.note,
        }
        return "\n".join(f"{name:<9}{text}" for name, text in lines.items() if text)

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(str(self))  # type: ignore[attr-defined]


def _version() -> str:
    try:
        return importlib.metadata.version("jaxint8")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def _pool_threads() -> int:
    call = jax.ffi.ffi_call(extension.target("threads"), jax.ShapeDtypeStruct((), np.int32))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return int(jax.jit(lambda: call(backend=np.int32(0))).lower().compile()())


def _threads(pool: int) -> threads.Limit:
    limits = threads.limit(), threads.Limit(pool, _POOL), threads.pool_limit()
    return min(filter(None, limits), key=lambda limit: limit.threads)


def kernel_name(rows: int, depth: int, columns: int, cold: bool = False) -> str:
    """The kernel that multiplies `[rows, depth]` by `[depth, columns]` on this CPU.

    `cold` is for a product among others in one call, whose weights are not in cache.
    """
    name = backend.active_backend()
    native = None if name == "xla" else backend.tuned_extension()
    if native is None:
        return "xla"
    count = _threads(_pool_threads()).threads
    # The choice is the same for any larger product, whose multiply-adds could overflow.
    shape = min(rows, 1 << 20), min(depth, 1 << 20), min(columns, 1 << 20)
    if native.uses_onednn(backend.BACKEND_CODES[name], *shape, count, cold):
        return f"onednn {native.onednn_kernel()}"
    return f"native {native.native_isa()}"


def info() -> Info:
    """The CPU, the backend, oneDNN's version, the thread count and what limits it.

    Under `auto`, `backend` is the one that large products get. `report` names each layer's kernel.
    """
    name = kernel_name(1024, 1024, 1024).split()[0]
    try:
        native, available = backend.tuned_extension(), backend.available_backends()
        note = backend.shortfall()
    except RuntimeError as unsupported_jaxlib:  # Reached only with JAXINT8_BACKEND=xla.
        native, available, note = None, ("xla",), str(unsupported_jaxlib)
    limit = _threads(_pool_threads()) if native else threads.Limit(threads.cores(), _POOL)
    return Info(
        version=_version(),
        jax_version=jax.__version__,
        cpu=_cpu_name(),
        isa=native.native_isa() if native else None,
        backend=name,
        available_backends=available,
        onednn_version=(native and native.onednn_version()) or None,
        onednn_kernel=(native and native.onednn_kernel()) or None,
        threads=limit.threads,
        thread_limit=limit.cause,
        note=note,
    )
