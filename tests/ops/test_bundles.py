"""A convolution's companions act alike inside its packed weights and beside them."""

import itertools

import jax
import numpy as np
import pytest

from jaxint8 import ops
from jaxint8._numerics.window import window_of
from jaxint8._ops.conv import Conv, apply_conv
from jaxint8._ops.product import Product, companions_of, stamped, unbundled

NAMES = ("smoothing", "bias", "usual_range")
SETS = [names for count in range(4) for names in itertools.combinations(NAMES, count)]
CONV = Conv(window_of((5, 5), (3, 3), 1, "SAME", 1, 1))


def product_with_companions(rng, channels, features, groups):
    kernel = rng.standard_normal((3, 3, channels // groups, features), np.float32)
    return Product(
        ops.quantize_weights(kernel, groups=groups),
        bias=rng.standard_normal(features, np.float32),
        smoothing=np.float32([np.zeros(channels), rng.uniform(0.5, 1.5, channels)]),
        usual_range=np.float32([-9, 9, 0.01, 0]),
    )


@jax.jit
def convolved(x, products):
    return [apply_conv(x, product, CONV) for product in products]


# In each, the plain size of one companion would equal another's, or their difference.
@pytest.mark.parametrize("shape", [(8, 8, 1), (96, 128, 2), (32, 32, 32)])
def test_an_arrays_size_tells_what_it_holds(tuned, rng, shape):
    product = product_with_companions(rng, *shape)
    bundles = [stamped(product, names) for names in SETS]
    for names, bundle in zip(SETS, bundles, strict=True):
        assert companions_of(bundle).keys() == set(NAMES) - set(names)
        np.testing.assert_equal(companions_of(unbundled(bundle)), companions_of(product))
    x = rng.standard_normal((1, 5, 5, shape[0]), np.float32)
    by_window, apart, *others = convolved(x, [product._replace(usual_range=None), *bundles])
    assert not np.array_equal(by_window, apart)
    for y in others:
        np.testing.assert_array_equal(y, apart)


@pytest.mark.filterwarnings("ignore:.*packed for another")
def test_a_bundle_survives_repacking(tuned, rng, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JAXINT8_BACKEND", "xla")
        product = product_with_companions(rng, 8, 8, 1)
    x = rng.standard_normal((1, 5, 5, 8), np.float32)
    np.testing.assert_array_equal(*convolved(x, [product, stamped(product, NAMES)]))
