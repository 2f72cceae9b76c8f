"""The checked static range, or "usual range": whether an image may use a calibrated range.

xla_ffi/program/usual_range.h makes the same decision.
"""

from typing import NamedTuple

import numpy as np

from jaxint8._numerics.activations import to_uint8
from jaxint8._numerics.arrays import Array, namespace

_SAMPLED_CODES, _FEWEST_SAMPLES, _MOST_SAMPLES = 4096, 16, 128
_LEAST_USE = 0.25  # The share of the range that an image must span, if `least_detail` is 0.


class UsualRange(NamedTuple):
    """The four numbers that a convolution stores, in the units of its smoothed input.

    Format version 2 has only the first two.
    """

    low: Array | float
    high: Array | float
    least_detail: Array | float = 0  # The least mean difference between neighbouring pixels.
    # A pixel counts as very small if all its magnitudes are below this.
    faint_peak: Array | float = 0


def is_image(sizes: tuple[int, ...]) -> bool:
    """Returns whether at least two spatial axes are longer than 1.

    Otherwise it is a sequence, which never shares one range, so no output depends on a later input.
    """
    return sum(size > 1 for size in sizes) > 1


def sampled_pixels(pixels: int, channels: int) -> np.ndarray:
    """Returns the indices of the pixels that are checked. Each is compared with the next one."""
    pairs = pixels - 1
    count = min(pairs, max(min(_SAMPLED_CODES // channels, _MOST_SAMPLES), _FEWEST_SAMPLES))
    samples = np.arange(count, dtype=np.int64)
    return samples if count == pairs else samples * 2654435769 % 2**32 * pairs >> 32


def suits(usual: UsualRange, images: Array) -> Array:
    """Returns which of the smoothed `[images, pixels, channels]` may use the calibrated range."""
    xp, at = namespace(images), sampled_pixels(*images.shape[1:])
    low, high = xp.minimum(usual.low, 0), xp.maximum(usual.high, 0)
    least, most = xp.minimum(images.min((1, 2)), 0), xp.maximum(images.max((1, 2)), 0)
    is_used = (usual.least_detail > 0) | (most - least >= _LEAST_USE * (high - low))
    fits = (least >= low) & (most <= high) & is_used
    own, following = (to_uint8(images[:, own], xp.stack(usual[:2])) for own in (at, at + 1))
    codes = own.values.astype(np.int32)
    detail = (xp.abs(codes - following.values) * own.scale).mean((1, 2))
    faint = (xp.abs(codes - own.zero_point) * own.scale).max(2) < usual.faint_peak
    return fits & (detail >= usual.least_detail) & (faint.sum(1) <= 1 + len(at) // 32)
