"""A net's first layers: few channels read in place, and a pool that takes bands of the result."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8 import fuse, ops

from .test_conv import by_flax

pytestmark = pytest.mark.usefixtures("tuned")

RANGE = (-55, 200)  # Its codes are exactly the integers in it.


def integer_layer(rng, kernel):
    values = rng.integers(-32, 32, kernel, np.int8)
    return np.int32(values), ops.pack(values, np.ones(kernel[-1], np.float32))


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((37, 45), (7, 7, 3, 70), {"strides": 2}),
        ((19, 21), (3, 3, 3, 16), {"padding": [(4, 0), (5, 4)]}),
        ((19, 21), (2, 5, 5, 24), {"padding": "REFLECT", "kernel_dilation": (2, 1)}),
        ((17, 16), (1, 19, 1, 8), {}),
        ((900,), (4, 12, 40), {"strides": 3}),
    ],
)
def test_few_channels_are_exact(rng, image, kernel, options):
    x = rng.integers(0, 256, (1, *image, kernel[-2]), np.uint8)
    values = rng.integers(-128, 128, kernel, np.int8)
    weights = ops.pack(values, np.ones(kernel[-1], np.float32))
    for own in (x, x.view(np.int8)):  # With a zero point of 0, and of 128.
        expected = by_flax(np.int32(own), np.int32(values), 1, options)
        np.testing.assert_array_equal(ops.conv(own, weights, **options), expected, strict=True)


@pytest.mark.parametrize("images", [1, 4])  # Threads share an image, or have their own.
@pytest.mark.parametrize(
    ("image", "features", "reduce", "window", "strides", "padding"),
    [
        ((61, 130), 72, "max", (3, 3), (2, 2), ((1, 1), (1, 1))),
        ((70, 90), 64, "add", (2, 2), (2, 2), ((0, 0), (0, 0))),
        ((50, 33), 5, "max", (2, 1), (5, 1), ((1, 0), (0, 0))),
        ((9, 9), 16, "max", (5, 5), (1, 1), ((2, 2), (2, 2))),
    ],
)
def test_a_pooled_stem_is_exact(rng, images, image, features, reduce, window, strides, padding):
    values, weights = integer_layer(rng, (3, 3, 3, features))
    x = rng.integers(*RANGE, (images, *image, 3), np.int32, endpoint=True)

    def pool(y):
        start, operation = (-np.inf, jax.lax.max) if reduce == "max" else (0.0, jax.lax.add)
        sizes = (1, *window, 1), (1, *strides, 1), ((0, 0), *padding, (0, 0))
        return jax.lax.reduce_window(jnp.abs(y - 3), start, operation, *sizes)

    stem = jax.jit(fuse(lambda x: pool(ops.conv(x, weights, input_range=RANGE))))
    expected = pool(np.float32(by_flax(x, values, 1, {})))
    np.testing.assert_allclose(stem(np.float32(x)), expected, rtol=1e-6, atol=1e-5)


def test_a_pools_floats_serve_a_reader_that_declines_its_codes(rng):
    (_, first), (_, second) = (integer_layer(rng, (3, 3, n, 8)) for n in (3, 8))
    x = np.float32(rng.integers(*RANGE, (1, 24, 24, 3)))
    x[0, 5, 5, 0] = np.nan

    def network(x, pool):
        return ops.conv(
            pool(ops.conv(x, first, input_range=RANGE)), second, input_range=(-1e5, 1e5)
        )

    found = jax.jit(fuse(lambda x: network(x, lambda y: nn.max_pool(y, (2, 2), (2, 2)))))(x)
    expected = network(x, lambda y: np.asarray(y).reshape(1, 12, 2, 12, 2, 8).max((2, 4)))
    assert 0 < np.isnan(expected).mean() < 0.2
    np.testing.assert_allclose(found, expected, rtol=1e-6)
