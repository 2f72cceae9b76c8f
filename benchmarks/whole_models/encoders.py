"""The transformer encoders: MiniLM, BERT base and the layers of Whisper tiny."""

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.peers import onnx_runtime
from benchmarks.whole_models import onnx_encoders
from benchmarks.whole_models.inputs import speech, token_batches
from benchmarks.whole_models.subject import Batch, Subject

_CALIBRATION_ROWS = 32
_CALIBRATION_BATCH = 8
_HELD_OUT_ROWS = 32


def minilm() -> Subject:
    import onnx
    from huggingface_hub import hf_hub_download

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


def whisper() -> Subject:
    """The input is synthesized speech, already through the two convolutions."""
    from examples.models.whisper import EPSILON, POSITIONS, SAMPLE_RATE, SAMPLES, pretrained

    model, variables, embed = pretrained()

    def batches(held_out: bool) -> list[Batch]:
        return [(embed(clip),) for clip in speech(SAMPLES, SAMPLE_RATE, held_out)]

    return Subject(
        "whisper",
        model,
        variables,
        batches(held_out=False),
        {f"1 x {POSITIONS:,}": batches(held_out=True)},
        onnx_encoders.pre_norm(variables["params"], EPSILON),
        lambda x: {"x": x},
        _fuse_for_flash_and_quantize,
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


def _fuse_and_quantize(model: Any) -> Any:
    return onnx_runtime.quantize(onnx_runtime.fuse_transformer(model))


def _fuse_for_flash_and_quantize(model: Any) -> Any:
    return onnx_runtime.quantize(onnx_runtime.fuse_transformer(model, multi_head=True))
