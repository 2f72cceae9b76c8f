"""The transformer encoders: MiniLM, BERT base and Whisper tiny's."""

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.peers import onnx_runtime
from benchmarks.whole_models import onnx_encoders
from benchmarks.whole_models.inputs import speech, token_batches
from benchmarks.whole_models.onnx_convnets import channels_first
from benchmarks.whole_models.subject import Batch, Subject, Variant, in_bfloat16

_CALIBRATION_ROWS = 32
_CALIBRATION_BATCH = 8
_HELD_OUT_ROWS = 32


def minilm() -> Subject:
    import onnx
    from huggingface_hub import hf_hub_download

    from examples.models import minilm_ports as ports
    from examples.models.minilm import pretrained

    model, variables, tokenize = pretrained()
    exported = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    onnx_encoders.add_pooling(exported)
    return Subject(
        "minilm",
        model,
        variables,
        *_text(tokenize, [(1, 16), (1, 128), (32, 32), (8, 256)], _HELD_OUT_ROWS),
        exported,
        onnx_encoders.token_feed,
        _fuse_and_quantize,
        variants={
            "function": Variant(ports.embed, variables["params"]),
            "equinox": Variant(ports.embed_in_equinox, ports.in_equinox(variables["params"])),
            "bfloat16": in_bfloat16(model, variables),
        },
    )


def bert() -> Subject:
    from examples.models.bert import EPSILON, pretrained

    model, variables, tokenize = pretrained()
    return Subject(
        "bert",
        model,
        variables,
        # Each token is compared, so a few rows are plenty.
        *_text(tokenize, [(1, 128), (8, 128)], held_out_rows=8),
        onnx_encoders.bert(variables["params"], EPSILON),
        onnx_encoders.token_feed,
        _fuse_and_quantize,
    )


def whisper(stem_alone: bool = False) -> Subject:
    """The input is the log-mel frames of synthesized speech."""
    from examples.models.whisper import EPSILON, POSITIONS, SAMPLE_RATE, SAMPLES, Stem, pretrained

    model, variables, log_mel = pretrained()
    stem = variables["params"]["stem"]

    def batches(held_out: bool) -> list[Batch]:
        return [(log_mel(clip),) for clip in speech(SAMPLES, SAMPLE_RATE, held_out)]

    return Subject(
        "whisper-stem" if stem_alone else "whisper",
        Stem() if stem_alone else model,
        {"params": stem} if stem_alone else variables,
        batches(held_out=False),
        {f"1 x {POSITIONS:,}": batches(held_out=True)},
        onnx_encoders.whisper(stem, None if stem_alone else variables["params"], EPSILON),
        channels_first,
        _quantize_speech,
        is_transformer=not stem_alone,
    )


def _text(
    tokenize: Callable[..., Batch], shapes: Sequence[tuple[int, int]], held_out_rows: int
) -> tuple[list[Batch], dict[str, list[Batch]]]:
    """Calibration batches, shared equally among the lengths, and held-out ones for each shape."""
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
