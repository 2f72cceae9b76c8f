"""Pretrained transformer encoders, as transformers 4 writes them: MiniLM, BERT base and Whisper.

The peers' models are built from the same checkpoints by way of the linen ports in examples/models.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from benchmarks.peers import onnx_runtime
from benchmarks.whole_models import onnx_encoders
from benchmarks.whole_models.inputs import speech, token_batches
from benchmarks.whole_models.subject import Batch, Subject, Variant

_CALIBRATION_ROWS = 32
_CALIBRATION_BATCH = 8
_HELD_OUT_ROWS = 32


def _stock(class_name: str, repository: str, **options: Any) -> Any:
    """Returns a model of transformers, from the safetensors file that the ports also read."""
    import transformers
    from huggingface_hub import hf_hub_download

    hf_hub_download(repository, "config.json")
    folder = Path(hf_hub_download(repository, "model.safetensors")).parent
    return getattr(transformers, class_name).from_pretrained(folder, **options)


def _sentence_encoder(dtype: Any) -> Variant:
    """MiniLM with the mean pooling and normalization that sentence-transformers adds."""
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    net = _stock("FlaxBertModel", repository, dtype=dtype, add_pooling_layer=False)

    def embed(params: Any, ids: Any, mask: Any) -> Any:
        pooled = (net(ids, mask, params=params).last_hidden_state * mask[..., None]).sum(1)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)

    return Variant(embed, net.to_bf16(net.params) if dtype == jnp.bfloat16 else net.params)


def minilm() -> Subject:
    import onnx
    from huggingface_hub import hf_hub_download

    from examples.models import minilm_ports as ports
    from examples.models.minilm import pretrained

    model, variables, tokenize = pretrained()
    exported = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    onnx_encoders.add_pooling(exported)
    stock, params = _sentence_encoder(jnp.float32), variables["params"]
    return Subject(
        "minilm",
        stock.model,
        stock.variables,
        *_text(tokenize, [(1, 16), (1, 128), (32, 32), (8, 256)], _HELD_OUT_ROWS),
        exported,
        onnx_encoders.token_feed,
        _fuse_and_quantize,
        variants={
            "linen": lambda: Variant(model, variables),
            "function": lambda: Variant(ports.embed, params),
            "equinox": lambda: Variant(
                ports.embed_in_equinox, ports.in_equinox(params), is_pytree=True
            ),
            "bfloat16": lambda: _sentence_encoder(jnp.bfloat16),
        },
    )


def bert() -> Subject:
    from examples.models.bert import EPSILON, pretrained

    model, variables, tokenize = pretrained()
    net = _stock("FlaxBertModel", "google-bert/bert-base-uncased", add_pooling_layer=False)
    return Subject(
        "bert",
        lambda params, ids, mask: net(ids, mask, params=params).last_hidden_state,
        net.params,
        # Each token is compared, so a few rows are plenty.
        *_text(tokenize, [(1, 128), (8, 128)], held_out_rows=8),
        onnx_encoders.bert(variables["params"], EPSILON),
        onnx_encoders.token_feed,
        _fuse_and_quantize,
        variants={"linen": lambda: Variant(model, variables)},
    )


def whisper() -> Subject:
    """Whisper tiny's encoder, on the log-mel frames of synthesized speech, with channels first."""
    from examples.models.whisper import EPSILON, POSITIONS, SAMPLE_RATE, SAMPLES, pretrained

    model, variables, log_mel = pretrained()
    net = _stock("FlaxWhisperModel", "openai/whisper-tiny")

    def batches(held_out: bool) -> list[Batch]:
        return [(log_mel(clip).mT.copy(),) for clip in speech(SAMPLES, SAMPLE_RATE, held_out)]

    return Subject(
        "whisper",
        lambda params, frames: net.encode(frames, params=params).last_hidden_state,
        {"encoder": net.params["encoder"]},
        batches(held_out=False),
        {f"1 x {POSITIONS:,}": batches(held_out=True)},
        onnx_encoders.whisper(variables["params"], EPSILON),
        lambda frames: {"x": frames},
        _quantize_speech,
        variants={"linen": lambda: Variant(model, variables, lambda batch: (batch[0].mT,))},
    )


def _text(
    tokenize: Callable[..., Batch], shapes: Sequence[tuple[int, int]], held_out_rows: int
) -> tuple[list[Batch], dict[str, list[Batch]]]:
    """Returns calibration batches, split equally by length, and held-out ones for each shape."""
    lengths = sorted({length for _, length in shapes})
    count = max(1, _CALIBRATION_ROWS // (_CALIBRATION_BATCH * len(lengths)))
    calibration = [
        batch
        for length in lengths
        for batch in token_batches(tokenize, _CALIBRATION_BATCH, length, count, held_out=False)
    ]
    return calibration, {
        f"{rows} x {length}": token_batches(
            tokenize, rows, length, max(1, held_out_rows // rows), held_out=True
        )
        for rows, length in shapes
    }


def _fuse_and_quantize(model: Any, feeds: Any) -> Any:
    return onnx_runtime.quantize(onnx_runtime.fuse_transformer(model))


def _quantize_speech(model: Any, feeds: Any) -> Any:
    """Static for the convolutions and dynamic for the rest, with its flash attention."""
    model = onnx_runtime.quantize_statically(model, feeds, ["Conv"])
    return onnx_runtime.quantize(onnx_runtime.fuse_transformer(model, multi_head=True), ["MatMul"])
