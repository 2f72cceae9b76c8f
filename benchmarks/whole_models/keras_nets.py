"""Vision nets in stock Keras on the JAX backend.

Between them they have most of the steps that lie between convolutions. The presets of keras-hub are
trained. The others take pixels from 0 to 255, and their weights are random, so only their speed
counts.
"""

import io
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.peers import onnx_runtime
from benchmarks.whole_models import onnx_keras
from benchmarks.whole_models.cache import cached
from benchmarks.whole_models.convnets import classifier, pixels
from benchmarks.whole_models.onnx_convnets import channels_first, channels_last
from benchmarks.whole_models.subject import Subject, Variant
from examples.models import pictures

os.environ["KERAS_BACKEND"] = "jax"
import keras
from keras import layers

_CALIBRATION, _BATCH, _HELD_OUT = 16, 4, 8
_PRESETS = {
    "mobilenetv3": "hf://timm/mobilenetv3_small_100.lamb_in1k",
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "resnet50": "hf://timm/resnet50.a1_in1k",
}


def _unet_level(x: Any, width: int, levels_below: int) -> Any:
    def convolve_twice(x: Any) -> Any:
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same")(x)
            x = layers.GroupNormalization(groups=8)(x)
            x = layers.Activation("silu")(x)
        return x

    x = convolve_twice(x)
    if not levels_below:
        return x
    below = _unet_level(layers.MaxPooling2D(2)(x), 2 * width, levels_below - 1)
    below = layers.UpSampling2D(2, interpolation="bilinear")(below)
    return convolve_twice(layers.concatenate([below, x]))


def _unet() -> Any:
    """A U-Net (Ronneberger et al., 2015) with a diffusion model's GroupNorm and SiLU."""
    picture = keras.Input((128, 128, 3))
    features = _unet_level(layers.Rescaling(2 / 255, offset=-1)(picture), 32, levels_below=3)
    return keras.Model(picture, layers.Conv2D(3, 1)(features))


def _unit(x: Any, width: int, window: int = 1, strides: int = 1) -> Any:
    convolve = layers.Conv2D(width, window, strides=strides, padding="same", use_bias=False)
    return layers.LeakyReLU(negative_slope=0.1)(layers.BatchNormalization()(convolve(x)))


def _cross_stage(x: Any, width: int, residuals: int) -> Any:
    """Half of the channels go through residual blocks, and every block's result is kept."""
    bypass, y = keras.ops.split(_unit(x, width), 2, axis=-1)
    kept = [bypass, y]
    for _ in range(residuals):
        y += _unit(_unit(y, width // 2, 3), width // 2, 3)
        kept.append(y)
    return _unit(layers.concatenate(kept), width)


def _detector() -> Any:
    """Builds a YOLO-style net: a backbone, a pyramid of pools and a neck that upsamples twice."""
    picture = keras.Input((320, 320, 3))
    x = _unit(layers.Rescaling(1 / 255)(picture), 16, 3, strides=2)
    backbone = {}
    for width, residuals in {32: 1, 64: 2, 128: 2, 256: 1}.items():
        x = backbone[width] = _cross_stage(_unit(x, width, 3, strides=2), width, residuals)
    pyramid = [_unit(x, 128)]
    while len(pyramid) < 4:
        pyramid.append(layers.MaxPooling2D(5, strides=1, padding="same")(pyramid[-1]))
    x = _unit(layers.concatenate(pyramid), 256)
    for width in (128, 64):
        x = _cross_stage(layers.concatenate([layers.UpSampling2D(2)(x), backbone[width]]), width, 1)
    return keras.Model(picture, layers.Conv2D(4 + 80, 1)(x))  # A box, and a score for each class.


def build(name: str, **options: Any) -> Any:
    """Builds "unet", "yolo", one of Keras's applications, or a preset with these `options`."""
    rng = np.random.default_rng(0)

    def kernel(_: Any, shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
        return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)

    # Keras's own initializer compiles once for each shape, which takes most of a run.
    with mock.patch.object(keras.initializers.GlorotUniform, "__call__", kernel):
        if name in _PRESETS:
            from keras_hub.models import ImageClassifier

            with redirect_stdout(io.StringIO()):  # It prints a line for each weight.
                return ImageClassifier.from_preset(_PRESETS[name], preprocessor=None, **options)
        if own := {"unet": _unet, "yolo": _detector}.get(name):
            return own()
        application = getattr(keras.applications, name)
        return application(weights=None, input_shape=(224, 224, 3), classifier_activation=None)


def function(net: Any) -> Callable[[Any, Any], Any]:
    return lambda weights, x: net.stateless_call(*weights, x)[0]


def _state(net: Any) -> tuple[list[jax.Array], ...]:
    groups = net.trainable_variables, net.non_trainable_variables
    return tuple([variable.value for variable in group] for group in groups)


def pretrained(name: str, **options: Any) -> Variant:
    net = build(name, **options)
    return Variant(function(net), _state(net))


def _imitate_training(net: Any, x: np.ndarray, folder: Path) -> None:
    """Saves weights under which every layer matters, so that a peer with a wrong one is caught.

    Keras starts biases at zero and ConvNeXt's branches at a millionth. Its batch norms start as
    the identity, under which a deep net's activations vanish.
    """
    rng = np.random.default_rng(0)
    for variable in net.trainable_variables:
        if variable.ndim == 1:
            variable.assign(variable.numpy() + rng.normal(0, 0.1, variable.shape))
    if norms := [layer for layer in net.layers if isinstance(layer, layers.BatchNormalization)]:
        for norm in norms:
            norm.momentum = 0.0
        _, statistics = jax.jit(partial(net.stateless_call, training=True))(*_state(net), x)
        for variable, value in zip(net.non_trainable_variables, statistics, strict=True):
            variable.assign(value)
    np.savez(folder / "weights.npz", *net.get_weights())


def subject(name: str, archive: Path | None) -> Subject:
    net = build(name)
    if name in _PRESETS:
        exported = onnx_keras.translate(net, pictures.SIDE)
        return classifier(name, function(net), _state(net), exported, archive)
    side = net.input_shape[1]
    calibration, held_out = pixels(archive, side, _CALIBRATION, _HELD_OUT)
    calibration, held_out = calibration.astype(np.float32), held_out.astype(np.float32)
    folder = cached(
        f"{name}-weights",
        partial(_imitate_training, net, calibration),
        data=[calibration.tobytes(), *(weights.tobytes() for weights in net.get_weights())],
        code=[_imitate_training],
        packages=["keras"],
    )
    with np.load(folder / "weights.npz") as weights:
        net.set_weights(list(weights.values()))
    return Subject(
        name,
        function(net),
        _state(net),
        [(batch,) for batch in np.split(calibration, _CALIBRATION // _BATCH)],
        {
            f"{size} x {side} x {side}": [(x,) for x in np.split(held_out, _HELD_OUT // size)]
            for size in (1, 8)
        },
        onnx_keras.translate(net, side),
        channels_first,
        onnx_runtime.quantize_statically,
        is_transformer=False,
        restore=channels_last,
        # Neither means anything for random weights.
        options={"tolerance": None, "remedies": False},
    )
