"""A language model as it is served: a token at a time from a Python loop, after a prompt."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxint8
from benchmarks.peers import UnavailableError
from benchmarks.peers.llama_cpp import LlamaCpp, importance_matrix
from benchmarks.timing import race
from benchmarks.whole_models import footprint
from benchmarks.whole_models.measure import mean_divergence
from benchmarks.whole_models.tables import milliseconds, table
from examples import stream
from examples.models import _pydoc_text, llama

Extend = Callable[[np.ndarray, int], np.ndarray]
# The cache's capacity, the tokens already in it, and the new ones.
_CASES = {
    "A token at position 128": (256, 128, 1),
    "A token at position 2,000": (2048, 2000, 1),
    "A prompt of 128": (256, 0, 128),
}
_WINDOWS, _WINDOW = 3, 512
_FLOAT, _INT8, _INT4 = "Flax FP32", "jaxint8 int8", "jaxint8 int4"
_Q8, _Q4 = "llama.cpp Q8_0", "llama.cpp Q4_0"
_PAIRS = [(_INT8, _FLOAT), (_INT8, _Q8), (_INT4, _INT8), (_INT4, _Q4)]
# Catches logits that are garbage. At four bits, those of a deep random model correlate only 0.76.
_MIN_CORRELATION = 0.5


@dataclass(frozen=True)
class Form:
    """One contestant. Each of its `sessions` takes a cache capacity, and the fastest counts."""

    bits_per_weight: float | None
    logits: Callable[[np.ndarray, int], np.ndarray]  # After each of ids [T], from an index on.
    sessions: Sequence[Callable[[int], Extend]]


def _session(model: llama.Llama, step: Callable[..., Any], capacity: int) -> Extend:
    cache = model.empty_cache(capacity)

    def extend(ids: np.ndarray, start: int) -> np.ndarray:
        nonlocal cache
        logits, cache = step(ids, start, cache, ids.size - 1)
        return np.asarray(logits)

    return extend


def _in_jax(model: llama.Llama, bits_per_weight: float | None) -> Form:
    forward = jax.jit(lambda model, ids: model(ids))
    return Form(
        bits_per_weight,
        lambda ids, first: np.asarray(forward(model, ids[None]))[0, first:],
        [partial(_session, model, stream.compiled(model))],
    )


def _ours(qmodel: llama.Llama) -> Form:
    return _in_jax(qmodel, jaxint8.report(qmodel).bits_per_weight)


def _theirs(model: llama.Llama, batches: Sequence[Any]) -> dict[str, Form]:
    try:
        peers = {_Q8: LlamaCpp(model, "Q8_0")}
    except UnavailableError as reason:
        print(f"Skipping llama.cpp: {reason}.", file=sys.stderr)
        return {}
    peers[_Q4] = LlamaCpp(model, "Q4_0", importance_matrix(model, np.concatenate(batches)))
    return {
        name: Form(
            peer.bits_per_weight,
            peer.logits,
            [partial(peer.session, flash=flash) for flash in (False, True)],
        )
        for name, peer in peers.items()
    }


def _token_ids(text_file: Path | None) -> np.ndarray:
    text = text_file.read_text(encoding="utf-8") if text_file else _pydoc_text.texts()[1]
    ids = np.array(llama.tokenizer().encode(text).ids, np.int32)
    needed = max(_WINDOWS * _WINDOW, *(start + count for _, start, count in _CASES.values()))
    if ids.size < needed:
        raise ValueError(f"--text needs at least {needed:,} tokens, but has {ids.size:,}.")
    return ids


def _divergences(forms: Mapping[str, Form], ids: np.ndarray) -> dict[str, float]:
    """Returns KL divergences over the second half of each window, as `llama-perplexity` does."""
    totals = {name: 0.0 for name in forms if name != _FLOAT}
    for window in ids[: _WINDOWS * _WINDOW].reshape(_WINDOWS, _WINDOW):
        expected = forms[_FLOAT].logits(window, _WINDOW // 2)
        for name in totals:
            totals[name] += mean_divergence(forms[name].logits(window, _WINDOW // 2), expected)
    return {name: total / _WINDOWS for name, total in totals.items()}


def _times(
    forms: Mapping[str, Form], ids: np.ndarray, case: str, seconds: float
) -> dict[str, float]:
    """Each form's seconds, after checking that its logits follow those of the first form."""
    capacity, start, count = _CASES[case]
    print(case, file=sys.stderr)
    calls: dict[str, Callable[[], Any]] = {}
    expected = None
    for name, form in forms.items():
        for number, session in enumerate(form.sessions):
            extend = session(capacity)
            if start:
                extend(ids[None, :start], 0)
            call = calls[f"{name} {number}"] = partial(extend, ids[None, start:][:, :count], start)
            logits = np.array(call())
            expected = logits if expected is None else expected
            if not (found := np.corrcoef(logits, expected)[0, 1]) >= _MIN_CORRELATION:
                raise RuntimeError(f"{case}: the logits of {name} correlate only {found:.2f}")
    times = race(calls, seconds)
    return {
        name: min(times[f"{name} {number}"] for number in range(len(form.sessions)))
        for name, form in forms.items()
    }


def comparison(forms: Mapping[str, Form], ids: np.ndarray, seconds: float) -> Iterator[str]:
    """A table of each form's size, loss and times, and one of speed-ups."""
    divergences = {name: f"{own:.4f}" for name, own in _divergences(forms, ids).items()}
    races = [_times(forms, ids, case, seconds) for case in _CASES]
    rows = [
        [name, f"{form.bits_per_weight:.2f}", divergences.get(name, "")]
        + [milliseconds(times[name]) for times in races]
        for name, form in forms.items()
    ]
    yield table(["SmolLM2-135M", "Bits a weight", "KL", *_CASES], rows)
    rows = [
        [f"{ours} against {rival}", *(f"{times[rival] / times[ours]:.2f}x" for times in races)]
        for ours, rival in _PAIRS
        if rival in forms
    ]
    yield table(["Speed of", *_CASES], rows)


def smollm2(text_file: Path | None, seconds: float) -> Iterator[str]:
    """Yields paragraphs of Markdown on SmolLM2's loss and speed."""
    ids = _token_ids(text_file)
    model, _, batches, *_ = llama.load()
    quantize = partial(jaxint8.quantize, model, calibration=jaxint8.calibrate(model, data=batches))
    forms = {
        _FLOAT: _in_jax(model, 32),
        _INT8: _ours(quantize(**stream.OPTIONS["int8"])),
        _INT4: _ours(quantize(**stream.OPTIONS["int4"])),
    }
    yield (
        f"Times are milliseconds. KL is the mean divergence from {_FLOAT} over the second halves "
        f"of {_WINDOWS} windows of {_WINDOW} tokens of "
        f"{text_file.name if text_file else 'help topics that calibration did not see'}. "
        "Calibration, and the importance matrix of Q4_0, use Python's help topics."
    )
    yield from comparison(forms | _theirs(model, batches), ids, seconds)


def random_llama(sizes: llama.Sizes) -> llama.Llama:
    """Returns a Llama whose matrices are views of one random array, to save time and memory."""
    graph, state = nnx.split(llama.definition(sizes))
    shapes, structure = jax.tree.flatten(state)
    rng = np.random.default_rng(0)
    pool = 0.02 * rng.standard_normal(2 * max(own.size for own in shapes), np.float32)
    aligned = np.arange(-pool.ctypes.data % 64 // 4, pool.size // 2, 16)  # JAX copies other views.

    def filled(own: Any) -> jax.Array:
        if own.ndim == 1:
            return jax.numpy.ones(own.shape)
        view = pool[rng.choice(aligned) :][: own.size].reshape(own.shape)
        return jax.device_put(view, may_alias=True)

    return nnx.merge(graph, jax.tree.unflatten(structure, map(filled, shapes)))


def from_shapes(model: llama.Llama, weights: str) -> llama.Llama:
    shapes = [jax.ShapeDtypeStruct((1, 8), np.int32)]
    return jaxint8.quantize(model, data=shapes, **stream.OPTIONS[weights])


def large_tokens(seconds: float) -> Iterator[str]:
    model, case = random_llama(llama.Sizes(32000, 2048, 5632, 28, 32, 4)), next(iter(_CASES))
    forms = {_INT8: _ours(from_shapes(model, "int8")), _INT4: _ours(from_shapes(model, "int4"))}
    ids = np.random.default_rng(0).integers(0, model.sizes.vocabulary, 256, np.int32)
    times = _times(forms, ids, case, seconds)
    rows = [
        [
            name,
            f"{form.bits_per_weight:.2f}",
            milliseconds(times[name]),
            f"{times[_INT8] / times[name]:.2f}x",
        ]
        for name, form in forms.items()
    ]
    yield "A Llama of 1.3 billion random weights, quantized from shapes. Times are milliseconds."
    yield table(["Form", "Bits a weight", case, "Speed against int8"], rows)


def cost_of_quantizing(name: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield footprint.measure(name, Path(folder, "model"))
