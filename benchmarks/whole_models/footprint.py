"""The time and the peak memory of quantizing and of loading, each in a new process."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxint8
from benchmarks.whole_models.tables import table


def _sizes(name: str) -> Any:
    from examples.models.llama import Sizes

    return Sizes() if name == "smollm2" else Sizes(32000, 2048, 5632, 28, 32, 4)


def _peak_bytes() -> int:
    """The peak resident size of the process. Linux reports it in KiB."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _random_in_bfloat16(sizes: Any) -> Any:
    """A random Llama, made an array at a time so that no float32 model sets the peak memory."""
    from examples.models import llama

    graph, shapes = nnx.split(llama.definition(sizes))
    rng = np.random.default_rng(0)

    def random(like: Any) -> Any:
        if like.ndim == 1:
            return jnp.ones(like.shape, jnp.bfloat16)
        inputs = sizes.width if like.shape[0] == sizes.vocabulary else like.shape[0]
        values = rng.standard_normal(like.shape, np.float32)
        values *= inputs**-0.5
        return jnp.array(values.astype(jnp.bfloat16)).block_until_ready()

    return nnx.merge(graph, jax.tree.map(random, shapes))


def _quantize(name: str, weights: str, path: Path) -> list[str]:
    from examples.models import llama

    if name == "smollm2":
        model, _, batches, *_ = llama.load()
    else:
        model = _random_in_bfloat16(_sizes(name))
        batches = list(np.random.default_rng(0).integers(0, 32000, (8, 2, 128), np.int32))
    start, cpu = time.perf_counter(), time.process_time()
    qmodel = jaxint8.quantize(model, data=batches, weights=weights)
    took, cpu, peak = time.perf_counter() - start, time.process_time() - cpu, _peak_bytes()
    jaxint8.save(path, qmodel)
    report = jaxint8.report(qmodel)
    return [
        f"{report.float_bytes / 1e9:.2f} GB",
        f"{report.int8_share:.0%}",
        f"{took:.0f} s",
        f"{cpu:.0f} s",
        f"{peak / 1e9:.2f} GB",
        f"{_peak_bytes() / 1e9:.2f} GB",
    ]


def _load(name: str, path: Path) -> list[str]:
    from examples.models import llama

    definition = llama.definition(_sizes(name))
    if name != "smollm2":
        graph, shapes = nnx.split(definition)
        halved = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), shapes)
        definition = nnx.merge(graph, halved)
    start, before = time.perf_counter(), _peak_bytes()
    jaxint8.load(path, definition)
    took, grown = time.perf_counter() - start, _peak_bytes() - before
    return [f"{path.stat().st_size / 1e9:.2f} GB", f"{took:.1f} s", f"{grown / 1e9:.2f} GB"]


def _in_a_new_process(function: Callable[..., list[str]], *arguments: Any) -> list[str]:
    # A child of the fork server does not start with this process's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def measure(name: str, path: Path) -> str:
    """A table in Markdown. The model in INT8 is left at `path`."""
    header = [
        "Model",
        "Weights",
        "Float weights",
        "Work in integers",
        "`quantize`",
        "Its CPU time",
        "Its process's peak",
        "After `save`",
        "File",
        "`load`",
        "It adds",
    ]
    rows = []
    for weights in ("int4", "int8"):
        cells = _in_a_new_process(_quantize, name, weights, path)
        rows.append([name, weights, *cells, *_in_a_new_process(_load, name, path)])
    return table(header, rows[::-1])
