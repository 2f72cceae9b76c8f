"""Loads the native extension and registers its handlers with XLA."""

import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import jax
import jaxlib

from jaxint8._runtime import threads

_MODULE = "jaxint8._runtime._native"
# Persistent caches and exported programs name the target, so a changed contract needs a new name.
_VERSIONS = {"attention": 2}
_RETIRED = ("jaxint8_chain_v1", "jaxint8_network_v1", "jaxint8_attention_v1")
_OPERATIONS = ("matmul", "dense", "experts", "log_prob", "top_k", "look_up", "lstm", "gru")
_FUSED = ("program", "attention", "hold", "adjusted_log_prob", "adjusted_top_k")
_NEWEST_TRIED_FFI = (0, 6)


def target(operation: str) -> str:
    return f"jaxint8_{operation}_v{_VERSIONS.get(operation, 1)}"


TARGETS = tuple(map(target, _OPERATIONS + _FUSED))


def _find() -> ModuleSpec | None:
    # Python prefers a checkout in the working directory to the installed package, and only the
    # installed one has been built.
    installed = [str(Path(entry, "jaxint8", "_runtime")) for entry in sys.path]
    return importlib.util.find_spec(_MODULE) or PathFinder.find_spec(_MODULE, installed)


@contextlib.contextmanager
def _keeping_affinity() -> Iterator[None]:
    """Restores the CPU affinity, which libgomp changes on load if, say, `OMP_PROC_BIND` is set."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
    try:
        yield
    finally:
        if cores and os.sched_getaffinity(0) != cores:
            os.sched_setaffinity(0, cores)


@functools.cache
@_keeping_affinity()
def _import() -> ModuleType | str:
    spec = _find()
    if not (spec and spec.origin and spec.loader):
        return "its extension is not built for this Python. Run `pip install .` in the checkout"
    try:
        native = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
    except (ImportError, OSError) as error:
        return (
            f"its extension did not load ({error}). Reinstall jaxint8, and check that the system "
            "has libgomp. If you built it with a oneDNN of your own, put that on LD_LIBRARY_PATH"
        )
    return sys.modules.setdefault(_MODULE, native)


def without_handlers() -> ModuleType | None:
    """Returns the extension without registering its XLA handlers, or None if it does not load."""
    native = _import()
    return None if isinstance(native, str) else native


def _jaxlib_ffi_version() -> tuple[int, ...]:
    """Returns the FFI version in jaxlib's header, or () if there is no header."""
    with contextlib.suppress(OSError):
        header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
        return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    return ()


@functools.cache
def _register(native: ModuleType) -> None:
    handlers = native.handlers()
    targets = dict.fromkeys(_RETIRED, handlers.pop("retired"))
    for name, handler in (targets | {target(name): own for name, own in handlers.items()}).items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")


def register_early() -> None:
    """Registers the handlers at import, so that exported programs run. It starts no JAX backend.

    Registration is queued until a CPU client exists, and a handler refused then would break all of
    JAX. So an untried jaxlib first gets a client that is thrown away, and then refuses at once.
    """
    native, version = _import(), _jaxlib_ffi_version()
    if isinstance(native, str) or () < version < native.FFI_VERSION:
        return
    with contextlib.suppress(Exception):  # It is raised again on first use.
        if not () < version <= _NEWEST_TRIED_FFI:
            importlib.import_module("jaxlib.xla_client").make_cpu_client(num_devices=1)
        _register(native)
        limit_threads(native)


def limit_threads(native: ModuleType) -> None:
    native.limit_threads(known.threads if (known := threads.pool_limit()) else 0)


@functools.cache
def load() -> ModuleType | str:
    """Returns the extension with its handlers registered, or a string that says why it cannot."""
    native = _import()
    if isinstance(native, str):
        return native
    unsupported = (
        f"jaxint8 cannot use jaxlib {jaxlib.__version__}: {{}}. Upgrade jax and install the "
        "latest jaxint8, or set JAXINT8_BACKEND=xla."
    )
    if () < _jaxlib_ffi_version() < native.FFI_VERSION:
        raise RuntimeError(unsupported.format("it is older than the headers of this build"))
    try:
        jax.devices("cpu")  # Once the backend runs, a refusal is raised here and harms nothing.
    except RuntimeError:
        return "JAX has no CPU backend"
    try:
        _register(native)
    except Exception as error:
        raise RuntimeError(unsupported.format(f"it refused the handlers ({error})")) from error
    return native
