"""The arithmetic of a convolution in `jax.lax`, on `[batch, *sizes, filters.channels]` inputs."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics import activations
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.usual_range import UsualRange, suits
from jaxint8._numerics.window import Window
from jaxint8._ops.product import Product, checked_scales, differentiable_matrix
from jaxint8._ops.quantized import straight_through
from jaxint8._ops.weights import filters_of, unpack_matrix


def filters_of_product(product: Product) -> Filters:
    filters = filters_of(product.weights)
    assert filters
    return filters


def float_conv(x: Array, matrix: Array, window: Window, filters: Filters) -> jax.Array:
    axes, padding = "DHW"[-len(window.taps) :], window.padding
    if window.edge != "constant":
        x, padding = jnp.pad(x, [(0, 0), *padding, (0, 0)], window.edge), ((0, 0),) * len(axes)
    return jax.lax.conv_general_dilated(
        jnp.asarray(x),
        jnp.reshape(matrix, filters.shape),
        window.strides,
        padding,
        window.input_dilation,
        window.dilation,
        (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        filters.channel_groups,
        precision="highest",
    )


def exact_sums(
    x: Array, product: Product, window: Window, shared_range: Array
) -> tuple[Array, Array]:
    """Returns the int32 sums for `x` quantized to one shared range, and that range's scale.

    XLA's integer convolution is slow, so this takes digits whose sums float32 holds exactly.
    """
    codes = activations.to_uint8(x, shared_range)
    centred = codes.values.astype(np.int32) - codes.zero_point
    matrix, filters = (
        unpack_matrix(product.weights)[0].astype(np.float32),
        filters_of_product(product),
    )
    bits = min(int(math.log2(2**24 / 128 / len(matrix))), 8)
    signs, sizes = jnp.sign(centred), jnp.abs(centred)

    def sums_of_digit(shift: int) -> jax.Array:
        digits = (signs * (sizes >> shift & 2**bits - 1)).astype(np.float32)
        return jnp.round(float_conv(digits, matrix, window, filters)).astype(np.int32) << shift

    sums = functools.reduce(jnp.add, map(sums_of_digit, range(0, 8, bits)))
    return sums, activations.to_uint8(shared_range, shared_range).scale


def _windows(x: Array, window: Window, groups: int) -> Array:
    """Returns the values under each window, as `[batch, *outputs, groups, K]`."""
    if window.edge == "constant":
        pads = [(*own, n - 1) for own, n in zip(window.padding, window.input_dilation, strict=True)]
        x = jax.lax.pad(x, np.float32(0), [(0, 0, 0), *pads, (0, 0, 0)])
    else:
        x = jnp.pad(x, [(0, 0), *window.padding, (0, 0)], window.edge)
    x = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    axes = zip(window.taps, window.dilation, window.outputs, window.strides, strict=True)
    spans = [
        [slice(at, at + (count - 1) * step + 1, step) for at in range(0, taps * gap, gap)]
        for taps, gap, count, step in axes
    ]
    return jnp.concatenate([x[:, *tap] for tap in itertools.product(*spans)], -1)


def _by_window(x: Array, product: Product, window: Window) -> jax.Array:
    """Convolves with a dynamic range for each window, or with the static range if there is one.

    A depthwise convolution's input is not quantized. The result lacks the weights' scales.
    """
    filters, values = filters_of_product(product), unpack_matrix(product.weights)[0]
    if filters.is_depthwise:
        return float_conv(x, values.astype(np.float32), window, filters)
    rows = _windows(x, window, filters.groups)
    is_read = values.any(1).astype(np.float32)  # Masked inputs must not widen a range.
    rows *= jnp.broadcast_to(is_read, rows.shape)
    codes = activations.to_uint8(rows, product.input_range)
    signed = (codes.values ^ np.uint8(128)).view(np.int8)
    by_group = values.reshape(len(values), filters.groups, -1)
    sums = jnp.einsum("...gk,kgn->...gn", signed, by_group, preferred_element_type=np.int32)
    sums -= (codes.zero_point - 128) * jnp.broadcast_to(by_group.sum(0, np.int32), sums.shape)
    return (sums.astype(np.float32) * codes.scale).reshape(*sums.shape[:-2], filters.features)


def _in_steps_of_the_weights(x: Array, product: Product, window: Window) -> jax.Array:
    shares: Array
    pixels = x.reshape(x.shape[0], math.prod(window.sizes), x.shape[-1])
    if product.input_range is not None:
        shared_range, shares = product.input_range, jnp.isfinite(pixels).all((1, 2))
    elif product.usual_range is not None:
        shared_range = product.usual_range[:2]
        shares = suits(UsualRange(*product.usual_range), pixels)
    else:
        return _by_window(x, product, window)
    sums, scale = exact_sums(x, product, window, shared_range)
    y, shares = sums.astype(np.float32) * scale[0], jnp.expand_dims(shares, range(1, x.ndim))
    return jax.lax.cond(
        shares.all(), lambda: y, lambda: jnp.where(shares, y, _by_window(x, product, window))
    )


def int8_conv(x: Array, product: Product, window: Window, differentiable: bool) -> jax.Array:
    """Convolves in INT8, without the bias. `differentiable` adds a straight-through gradient."""
    fixed = jax.lax.stop_gradient
    if product.smoothing is not None:
        x = x * jnp.broadcast_to(fixed(product.smoothing[1]), x.shape)
    y = _in_steps_of_the_weights(*fixed((x, product)), window)
    y *= jnp.broadcast_to(checked_scales(product), y.shape)
    if not differentiable:
        return y
    if product.input_range is not None:
        codes = activations.to_uint8(*fixed((x, product.input_range)))
        x = straight_through(activations.to_float(codes), x, codes.scale)
    surrogate = float_conv(x, differentiable_matrix(product), window, filters_of_product(product))
    return fixed(y) + (surrogate - fixed(surrogate))
