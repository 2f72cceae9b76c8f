"""`jaxint8.info`, and the queries that name the kernel for a given shape."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

from jaxint8._runtime import backend, extension, threads

_POOL = "XLA's pool"
_MOST_SIZE = 2**31 - 1  # A larger product gets the same kernel.
# A typical convolution, 3 x 3 on 28 x 28 pixels, in the format of `Window.encoded`.
_USUAL_WINDOW = (0, *(1, 1, 1, 1, 1, 1, 0, 0, 0), *(28, 28, 3, 1, 1, 1, 1, 0, 0) * 2)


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
    kernels: dict[str, str] | None = dataclasses.field(default=None, hash=False)
    backend_setting: str | None = None

    def __str__(self) -> str:
        onednn = f"{self.onednn_version} ({self.onednn_kernel or 'unused'})"
        work: dict[str, list[str]] = {}
        for name, kernel in (self.kernels or {}).items():
            work.setdefault(kernel, []).append(name)
        kernels = [f"{kernel} for {', '.join(names)}" for kernel, names in work.items()]
        setting = self.backend_setting or self.backend
        lines = {
            "jaxint8": f"{self.version} on jax {self.jax_version}",
            "CPU": f"{self.cpu} ({self.isa or 'no tuned path'})",
            "backend": f"{setting} (available: {', '.join(self.available_backends)})",
            "kernels": f"\n{'':9}".join(kernels),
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


def _extension_in_use() -> tuple[ModuleType, int, int] | None:
    """Returns the extension, the backend's number and the thread count, or None under `xla`."""
    name = backend.active_backend()
    native = None if name == "xla" else backend.tuned_extension()
    if native is None:
        return None
    return native, backend.BACKEND_CODES[name], _threads(_pool_threads()).threads


def product_kernel(
    rows: int, depth: int, columns: int, call_bytes: int = 0, weights: str = "int8"
) -> str:
    """Names the engine and kernel that multiply `[rows, depth]` by `[depth, columns]` here.

    A depth of 0 stands for a depthwise convolution. For a product in a program or a recurrent
    layer, `call_bytes` is the size of all the weights there, which push each other out of cache.
    """
    if (in_use := _extension_in_use()) is None:
        return "xla"
    native, code, count = in_use
    if depth == 0:
        return f"native {native.native_isa()}"
    rows, columns, call_bytes = (min(n, _MOST_SIZE) for n in (max(rows, 1), columns, call_bytes))
    return native.product_kernel(code, rows, depth, columns, call_bytes, count, weights)


def convolution_kernel(
    window: Sequence[int], channels: int, features: int, groups: int, has_range: bool
) -> str:
    """Names the engine and kernel that run a convolution on this CPU.

    `window` comes from `Window.encoded`. `has_range` says whether its input has a calibrated range.
    """
    if (in_use := _extension_in_use()) is None:
        return "xla"
    native, code, count = in_use
    return native.convolution_kernel(code, window, channels, features, groups, has_range, count)


def info() -> Info:
    """Returns the CPU, the backend, oneDNN's version, the thread count and what limits it.

    `backend_setting` is the setting in force, and is what prints. `auto` chooses an engine for each
    operation, so `backend` is then only the engine that runs large matmuls. `kernels` names the
    kernel for a few typical shapes, and `report` names each layer's.
    """
    kernels = {
        "large products": product_kernel(1024, 1024, 1024),
        "single rows": product_kernel(1, 1024, 1024),
        "convolutions": convolution_kernel(_USUAL_WINDOW, 128, 128, 1, has_range=True),
        "depthwise ones": product_kernel(1024, 0, 128),
    }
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
        backend=kernels["large products"].split()[0],
        available_backends=available,
        onednn_version=(native and native.onednn_version()) or None,
        onednn_kernel=(native and native.onednn_kernel()) or None,
        threads=limit.threads,
        thread_limit=limit.cause,
        note=note,
        kernels=kernels,
        backend_setting=backend.active_backend(),
    )
