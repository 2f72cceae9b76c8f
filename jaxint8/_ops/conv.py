"""Convolution. Its rows are whole images."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics import activations
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.window import Window, window_of
from jaxint8._ops import checks
from jaxint8._ops.custom_call import Result
from jaxint8._ops.dense import ACTIVATIONS, check_activation
from jaxint8._ops.network import Step, run_network
from jaxint8._ops.operation import Products, run
from jaxint8._ops.product import Product, checked_product, checked_scales, differentiable_matrix
from jaxint8._ops.quantized import straight_through
from jaxint8._ops.weights import Weights, filters_of, is_int8, to_matrix, unpack_matrix


def _filters(product: Product) -> Filters:
    filters = filters_of(product.weights)
    assert filters
    return filters


def float_conv(x: Array, matrix: Array, window: Window, filters: Filters) -> Array:
    """On `[batch, *sizes, filters.channels]`."""
    axes, padding = "DHW"[-len(window.taps) :], window.padding
    if window.edge != "constant":
        x, padding = jnp.pad(x, [(0, 0), *padding, (0, 0)], window.edge), ((0, 0),) * len(axes)
    return jax.lax.conv_general_dilated(
        x,
        matrix.reshape(filters.shape),
        window.strides,
        padding,
        window.input_dilation,
        window.dilation,
        (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        filters.channel_groups,
        precision="highest",
    )


def _integer_conv(centred: Array, weights: Weights, window: Window, filters: Filters) -> Array:
    """XLA's integer convolution is slow, so this takes digits whose sums float32 holds exactly."""
    matrix = unpack_matrix(weights)[0].astype(np.float32)
    bits = min(int(math.log2(2**24 / 128 / weights.shape[0])), 8)
    signs, sizes = jnp.sign(centred), jnp.abs(centred)
    sums: Array = 0
    for shift in range(0, 8, bits):
        digits = (signs * (sizes >> shift & 2**bits - 1)).astype(np.float32)
        sums += jnp.round(float_conv(digits, matrix, window, filters)).astype(np.int32) << shift
    return sums


@dataclasses.dataclass(frozen=True)
class Conv:
    """Its rows are the images and the residual, or None. A dtype of int32 gives the exact sums."""

    window: Window
    activation: str | None = None
    dtype: Any = np.float32

    def results(self, rows: Any, shared: Products) -> list[Result]:
        return [Result((*self.window.outputs, shared[0].weights.shape[1]), self.dtype)]

    def native(self, rows: Any, shared: Products, backend: str) -> Sequence[Array]:
        axes, (result,) = len(self.window.taps) + 1, self.results(rows, shared)
        batch = rows[0].shape[:-axes]
        inputs = [x.reshape(*batch, math.prod(x.shape[-axes:])) for x in rows if x is not None]
        step = Step(
            *("conv", 0, result.row_shape[-1], self.window, shared[0]),
            residual=-1 if rows[1] is None else 1,
            residual_last=True,
            activation=self.activation,
            gives=self.dtype,
        )
        return [run_network(inputs, [step], backend)[0].reshape(*batch, *result.row_shape)]

    def _in_int8(self, x: Array, product: Product, differentiable: bool) -> Array:
        filters, fixed = _filters(product), jax.lax.stop_gradient
        if product.smoothing is not None:
            x = x * jnp.broadcast_to(fixed(product.smoothing[1]), x.shape)
        rows = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        codes = activations.to_uint8(*fixed((rows, product.input_range, product.usual_range)))
        centred = (codes.values.astype(np.int32) - codes.zero_point).reshape(x.shape)
        sums = _integer_conv(centred, product.weights, self.window, filters)
        if self.dtype == np.int32:
            return sums
        scales = checked_scales(product)[None] * codes.scale
        y = sums.astype(np.float32) * jnp.expand_dims(scales, range(1, sums.ndim - 1))
        if differentiable:
            x = straight_through(activations.to_float(codes), rows, codes.scale).reshape(x.shape)
            surrogate = float_conv(x, differentiable_matrix(product), self.window, filters)
            y = fixed(y) + (surrogate - fixed(surrogate))
        return y

    def reference(self, rows: Any, shared: Products, differentiable: bool) -> list[Array]:
        (x, residual), (product,) = rows, shared
        if is_int8(product.weights):
            y = self._in_int8(x, product, differentiable)
        else:
            y = float_conv(x, to_matrix(product.weights), self.window, _filters(product))
        if product.bias is not None:
            y += jnp.broadcast_to(product.bias, y.shape)
        y = ACTIVATIONS[self.activation](y)
        return [y if residual is None else y + residual]


def spatial_sizes(x: Array, filters: Filters, title: str) -> tuple[int, ...]:
    axes = len(filters.taps)
    if jnp.ndim(x) <= axes or x.shape[-1] != filters.inputs:
        raise ValueError(
            f"{title} takes {axes} spatial {'axes' if axes > 1 else 'axis'} and then "
            f"{filters.inputs} channels, but its input has shape {jnp.shape(x)}. Put the channels "
            "last."
        )
    return x.shape[-axes - 1 : -1]


def as_channels(x: Array, filters: Filters) -> Array:
    """In float32, and repeated for a depthwise multiplier."""
    x, multiplier = jnp.asarray(x, np.float32), filters.channels // filters.inputs
    return jnp.repeat(x, multiplier, -1) if multiplier > 1 else x


def apply_conv(x: Array, product: Product, operation: Conv, residual: Any = None) -> jax.Array:
    """`x` is from `as_channels`."""
    window = operation.window
    batch = x.shape[: -len(window.taps) - 1]
    shape = (*batch, *window.outputs, product.weights.shape[1])
    residual = checks.float32("residual", residual, shape)
    if 0 in window.outputs:
        return jnp.zeros(shape, operation.dtype)
    if 0 in window.sizes:  # Every window is all padding.
        x = jnp.zeros((*batch, *window.outputs, x.shape[-1]), np.float32)
        window = window_of(window.outputs, window.taps, 1, "SAME", 1, 1)
        operation = dataclasses.replace(operation, window=window)
    return run(operation, (x, residual), (product,), len(batch))[0]


def conv(
    x: Any,
    weights: Weights,
    bias: Any = None,
    *,
    strides: Any = 1,
    padding: Any = "SAME",
    input_dilation: Any = 1,
    kernel_dilation: Any = 1,
    input_range: Any = None,
    activation: str | None = None,
    residual: Any = None,
) -> jax.Array:
    """`activation(convolution + bias) + residual` in one call, over one to three spatial axes.

    Args:
        x: Floats `[..., *spatial, C]`. With uint8 or int8, the result is the exact int32 sums over
            the weights' values.
        weights: From `quantize_weights` or `pack`, of a `[*window, C / groups, N]` kernel.
        bias: `[N]`.
        strides, padding, input_dilation, kernel_dilation: As in `flax.linen.Conv`.
        input_range: `(low, high)`, beyond which `x` is clipped. None gives each image its own.
        activation, residual: As in `dense`.

    Returns:
        `[..., *outputs, N]` in float32, or in the dtype of a half-precision `x`.

    >>> conv(np.ones((2, 8, 8, 3)), quantize_weights(np.ones((3, 3, 3, 16))), strides=2).shape
    (2, 4, 4, 16)
    """
    check_activation(activation)
    product, x = checked_product(weights, bias, input_range, slides=True), checks.as_array("x", x)
    filters, dtype = _filters(product), checks.result_dtype(x)
    sizes = spatial_sizes(x, filters, "This convolution")
    window = window_of(sizes, filters.taps, strides, padding, input_dilation, kernel_dilation)
    if x.dtype not in (np.uint8, np.int8):
        x = as_channels(checks.float_array("x", x), filters)
        return apply_conv(x, product, Conv(window, activation), residual).astype(dtype)
    if any(option is not None for option in (bias, input_range, activation, residual)):
        raise ValueError(
            f"x is {x.dtype}, so the result is exact sums, with no bias, input_range, activation "
            "or residual. Cast x to float for those."
        )
    codes = np.array([np.iinfo(x.dtype).min, np.iinfo(x.dtype).max], np.float32)
    exact = Product(weights, input_range=codes)
    return apply_conv(as_channels(x, filters), exact, Conv(window, dtype=np.int32))
