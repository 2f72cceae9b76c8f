"""The time and the peak memory of quantizing and of loading, each in a new process."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

import jaxint8
from benchmarks.whole_models.tables import table


def _sizes(name: str) -> Any:
    from examples.models.llama import Sizes

    return Sizes() if name == "smollm2" else Sizes(32000, 2048, 5632, 28, 32, 4)


def _peak_bytes() -> int:
    """On Linux."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _quantize(name: str, path: Path) -> list[str]:
    from examples.models import llama

    if name == "smollm2":
        model, _, batches, *_ = llama.load()
    else:
        model = llama.Llama(_sizes(name), nnx.Rngs(0))
        batches = list(np.random.default_rng(0).integers(0, 32000, (8, 2, 128), np.int32))
    start = time.perf_counter()
    qmodel = jaxint8.quantize(model, data=batches)
    took, peak = time.perf_counter() - start, _peak_bytes()
    jaxint8.save(path, qmodel)
    report = jaxint8.report(qmodel)
    return [
        f"{report.float_bytes / 1e9:.2f} GB",
        f"{report.int8_share:.0%}",
        f"{took:.0f} s",
        f"{peak / 1e9:.2f} GB",
    ]


def _load(name: str, path: Path) -> list[str]:
    from examples.models import llama

    definition = llama.definition(_sizes(name))
    start, before = time.perf_counter(), _peak_bytes()
    jaxint8.load(path, definition)
    took, grown = time.perf_counter() - start, _peak_bytes() - before
    return [f"{path.stat().st_size / 1e9:.2f} GB", f"{took:.1f} s", f"{grown / 1e9:.2f} GB"]


def _in_a_new_process(function: Callable[..., list[str]], *arguments: Any) -> list[str]:
    # A child of the fork server does not start with this process's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def measure(name: str, path: Path) -> str:
    """A table in Markdown. The quantized model is left at `path`."""
    header = [
        "Model",
        "Float weights",
        "Work in INT8",
        "`quantize`",
        "Its process's peak",
        "File",
        "`load`",
        "It adds",
    ]
    cells = [cell for step in (_quantize, _load) for cell in _in_a_new_process(step, name, path)]
    return table(header, [[name, *cells]])
