"""Quantizes weights to int8 with headroom, which keeps int16 partial sums from saturating.

Without VNNI, x86 adds neighbouring products in saturating int16. If in each aligned group of four
weights the positive ones sum to at most 128, and the negative ones to at least -128, no uint8
input can overflow it. That costs less precision than giving up a whole bit.
"""

import numpy as np

from jaxint8._numerics.arrays import Array, ArrayT, namespace, pad_axis, round_up

GROUP = 4
# Rounding can raise each of the four by a half.
_BOUND_BEFORE_ROUNDING = 128 - GROUP / 2


def _one_sided_sums(weights: Array) -> Array:
    """Returns each column's largest total of one sign within an aligned group of rows."""
    xp = namespace(weights)
    depth, columns = weights.shape
    groups = pad_axis(weights, 0, round_up(depth, GROUP)).reshape(-1, GROUP, columns)
    return xp.maximum(xp.maximum(groups, 0).sum(1), -xp.minimum(groups, 0).sum(1)).max(0)


def factors_before_rotation(channels: int) -> np.ndarray:
    """Returns smoothing factors that make rotated weights lose less precision to headroom.

    A column's scale is set by a group whose weights share a sign. After a Walsh-Hadamard transform,
    a group's sum comes only from every fourth channel. Shrinking those channels' weights makes the
    others cancel within each group, which gains more than the larger inputs cost.
    """
    return np.where(np.arange(channels) % GROUP, np.float32(1), np.float32(1.5))


def column_scales(kernel: Array, headroom: bool = True) -> Array:
    """Returns the step of each column's int8 grid, for a float32 `[K, N]` matrix.

    Depthwise kernels widen before they add, and so need no headroom.
    """
    xp = namespace(kernel)
    if headroom:  # Dividing by four first cannot overflow.
        scales = _one_sided_sums(kernel * 0.25) * np.float32(4 / _BOUND_BEFORE_ROUNDING)
    else:
        scales = xp.abs(kernel).max(0) * np.float32(1 / 127)
    return xp.where(scales < 1e-36, np.float32(1), scales)


def quantize_columns(kernel: ArrayT, headroom: bool = True) -> tuple[ArrayT, Array]:
    """Rounds a float32 `[K, N]` matrix to int8 values, and returns them with `column_scales`."""
    scales = column_scales(kernel, headroom)
    return namespace(kernel).round(kernel / scales[None]).astype(np.int8), scales
