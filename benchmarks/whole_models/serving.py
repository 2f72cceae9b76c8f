"""A language model as it is served: a token at a time from a Python loop, after a prompt."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxint8
from benchmarks.peers import UnavailableError
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.timing import race
from benchmarks.whole_models import footprint
from benchmarks.whole_models.measure import mean_divergence
from benchmarks.whole_models.tables import milliseconds, table
from jaxint8 import ops

Extend = Callable[[np.ndarray, int], np.ndarray]
# The cache's capacity, the tokens already in it, and the new ones.
_CASES = {
    "One token at position 128": (256, 128, 1),
    "One token at position 2,000": (2048, 2000, 1),
    "A prompt of 128 tokens": (256, 0, 128),
}


def _session(model: Any, capacity: int) -> Extend:
    from examples.stream import compiled

    step, cache = compiled(model), model.empty_cache(capacity)

    def extend(ids: np.ndarray, start: int) -> np.ndarray:
        nonlocal cache
        logits, cache = step(ids, start, cache, ids.size - 1)
        return np.asarray(logits)

    return extend


def _floor(depth: int, size: int) -> Callable[[], object]:
    """One product of one row, which reads `size` bytes."""
    values = np.random.default_rng(0).integers(-30, 30, (depth, size // depth), np.int8)
    weights, dense = ops.pack(values, np.ones(size // depth, np.float32)), jax.jit(ops.dense)
    return lambda: np.asarray(dense(np.ones((1, depth), np.float32), weights))


def _speeds(model: Any, qmodel: Any, ids: np.ndarray, seconds: float) -> str:
    sessions: dict[str, Callable[[int], Extend]] = {
        "Flax FP32": partial(_session, model),
        "jaxint8": partial(_session, qmodel),
    }
    try:
        sessions["llama.cpp Q8_0"] = LlamaCpp(model).session
    except UnavailableError as reason:
        print(f"Skipping llama.cpp: {reason}.", file=sys.stderr)
    weights = sum(leaf.size for leaf in jax.tree.leaves(model) if leaf.ndim > 1)
    rows = []
    for name, (capacity, start, count) in _CASES.items():
        print(f"SmolLM2, {name}", file=sys.stderr)
        calls: dict[str, Callable[[], Any]] = {}
        for contestant, session in sessions.items():
            extend = session(capacity)
            if start:
                extend(ids[:, :start], 0)
            calls[contestant] = partial(extend, ids[:, start : start + count], start)
        logits = {contestant: np.array(call(), float) for contestant, call in calls.items()}
        if count == 1:
            cached = sum(leaf.nbytes for leaf in jax.tree.leaves(model.empty_cache(start)))
            calls["floor"] = _floor(model.sizes.width, weights + cached * (start > 128))
        times = race(calls, seconds)
        divergences = {own: mean_divergence(logits[own], logits["Flax FP32"]) for own in sessions}
        cells = [f"{milliseconds(times[own])} ({divergences[own]:.4f})" for own in sessions]
        ratios = [f"{times[own] / times['jaxint8']:.2f}x" for own in sessions if own != "jaxint8"]
        floor = f"{times['jaxint8'] / times['floor']:.2f}" if count == 1 else ""
        rows.append([name, cells[0].split()[0], *cells[1:], *ratios, floor])
    against = [f"vs {own}" for own in sessions if own != "jaxint8"]
    return table(["SmolLM2-135M", *sessions, *against, "Times the floor"], rows)


def smollm2(seconds: float) -> Iterator[str]:
    """Paragraphs of Markdown."""
    from examples.models import llama

    with tempfile.TemporaryDirectory() as folder:
        yield footprint.measure("smollm2", path := Path(folder, "model"))
        qmodel = jaxint8.load(path, llama.definition())
    example = llama.load()
    yield (
        "Milliseconds, with the KL divergence from Flax FP32 in brackets. The floor is one "
        "`ops.dense` that reads as many bytes as the weights, and at position 2,000 the cache too."
    )
    ids = np.concatenate(example.eval_batches, None)[None]
    yield _speeds(example.model, qmodel, ids, seconds)


def large_llama(seconds: float) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield footprint.measure("llama-1.3b", Path(folder, "model"))
