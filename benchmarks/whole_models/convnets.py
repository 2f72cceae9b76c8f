"""The image classifiers: two pretrained ResNets, and two depthwise nets with random weights."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.peers import onnx_runtime
from benchmarks.whole_models.subject import Subject, in_bfloat16
from examples.models import pictures

_CALIBRATION, _HELD_OUT = 40, 96


def pixels(
    archive: Path | None, side: int, calibration: int, held_out: int
) -> tuple[np.ndarray, np.ndarray]:
    """That many pictures to calibrate on, and that many others, or all the rest of an archive."""
    if archive is None:
        return (
            pictures.crops(pictures.CALIBRATION, calibration, side),
            pictures.crops(pictures.HELD_OUT, held_out, side),
        )
    from PIL import Image, ImageOps

    with zipfile.ZipFile(archive) as files:
        opened = (Image.open(files.open(name)).convert("RGB") for name in sorted(files.namelist()))
        found = np.array([ImageOps.fit(one, (side, side)) for one in opened])
    spread = np.linspace(0, len(found), calibration, endpoint=False, dtype=int)
    return found[spread], np.delete(found, spread, 0)


def _classifier(
    name: str, model: Any, variables: Any, exported: Any, archive: Path | None
) -> Subject:
    from benchmarks.whole_models.onnx_convnets import channels_first

    def batches(raw: np.ndarray, size: int) -> list[Any]:
        x = pictures.normalized(raw)
        return [(x[at : at + size],) for at in range(0, len(x) - size + 1, size)]

    calibration, held_out = pixels(archive, pictures.SIDE, _CALIBRATION, _HELD_OUT)
    return Subject(
        name,
        model,
        variables,
        batches(calibration, 8),
        {
            "batch 1": batches(held_out[:: max(len(held_out) // _HELD_OUT, 1)], 1),
            "batch 8": batches(held_out, 8),
        },
        exported,
        channels_first,
        onnx_runtime.quantize_statically,
        is_transformer=False,
        classifies=True,
    )


def resnet(depth: int, archive: Path | None) -> Subject:
    from benchmarks.whole_models import onnx_convnets
    from examples.models.resnet import pretrained

    model, variables = pretrained(depth)
    exported = onnx_convnets.resnet(variables)
    subject = _classifier(f"resnet{depth}", model, variables, exported, archive)
    return replace(subject, variants={"bfloat16": in_bfloat16(model, variables)})


def mobile(name: str, archive: Path | None) -> Subject:
    """With random weights, only its speed means anything."""
    from benchmarks.whole_models import onnx_convnets
    from benchmarks.whole_models.mobile import Mobile

    model = Mobile(efficient=name == "efficientnet")
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    exported = onnx_convnets.mobile(variables, model.efficient)
    return _classifier(name, model, variables, exported, archive)
