"""The convolution operation. Each image or sequence is one row of its batch."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.usual_range import is_image
from jaxint8._numerics.window import Window, window_of
from jaxint8._ops import checks
from jaxint8._ops.conv_reference import exact_sums, filters_of_product, float_conv, int8_conv
from jaxint8._ops.custom_call import Result
from jaxint8._ops.dense import ACTIVATIONS, check_activation
from jaxint8._ops.operation import Products, run
from jaxint8._ops.product import Product, checked_product, unbundled
from jaxint8._ops.program_call import multiplication, run_program
from jaxint8._ops.weights import Weights, is_integer, to_matrix
from jaxint8._program.passes import prepared
from jaxint8._program.program import PLACE, Program, new_buffer, one_step


@dataclasses.dataclass(frozen=True)
class Conv:
    """A convolution whose `rows` are `(images, residual or None)`.

    With a `dtype` of int32 it returns the exact sums.
    """

    window: Window
    activation: str | None = None
    dtype: Any = np.float32

    def results(self, rows: Any, shared: Products) -> list[Result]:
        return [Result((*self.window.outputs, shared[0].weights.shape[1]), self.dtype)]

    def native(
        self, rows: tuple[Array, Array | None], shared: Products, backend: str
    ) -> Sequence[Array]:
        (x, residual), (product,), (result,) = rows, shared, self.results(rows, shared)
        numbers, batch = itertools.count(), x.shape[: -len(result.row_shape)]
        shape = math.prod(self.window.outputs), result.row_shape[-1]
        image = new_buffer(numbers, math.prod(self.window.sizes), x.shape[-1])
        made, added, active, total = (new_buffer(numbers, *shape) for _ in range(4))
        out = new_buffer(numbers, *shape, dtype=np.dtype(self.dtype).name)
        made = made if self.dtype == np.float32 else out
        stages = [multiplication(0, product, image, made, self.window)]
        arrays = {image.storage: x}
        if self.activation:
            stages.append(one_step(self.activation, active, made))
        if residual is not None:
            stages.append(one_step("add", total, stages[-1].final, added))
            arrays[added.storage] = residual
        if made != out:
            stages.append(one_step(PLACE, out, stages[-1].final))
        program = prepared(Program(tuple(stages), (out.storage,)))
        (y,) = run_program(program, arrays, {0: product}, batch, backend)
        return [y.reshape(*batch, *result.row_shape)]

    def reference(
        self, rows: tuple[Array, Array | None], shared: Products, differentiable: bool
    ) -> list[Array]:
        (x, residual), product = rows, unbundled(shared[0])
        if not is_image(self.window.sizes):
            product = product._replace(usual_range=None)
        if self.dtype == np.int32:
            assert product.input_range is not None
            return [exact_sums(x, product, self.window, product.input_range)[0]]
        if is_integer(product.weights):
            y = int8_conv(x, product, self.window, differentiable)
        else:
            y = float_conv(x, to_matrix(product.weights), self.window, filters_of_product(product))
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
    """Returns `x` in float32, with each channel repeated by the depthwise multiplier, if any."""
    x, multiplier = jnp.asarray(x, np.float32), filters.channels // filters.inputs
    return jnp.repeat(x, multiplier, -1) if multiplier > 1 else x


def apply_conv(x: Array, product: Product, operation: Conv, residual: Any = None) -> jax.Array:
    """Runs the convolution on `x`, which must have been through `as_channels`."""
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
    """Returns `activation(convolution + bias) + residual`, over one to three spatial axes.

    Args:
        x: Floats `[..., *spatial, C]`. With uint8 or int8, the result is the exact int32 sums over
            the weights' values.
        weights: From `quantize_weights` or `pack`, of a `[*window, C / groups, N]` kernel.
        bias: `[N]`.
        strides, padding, input_dilation, kernel_dilation: As in `flax.linen.Conv`.
        input_range: A static `(low, high)`, beyond which `x` is clipped. None quantizes
            dynamically, with a range for each window.
        activation, residual: As in `dense`.

    Returns:
        `[..., *outputs, N]` in float32, or in the dtype of a half-precision `x`.

    >>> conv(np.ones((2, 8, 8, 3)), quantize_weights(np.ones((3, 3, 3, 16))), strides=2).shape
    (2, 4, 4, 16)
    """
    check_activation(activation)
    product, x = checked_product(weights, bias, input_range, slides=True), checks.as_array("x", x)
    filters, dtype = filters_of_product(product), checks.result_dtype(x)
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
