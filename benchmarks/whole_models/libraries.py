"""Models of transformers 4 and keras-hub, unchanged, against twins that are easier to fuse."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.peers import UnavailableError, require
from benchmarks.whole_models import twins
from benchmarks.whole_models.decoder import Decoder
from benchmarks.whole_models.sessions import POSITION, Session, race_steps, text_and_logits
from benchmarks.whole_models.subject import Variant
from benchmarks.whole_models.tables import table
from examples.models import llama

os.environ["KERAS_BACKEND"] = "jax"

# MiniLM-L12's sizes.
_VOCABULARY, _BLOCKS, _HEADS, _WIDTH, _INNER_WIDTH = 30522, 12, 12, 384, 1536
_TOKENS, _PADDING = 512, 12
_CAPACITY = 1024


def _transformers_bert() -> tuple[Variant, Variant]:
    """Returns transformers' BERT, and a twin that skips its mask for each attention head."""
    require("transformers.models.bert.modeling_flax_bert")
    from transformers import BertConfig, FlaxBertModel

    model: Any = FlaxBertModel(BertConfig(_VOCABULARY, _WIDTH, _BLOCKS, _HEADS, _INNER_WIDTH))

    def stock(params: Any, ids: Any, mask: Any) -> Any:
        return model(ids, mask, params=params).last_hidden_state

    def without_head_mask(params: Any, ids: Any, mask: Any) -> Any:
        return model.module.apply({"params": params}, ids, mask).last_hidden_state

    return Variant(stock, model.params), Variant(without_head_mask, model.params)


def _keras_hub_bert() -> tuple[Variant, Variant]:
    """Returns keras-hub's BERT, and a twin with no dropout, whose attention is spelled simply."""
    require("keras_hub")
    from keras_hub.models import BertBackbone

    def variant(**options: float) -> Variant:
        net = BertBackbone(_VOCABULARY, _BLOCKS, _HEADS, _WIDTH, _INNER_WIDTH, **options)

        def encode(weights: Any, ids: Any, mask: Any) -> Any:
            inputs = {"token_ids": ids, "segment_ids": jnp.zeros_like(ids), "padding_mask": mask}
            return net.stateless_call(*weights, inputs)[0]["sequence_output"]

        groups = net.trainable_variables, net.non_trainable_variables
        return Variant(encode, [[variable.value for variable in group] for group in groups])

    return variant(), variant(dropout=0.0)


def berts(seconds: float) -> Iterator[str]:
    ids = np.random.default_rng(0).integers(1, _VOCABULARY, (1, _TOKENS), np.int32)
    mask = (np.arange(_TOKENS) < _TOKENS - _PADDING).astype(np.int32)[None]
    batch, rows = (ids * mask, mask), []
    for name, build in {"transformers": _transformers_bert, "keras-hub": _keras_hub_bert}.items():
        print(f"BERT, {name}", file=sys.stderr)
        try:
            original, twin = build()
        except UnavailableError as reason:
            print(f"Skipping {name}: {reason}.", file=sys.stderr)
            continue
        ours, twin = twins.from_shapes(original, batch), twins.from_shapes(twin, batch)
        rows.append([name, *twins.cells(original, ours, twin, batch, seconds)])
    yield (
        f"Stock BERTs of MiniLM-L12's size with random weights, at {_TOKENS} tokens. The twin has "
        "no head mask in transformers, and a dropout of 0 in keras-hub. Milliseconds, with the "
        "mean cosine to FP32 in brackets."
    )
    yield table(["BERT of", *twins.HEADER], rows)


def _keras_hub_llama(model: llama.Llama) -> Session:
    """keras-hub's `LlamaCausalLM` with the weights of `model`, stepped as `generate` steps it."""
    import keras
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    sizes = model.sizes
    backbone = LlamaBackbone(
        vocabulary_size=sizes.vocabulary,
        num_layers=sizes.blocks,
        num_query_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        hidden_dim=sizes.width,
        intermediate_dim=sizes.inner_width,
        rope_max_wavelength=llama.ROTARY_BASE,
        layer_norm_epsilon=llama.EPSILON,
        tie_word_embeddings=True,
    )
    net, params = LlamaCausalLM(backbone), Decoder(sizes).params_of(model)
    order = "query", "key", "value", "out", "attention_norm", "up", "gate", "down", "mlp_norm"
    blocks = (block[name] for block in params["blocks"] for name in order)
    backbone.set_weights([params["tokens"], *blocks, params["norm"]])

    def step(weights: Any, ids: Any, start: Any, cache: Any) -> tuple[Any, Any]:
        with keras.StatelessScope(list(zip(net.variables, weights, strict=True))):
            logits, _, cache = net.call_with_cache(ids, cache, start)
        return logits[:, -1], cache

    cache = jnp.zeros((1, sizes.blocks, 2, _CAPACITY, sizes.key_heads, sizes.head_width))
    return Session.quantized(step, [variable.value for variable in net.variables], cache)


def keras_llama(seconds: float) -> Iterator[str]:
    try:
        require("keras_hub")
    except UnavailableError as reason:
        print(f"Skipping keras-hub's Llama: {reason}.", file=sys.stderr)
        return
    model = llama.pretrained()
    ids, (_, expected) = text_and_logits(model)
    decoder = Decoder(model.sizes)
    sessions = {
        "keras-hub": _keras_hub_llama(model),
        "own": Session.quantized(decoder, decoder.params_of(model), decoder.empty_cache(_CAPACITY)),
    }
    results = race_steps(sessions, ids, POSITION, expected, seconds)
    (theirs, their_cell), (own, own_cell) = results.values()
    yield (
        f"SmolLM2-135M quantized from shapes, with a cache of {_CAPACITY:,}. Milliseconds, with "
        "the KL divergence from Flax FP32 in brackets."
    )
    row = [f"A token at position {POSITION}", their_cell, own_cell, f"{theirs / own:.2f}"]
    yield table(["Llama", "In keras-hub", "As a plain function", "Times as long"], [row])
