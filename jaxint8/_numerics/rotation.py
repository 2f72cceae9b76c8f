"""Rotates blocks of channels by a Walsh-Hadamard matrix, as QuaRot does (Ashkboos et al., 2024).

A rotation spreads an outlier over its block, in whichever channel it turns up, so that a row's
range is used by all its values. The weights are rotated alike, which leaves the product unchanged
and evens them out too. xla_ffi/kernels/rotation.h adds the same pairs in the same order.

A smoothing asks for the rotation by a negative first factor. So it needs no array of its own, and
each slice of a stack has its own choice. The factors' signs cancel in the weights.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array, is_traced, namespace

BLOCK = 64  # Channels after the last whole block are not rotated.
_STAGES = 6
_MATRIX = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * _STAGES) / 8


def _butterflies(blocks: Array) -> jax.Array:
    """Applies the transform to the last axis, adding in an order that no batch size changes."""

    def stage(_: Array, blocks: Array) -> jax.Array:
        even, odd = blocks[..., 0::2], blocks[..., 1::2]
        return jnp.concatenate([even + odd, even - odd], -1)

    return jax.lax.fori_loop(0, _STAGES, stage, blocks * _MATRIX[0, 0])


def rotate(x: Array, axis: int) -> Array:
    """Rotates one axis of a matrix. The rotation is orthogonal, and is its own inverse."""
    xp, rows = namespace(x), x if axis else x.T
    count = rows.shape[1] // BLOCK
    head, tail = rows[:, : count * BLOCK], rows[:, count * BLOCK :]
    if xp is not np:
        head = _butterflies(head.reshape(rows.shape[0], count, BLOCK)).reshape(head.shape)
    elif axis:  # Only fitting uses NumPy, whose matrix product is the faster.
        head = (head.reshape(-1, BLOCK) @ _MATRIX).reshape(head.shape)
    else:
        head = (_MATRIX @ head.T.reshape(count, BLOCK, len(rows))).reshape(head.T.shape).T
    parts = [own if axis else own.T for own in (head, tail)]
    return xp.concatenate(parts, axis) if tail.shape[1] else parts[0]


def rotate_if_asked(x: Array, axis: int, smoothing: Array | None) -> Array:
    if smoothing is None or x.shape[axis] < BLOCK:
        return x
    if is_traced(asked := smoothing[1, 0] < 0):
        return jax.lax.cond(asked, lambda x: rotate(x, axis), lambda x: x, x)
    return rotate(x, axis) if asked else x


def asks_for_rotation(smoothing: Array | None) -> bool:
    """Returns whether the smoothing includes a rotation, in any slice if it is stacked."""
    return smoothing is not None and bool((np.asarray(smoothing)[..., 1, 0] < 0).any())


def signs(channels: int) -> np.ndarray:
    """Returns the signs that a smoothing's factors have when it includes a rotation.

    They are a bent sequence, whose transform is flat. With equal signs, an offset that all channels
    share would be gathered into one.
    """
    shared = np.arange(channels) & np.arange(channels) >> 3
    return np.where((shared ^ shared >> 1 ^ shared >> 2) & 1, np.float32(1), np.float32(-1))


def has_valid_signs(smoothing: np.ndarray) -> np.ndarray:
    """Returns, for each stacked slice, whether its factors are all positive or match `signs`."""
    found = np.sign(smoothing[..., 1, :])
    return (found > 0).all(-1) | (found == signs(found.shape[-1])).all(-1)


def with_rotation(smoothing: np.ndarray) -> np.ndarray:
    """Returns the same smoothing, followed by a rotation."""
    return np.stack([smoothing[0], np.copysign(smoothing[1], signs(smoothing.shape[1]))])
