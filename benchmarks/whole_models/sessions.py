"""A language model under `jax.jit` with a donated cache, and a race between several of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxint8
from benchmarks.timing import race
from benchmarks.whole_models.measure import mean_divergence
from benchmarks.whole_models.tables import milliseconds
from examples.models import _pydoc_text, llama

Step = Callable[[Any, Any, Any, Any], tuple[Any, Any]]
"""Maps parameters, ids, the first id's position and a cache to the last logits and the cache."""

POSITION = 128


class Session:
    """A jitted model and its cache. A call caches `ids` at `start`, and gives the last logits."""

    def __init__(self, step: Step, params: Any, cache: Any) -> None:
        self._params, self._cache = params, cache
        self._jitted = jax.jit(step, donate_argnums=3)

    @classmethod
    def quantized(cls, step: Step, params: Any, cache: Any) -> "Session":
        """Quantizes from shapes, so that every spelling of a model gets the same INT8 weights."""
        batch = jax.eval_shape(lambda *a: a, np.zeros((1, 8), np.int32), np.int32(0), cache)
        qstep, qparams = jaxint8.quantize(step, params, data=[batch])
        return cls(qstep, qparams, cache)

    def __call__(self, ids: np.ndarray, start: int) -> np.ndarray:
        logits, self._cache = self._jitted(self._params, ids, np.int32(start), self._cache)
        return np.asarray(logits)

    def compile_anew(self) -> None:
        """Traces and compiles one token's step, with nothing kept from earlier ones."""
        jax.clear_caches()
        ids = np.zeros((1, 1), np.int32)
        self._jitted.lower(self._params, ids, np.int32(0), self._cache).compile()


def text_and_logits(model: llama.Llama) -> tuple[np.ndarray, np.ndarray]:
    """A prompt and one more token, and the float model's logits after each of the two."""
    _, held_out = _pydoc_text.texts()
    ids = np.array([llama.tokenizer().encode(held_out).ids[: POSITION + 1]], np.int32)
    return ids, np.array(jax.jit(lambda model, ids: model(ids)[0, -2:])(model, ids), float)


def race_steps(
    sessions: Mapping[str, Session], ids: np.ndarray, start: int, expected: Any, seconds: float
) -> dict[str, tuple[float, str]]:
    """Each session's seconds for the ids from `start` on, and its cell for a table."""
    calls = {name: partial(session, ids[:, start:], start) for name, session in sessions.items()}
    divergences = {}
    for name, session in sessions.items():
        if start:
            session(ids[:, :start], 0)
        divergences[name] = mean_divergence(calls[name]().astype(float).ravel(), expected)
    times = race(calls, seconds)
    return {n: (times[n], f"{milliseconds(times[n])} ({divergences[n]:.4f})") for n in sessions}
