"""One Llama in the spellings of JAX's libraries, each against the float32 Python loop."""

import sys
from collections.abc import Iterator

import jax.numpy as jnp

from benchmarks.timing import race
from benchmarks.whole_models.decoder import Decoder
from benchmarks.whole_models.sessions import POSITION, Session, race_steps, text_and_logits
from benchmarks.whole_models.tables import table
from examples.models import llama

_CAPACITY = 2048


def _decoders(sizes: llama.Sizes) -> dict[str, Decoder]:
    """Returns the decoders by name. The first is the baseline for the others."""
    return {
        "float32, Python loop": Decoder(sizes),
        "bfloat16, Python loop": Decoder(sizes, jnp.bfloat16),
        "float32, scan": Decoder(sizes, jnp.float32, "scan"),
        "bfloat16, scan": Decoder(sizes, jnp.bfloat16, "scan"),
        "bfloat16, scan with the cache in its carry": Decoder(sizes, jnp.bfloat16, "carry"),
    }


def _compile_row(name: str, in_float: Session, quantized: Session) -> list[str]:
    times = race({"float": in_float.compile_anew, "int8": quantized.compile_anew}, seconds=0)
    figures = times["float"], times["int8"], times["int8"] / times["float"]
    return [name, *(f"{figure:.2f}" for figure in figures)]


def paragraphs(seconds: float) -> Iterator[str]:
    model = llama.pretrained()
    ids, (after_prompt, after_token) = text_and_logits(model)
    sessions, compile_rows = {}, []
    for name, decoder in _decoders(model.sizes).items():
        print(f"SmolLM2, {name}", file=sys.stderr)
        params, cache = decoder.params_of(model), decoder.empty_cache(_CAPACITY)
        sessions[name] = Session.quantized(decoder, params, cache)
        if decoder.blocks != "loop":
            compile_rows.append(_compile_row(name, Session(decoder, params, cache), sessions[name]))
    rows = {name: [name] for name in sessions}
    for results in (
        race_steps(sessions, ids, POSITION, after_token, seconds),
        race_steps(sessions, ids[:, :POSITION], 0, after_prompt, seconds),
    ):
        baseline, _ = next(iter(results.values()))
        for name, (time, cell) in results.items():
            rows[name] += [cell, f"{time / baseline:.2f}"]
    yield (
        f"SmolLM2-135M as a plain function, quantized from shapes, with a cache of {_CAPACITY:,}. "
        "Milliseconds, with the KL divergence from Flax FP32 in brackets."
    )
    token, prompt = f"A token at position {POSITION}", f"A prompt of {POSITION}"
    yield table(["Spelling", token, "Times the first", prompt, "Times the first"], [*rows.values()])
    yield "Seconds to trace and compile one token's step."
    yield table(["Spelling", "In float", "Quantized", "Times as long"], compile_rows)
