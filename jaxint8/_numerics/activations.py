"""Quantizes activations to 8 bits. xla_ffi/kernels/quantize.h does the same uint8 arithmetic."""

from typing import Generic, NamedTuple

import numpy as np

from jaxint8._numerics.arrays import Array, ArrayT, namespace
from jaxint8._numerics.rotation import rotate_if_asked

_SMALLEST_SCALE = np.float32(1e-36)  # Keeps the reciprocal finite.


class Codes(NamedTuple, Generic[ArrayT]):
    """Quantized activations: `scale * (values - zero_point)`, with both given for each row."""

    values: ArrayT
    scale: ArrayT
    zero_point: ArrayT


def _row_ranges(x: Array, input_range: Array | None) -> tuple[Array, Array, Array]:
    """Returns each row's low and high, widened to include zero, and whether it is quantizable."""
    xp = namespace(x)
    usable = xp.isfinite(x).all(-1, keepdims=True)
    if input_range is None:
        low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    else:
        low, high = (xp.broadcast_to(bound, usable.shape) for bound in input_range)
        usable &= xp.isfinite(input_range).all() & (low <= high)
    return xp.minimum(low, 0), xp.maximum(high, 0), usable


def to_uint8(x: ArrayT, input_range: Array | None) -> Codes[ArrayT]:
    """Quantizes rows to asymmetric uint8. A row with a NaN or an infinity gets a NaN scale."""
    xp = namespace(x)
    low, high, usable = _row_ranges(x, input_range)
    # Halving first cannot overflow.
    scale = xp.maximum((0.5 * high - 0.5 * low) * np.float32(2 / 255), _SMALLEST_SCALE)
    inverse = 1 / scale
    zero_point = xp.minimum(xp.round(-low * inverse), 255)
    codes = xp.clip(xp.round(x * inverse) + zero_point, 0, 255)
    return Codes(
        codes.astype(np.uint8), xp.where(usable, scale, np.nan), zero_point.astype(np.int32)
    )


def to_int8(x: ArrayT, input_range: Array | None) -> Codes[ArrayT]:
    """Quantizes rows to symmetric int8, in [-127, 127]."""
    xp = namespace(x)
    low, high, usable = _row_ranges(x, input_range)
    scale = xp.maximum(xp.maximum(-low, high) * np.float32(1 / 127), _SMALLEST_SCALE)
    codes = xp.round(xp.clip(x * (1 / scale), -127, 127))
    return Codes(
        codes.astype(np.int8), xp.where(usable, scale, np.nan), xp.zeros_like(scale, np.int32)
    )


def to_float(codes: Codes[ArrayT]) -> ArrayT:
    return (codes.values.astype(np.int32) - codes.zero_point).astype(np.float32) * codes.scale


def smooth(x: Array, smoothing: Array | None) -> Array:
    """Centres and rescales each channel of `[rows, K]`, and rotates them if that is asked for.

    `smoothing` holds the centres, then the factors.
    """
    if smoothing is None:
        return x
    return rotate_if_asked((x - smoothing[0:1]) * smoothing[1:2], 1, smoothing)
