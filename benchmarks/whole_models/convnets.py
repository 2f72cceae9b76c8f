"""Image classifiers: keras-hub's pretrained ResNets, and two depthwise nets of random weights."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.peers import onnx_runtime
from benchmarks.whole_models.subject import Subject, Variant
from examples.models import pictures

_CALIBRATION, _HELD_OUT = 40, 96
# An archive has more variety than crops of a few photographs. FP32 takes a minute for a thousand.
_HELD_OUT_OF_ARCHIVE = 288


def pixels(
    archive: Path | None, side: int, calibration: int, held_out: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns that many pictures to calibrate on and to hold out, if the archive has enough."""
    if archive is None:
        return (
            pictures.crops(pictures.CALIBRATION, calibration, side),
            pictures.crops(pictures.HELD_OUT, held_out, side),
        )
    from PIL import Image, ImageOps

    def spread(names: np.ndarray, count: int) -> np.ndarray:
        return names[np.linspace(0, len(names), min(count, len(names)), endpoint=False, dtype=int)]

    with zipfile.ZipFile(archive) as files:

        def read(names: np.ndarray) -> np.ndarray:
            opened = (Image.open(files.open(name)).convert("RGB") for name in names)
            return np.array([ImageOps.fit(one, (side, side)) for one in opened])

        names = np.sort(files.namelist())
        seen = spread(names, calibration)
        return read(seen), read(spread(np.setdiff1d(names, seen), held_out))


def classifier(
    name: str, model: Any, variables: Any, exported: Any, archive: Path | None
) -> Subject:
    """A model of ImageNet's normalized pictures, with `exported` as its ONNX form."""
    from benchmarks.whole_models.onnx_convnets import channels_first

    def batches(raw: np.ndarray, size: int) -> list[Any]:
        x = pictures.normalized(raw)
        return [(x[at : at + size],) for at in range(0, len(x) - size + 1, size)]

    scored = _HELD_OUT_OF_ARCHIVE if archive else _HELD_OUT
    calibration, held_out = pixels(archive, pictures.SIDE, _CALIBRATION, scored)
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
    """The peers' model is built from the same checkpoint by way of its linen port."""
    from benchmarks.whole_models import keras_nets, onnx_convnets
    from examples.models.resnet import pretrained

    name, (model, variables) = f"resnet{depth}", pretrained(depth)
    stock = keras_nets.pretrained(name)
    exported = onnx_convnets.resnet(variables)
    return replace(
        classifier(name, stock.model, stock.variables, exported, archive),
        variants={
            "linen": lambda: Variant(model, variables),
            "bfloat16": lambda: keras_nets.pretrained(name, dtype="bfloat16"),
        },
    )


def mobile(name: str, archive: Path | None) -> Subject:
    """Returns MobileNetV2 or EfficientNet with random weights, so only its speed means anything."""
    from benchmarks.whole_models import onnx_convnets
    from benchmarks.whole_models.mobile import Mobile

    model = Mobile(efficient=name == "efficientnet")
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    exported = onnx_convnets.mobile(variables, model.efficient)
    return classifier(name, model, variables, exported, archive)
