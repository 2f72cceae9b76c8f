"""The image classifiers: two pretrained ResNets, and two depthwise nets with random weights."""

import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.peers import onnx_runtime
from benchmarks.whole_models.subject import Subject
from examples.models import pictures

_CALIBRATION, _HELD_OUT = 40, 96


def _pixels(archive: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Those to calibrate on, and the others."""
    if archive is None:
        return pictures.crops(pictures.CALIBRATION, _CALIBRATION), pictures.crops(
            pictures.HELD_OUT, _HELD_OUT
        )
    from PIL import Image, ImageOps

    with zipfile.ZipFile(archive) as files:
        opened = (Image.open(files.open(name)).convert("RGB") for name in sorted(files.namelist()))
        pixels = np.array([ImageOps.fit(one, (pictures.SIDE,) * 2) for one in opened])
    spread = np.linspace(0, len(pixels), _CALIBRATION, endpoint=False, dtype=int)
    return pixels[spread], np.delete(pixels, spread, 0)


def _classifier(
    name: str, model: Any, variables: Any, exported: Any, archive: Path | None
) -> Subject:
    from benchmarks.whole_models.onnx_convnets import channels_first

    def batches(pixels: np.ndarray, size: int) -> list[Any]:
        x = pictures.normalized(pixels)
        return [(x[at : at + size],) for at in range(0, len(x) - size + 1, size)]

    calibration, held_out = _pixels(archive)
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
    return _classifier(f"resnet{depth}", model, variables, onnx_convnets.resnet(variables), archive)


def mobile(name: str, archive: Path | None) -> Subject:
    """With random weights, only its speed means anything."""
    from benchmarks.whole_models import onnx_convnets
    from benchmarks.whole_models.mobile import Mobile

    model = Mobile(efficient=name == "efficientnet")
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    exported = onnx_convnets.mobile(variables, model.efficient)
    return _classifier(name, model, variables, exported, archive)
