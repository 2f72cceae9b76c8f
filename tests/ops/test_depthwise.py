"""Depthwise convolutions of codes, and the epilogue that writes nothing but codes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8 import fuse, ops


def by_numpy(x, kernel, strides, padding):
    x = np.pad(x, [*padding, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[:2], (0, 1))
    return np.einsum("yxcij,ijc->yxc", windows[:: strides[0], :: strides[1]], kernel[:, :, 0])


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding"),
    [
        ((61, 131, 24), (3, 3), (1, 1), [(1, 1), (1, 1)]),
        ((60, 140, 70), (3, 3), (2, 2), [(0, 1), (0, 1)]),
        ((7, 7, 330), (5, 5), (1, 1), [(2, 2), (2, 2)]),
        ((15, 13, 64), (5, 5), (2, 2), [(2, 2), (2, 2)]),
        ((13, 150, 88), (5, 5), (1, 1), [(2, 2), (2, 2)]),
        ((11, 9, 40), (7, 7), (1, 1), [(9, 0), (3, 8)]),
        ((16, 17, 16), (7, 7), (2, 2), [(3, 3), (3, 3)]),
        ((9, 119, 112), (3, 3), (1, 1), [(4, 1), (0, 5)]),
        ((9, 33, 5), (7, 9), (1, 1), [(3, 3), (4, 4)]),
        ((30, 9, 17), (2, 4), (3, 1), [(4, 0), (0, 6)]),
        ((70, 1, 8), (3, 1), (1, 2), [(0, 0), (0, 0)]),
        ((1, 200, 40), (1, 2), (1, 2), [(0, 0), (1, 0)]),
    ],
)
def test_sums_are_exact_at_any_size(rng, shape, window, strides, padding):
    x = rng.integers(-55, 200, shape, endpoint=True)
    kernel = rng.integers(-128, 128, (*window, 1, shape[-1]), np.int8)
    weights = ops.pack(kernel, np.ones(shape[-1], np.float32), groups=shape[-1])
    options = {"strides": strides, "padding": padding, "input_range": (-55, 200)}
    found = ops.conv(np.float32(x), weights, **options)
    np.testing.assert_allclose(found, by_numpy(x, kernel, strides, padding), rtol=2e-7)


@pytest.mark.parametrize(
    "activate",
    [jax.nn.relu6, jax.nn.silu, jax.nn.hard_swish, lambda y: jnp.clip(y, -0.5, 2), lambda y: y],
)
def test_codes_are_clamped_whatever_the_factors(rng, activate):
    """The last columns have factors under which a code's steps would overflow int32."""
    channels, low, high = 112, -3.0, 9.75
    x = rng.integers(0, 256, (1, 9, 11, channels))
    kernel = rng.integers(-128, 128, (3, 3, 1, channels), np.int8)
    factors = np.float32(rng.normal(size=channels) * 2e-4)
    factors[[70, 105]] = 1e9, -1e9
    ones = np.ones(channels, np.float32)
    first = ops.pack(kernel, ones, groups=channels)
    copier = ops.pack(np.ones((1, 1, 1, channels), np.int8), ones, groups=channels)

    def both(x):
        y = activate(ops.conv(x, first, input_range=(0, 255)) * factors)
        return ops.conv(y, copier, input_range=(low, high))

    y = by_numpy(x[0], kernel, (1, 1), [(1, 1), (1, 1)]) * factors
    expected = np.clip(activate(np.float32(y)), low, high)
    found = jax.jit(fuse(both))(np.float32(x))[0]
    np.testing.assert_allclose(found, expected, atol=0.501 * (high - low) / 255)
