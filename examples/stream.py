"""Streams an answer from SmolLM2-135M-Instruct with weights of 8 or 4 bits.

    python -m examples.stream "Why is the sky blue?"
    python -m examples.stream --weights int4 "Why is the sky blue?"

The first run downloads and quantizes the model, and keeps the result and the compiled programs.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from tokenizers.decoders import DecodeStream

import jaxint8
from examples.models import llama

BUCKET = 64  # Prompts go in pieces of this length, so that one program serves them all.
OPTIONS: dict[str, dict[str, Any]] = {
    "int8": {},
    # The embedding table is also the output head, so it keeps 8 bits, as in llama.cpp. Under the
    # default tolerance, the accuracy guard would move half of the other layers back to 8 bits too.
    "int4": dict(weights="int4", rules=[jaxint8.Rule("tokens", weights="int8")], tolerance=None),
}


def quantized(folder: Path, weights: str) -> llama.Llama:
    if not (path := folder / f"smollm2-{weights}.safetensors").exists():
        model, _, batches, *_ = llama.load()
        jaxint8.save(path, jaxint8.quantize(model, data=batches, **OPTIONS[weights]))
    return jaxint8.load(path, llama.definition())


def compiled(model: llama.Llama) -> Callable[..., Any]:
    """Compiles `model.extend` so that it updates the cache in place, flattening the model once."""
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)

    @partial(jax.jit, donate_argnames="cache")
    def extend(weights: Any, ids: Any, start: Any, cache: llama.Cache, last: Any) -> Any:
        return nnx.merge(graph, jax.tree.unflatten(structure, weights)).extend(
            ids, start, cache, last
        )

    return partial(extend, weights)


def stream(
    extend: Callable[..., Any], cache: llama.Cache, prompt: Sequence[int], most_tokens: int
) -> Iterator[int]:
    """Yields the answer's tokens by greedy decoding."""
    for start in range(0, len(prompt), BUCKET):
        piece = prompt[start : start + BUCKET]
        # The padding is cached too, but is overwritten before any token can see it.
        ids = np.pad(np.array([piece], np.int32), [(0, 0), (0, BUCKET - len(piece))])
        logits, cache = extend(ids, start, cache, len(piece) - 1)
    for start in range(len(prompt), len(prompt) + most_tokens):
        if (token := int(np.argmax(np.asarray(logits)))) == llama.END_OF_TURN:
            return
        # Dispatched first, so that it runs while the caller handles the token.
        logits, cache = extend(np.array([[token]], np.int32), start, cache, 0)
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.stream",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("question")
    parser.add_argument(
        "--weights", choices=OPTIONS, default="int8", help="int4 is faster, and less faithful"
    )
    parser.add_argument("--tokens", type=int, default=200, help="the answer's maximum length")
    parser.add_argument(
        "--folder", type=Path, default=Path("build/stream"), help="where to cache the model"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    model, tokenizer = quantized(options.folder, options.weights), llama.tokenizer()
    jax.config.update("jax_compilation_cache_dir", str(options.folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    turn = f"<|im_start|>user\n{options.question}<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer.encode(turn).ids
    # A power of two, as each capacity is compiled anew. Its empty slots cost no time.
    capacity = max(2048, 1 << (len(prompt) + BUCKET + options.tokens).bit_length())
    text, times = DecodeStream(skip_special_tokens=True), []
    for token in stream(compiled(model), model.empty_cache(capacity), prompt, options.tokens):
        print(text.step(tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if len(times) > 1:
        print(f"{1 / np.median(np.diff(times)):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
