"""Convolutions and transposed convolutions. Linen's and NNX's have the same options."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.adapter import NeedsConstants, Unsupported, require_defaults
from jaxint8._layers.dense.kind import as_tuple
from jaxint8._layers.kind import ConvKernel, Kind, Matrix, Params
from jaxint8._layers.layer import Layer, Seen
from jaxint8._numerics.arrays import Array, is_traced, namespace
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.window import MOST_AXES, Window, per_axis, window_of
from jaxint8._ops.conv import Conv, apply_conv, as_channels, spatial_sizes
from jaxint8._ops.dense import as_matrix


def _matrices(params: Params, described: ConvKernel) -> tuple[Matrix[Array]]:
    kernel = params["kernel"]
    if described.mask:
        kernel = kernel * np.frombuffer(described.mask, np.float32).reshape(described.shape)
    if described.flipped:
        kernel = namespace(kernel).flip(kernel, tuple(range(kernel.ndim - 2))).swapaxes(-1, -2)
    return (Matrix(kernel.reshape(-1, described.filters.features), params.get("bias")),)


CONV = Kind("conv", ("input",), 1, ("kernel", "bias"), _matrices)


def _is_transposed(module: Any) -> bool:
    return hasattr(module, "transpose_kernel")


def unmasked(module: Any, inputs: int, features: int, promote_dtype: Any) -> ConvKernel:
    require_defaults(
        module,
        conv_general_dilated=(None, jax.lax.conv_general_dilated),
        conv_general_dilated_cls=(None,),
        promote_dtype=(promote_dtype,),
        preferred_element_type=(None,),
    )
    taps, groups = as_tuple(module.kernel_size), int(getattr(module, "feature_group_count", 1))
    if not 1 <= len(taps) <= MOST_AXES:
        raise Unsupported(f"it has {len(taps)} spatial axes, and the most is {MOST_AXES}")
    if inputs % groups or features % groups:
        raise Unsupported(f"its {groups} groups do not divide {inputs} and {features} channels")
    if _is_transposed(module) and isinstance(module.padding, str) and module.padding == "CIRCULAR":
        raise Unsupported("it is transposed and has circular padding")
    filters = Filters(taps, inputs // groups, features, groups)
    described = ConvKernel(filters, bool(getattr(module, "transpose_kernel", False)))
    if module.mask is not None and module.mask.shape != described.shape:
        raise Unsupported(f"its mask is {module.mask.shape}, and its kernel {described.shape}")
    return described


def with_mask(described: ConvKernel, mask: Array | None) -> ConvKernel:
    """Adds a constant kernel mask to the description. Quantizing folds it into the weights."""
    if is_traced(mask):
        raise NeedsConstants("its mask is computed from the model's inputs or variables")
    return described._replace(mask=None if mask is None else np.float32(mask).tobytes())


def _transposed_padding(span: int, stride: int, mode: str) -> tuple[int, int]:
    """Returns one axis's padding as `jax.lax.conv_transpose` computes it."""
    total = span + stride - 2 + (max(span - stride, 0) if mode == "VALID" else 0)
    before = span - 1 if mode == "VALID" or stride >= span else -(-total // 2)
    return before, total - before


def _window(module: Any, sizes: tuple[int, ...], taps: tuple[int, ...]) -> Window:
    padding, dilation = (
        module.padding,
        per_axis("kernel_dilation", module.kernel_dilation, len(taps)),
    )
    if not _is_transposed(module):
        return window_of(sizes, taps, module.strides, padding, module.input_dilation, dilation)
    strides = per_axis("strides", module.strides, len(taps))
    if isinstance(padding, str) and padding in ("SAME", "VALID"):
        axes = zip(taps, dilation, strides, strict=True)
        padding = [_transposed_padding((k - 1) * d + 1, s, padding) for k, d, s in axes]
    return window_of(sizes, taps, 1, padding, strides, dilation)


def slide(layer: Layer, inputs: Array, window: Window) -> jax.Array:
    """Runs a convolutional layer on channels-last inputs, and returns float32."""
    assert isinstance(layer.arrangement, ConvKernel)
    x = as_channels(inputs, layer.arrangement.filters)
    return layer.run(
        lambda products: apply_conv(x, products[0], Conv(window)),
        lambda y: Seen(((as_matrix(x), None),), math.prod(y.shape[:-1]), window=window),
    )


def convolve(module: Any, layer: Layer, inputs: Array) -> jax.Array:
    assert isinstance(layer.arrangement, ConvKernel)
    filters = layer.arrangement.filters
    layer.check_real(inputs)
    window = _window(module, spatial_sizes(inputs, filters, layer.title), filters.taps)
    return jnp.asarray(slide(layer, inputs, window), layer.output_dtype(module.dtype, inputs))
