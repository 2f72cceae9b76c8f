"""3 x 3 convolutions by Winograd's method, whose sums are those of the direct product."""

import dataclasses
import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxint8 import fuse, info, ops, quantize, report
from jaxint8._numerics.window import Window
from jaxint8._runtime import backend, extension, threads
from jaxint8._runtime.info import convolution_kernel

# The largest total of a column's weights of one sign whose sums keep to 26 bits.
MOST_BOUND = (2**25 - 1) // 255
BOUND_BYTES = slice(24, 28)  # Of that total, in the packed header.


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    """With many more, these small images would take the direct product."""
    if not str(info().isa).startswith("avx"):
        pytest.skip("needs the x86 kernels")
    monkeypatch.setenv("JAXINT8_BACKEND", "native")
    with monkeypatch.context() as patch:
        patch.setattr(threads, "pool_limit", lambda: threads.Limit(2, "this test"))
        extension.limit_threads(backend.tuned_extension())
        yield
    extension.limit_threads(backend.tuned_extension())


def takes_winograd(x, kernel, padding=((1, 1), (1, 1))):
    window = Window(x.shape[1:3], (3, 3), (1, 1), (1, 1), (1, 1), padding)
    return convolution_kernel(window.encoded(), *kernel.shape[2:], 1, True).endswith("winograd")


def by_numpy(x, kernel, padding=((1, 1), (1, 1)), mode="constant"):
    """Float64 holds these integers exactly."""
    x = np.pad(np.float64(x), [(0, 0), *padding, (0, 0)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    return np.int32(np.tensordot(windows, np.float64(kernel), ((4, 5, 3), (0, 1, 2))))


def pack(kernel):
    return ops.pack(kernel, np.ones(kernel.shape[-1], np.float32))


def in_26_bits(sums):
    return sums << 6 >> 6


@pytest.mark.parametrize(
    ("shape", "features", "dtype", "padding"),
    [
        ((2, 28, 28, 128), 128, np.uint8, ((1, 1), (1, 1))),
        ((1, 39, 43, 72), 90, np.int8, ((1, 1), (1, 1))),
        ((3, 33, 30, 136), 64, np.uint8, ((0, 0), (0, 0))),
        ((1, 6, 301, 64), 125, np.int8, ((3, 0), (2, 5))),
        ((1, 250, 4, 96), 96, np.uint8, ((0, 1), (1, 1))),
        ((1, 31, 35, 104), 160, np.int8, "CIRCULAR"),
        ((1, 35, 31, 104), 160, np.uint8, "REFLECT"),
    ],
)
def test_sums_are_exact_at_any_size(rng, shape, features, dtype, padding):
    x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    kernel = rng.integers(-128, 128, (3, 3, shape[-1], features), np.int8)
    mode = {"CIRCULAR": "wrap", "REFLECT": "reflect"}.get(padding, "constant")
    margins = padding if mode == "constant" else ((1, 1), (1, 1))
    assert takes_winograd(x, kernel, margins)
    expected = by_numpy(x, kernel, margins, mode)
    np.testing.assert_array_equal(ops.conv(x, pack(kernel), padding=padding), expected, strict=True)


def test_the_largest_transforms_do_not_overflow():
    """Each patch and each column has the signs that take one point of its transform furthest."""
    of_codes = [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0]]
    of_codes += [[0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]]
    x = np.zeros((2, 48, 48, 112), np.uint8)
    for (i, down), (j, across) in itertools.product(enumerate(of_codes), repeat=2):
        for image, sign in zip(x, (1, -1), strict=True):
            high = sign * np.outer(down, across) > 0
            image[8 * i : 8 * i + 6, 8 * j : 8 * j + 6] = 255 * high[..., None]
    of_weights = [[1, 1, 1], [1, -1, 1], [-1, -1, -1], [-1, 1, -1]]
    signs = np.einsum("ai,bj->ijab", of_weights, of_weights).reshape(3, 3, 1, 16)
    kernel = np.tile(np.where(signs > 0, 127, -128).astype(np.int8), (1, 1, 112, 8))
    assert takes_winograd(x, kernel, [(0, 0), (0, 0)])
    found = ops.conv(x, pack(kernel), padding="VALID")
    np.testing.assert_array_equal(found, by_numpy(x, kernel, [(0, 0), (0, 0)]))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("excess", [0, 1])
def test_larger_sums_take_the_direct_product(sign, excess):
    x = np.full((1, 32, 32, 128), 255, np.uint8)
    share, rest = divmod(MOST_BOUND + excess, 9 * 128)
    column = sign * (share + (np.arange(9 * 128) < rest))
    kernel = np.tile(np.int8(column).reshape(3, 3, 128, 1), 128)
    weights, expected = pack(kernel), by_numpy(x, kernel)
    assert (in_26_bits(expected) != expected).any() == bool(excess)
    np.testing.assert_array_equal(ops.conv(x, weights), expected)

    # A header that understates the total shows that Winograd's method does run on this shape.
    packed = np.array(weights.packed)
    packed.reshape(-1)[BOUND_BYTES].view(np.int32)[0] -= excess
    found = ops.conv(x, dataclasses.replace(weights, packed=packed))
    np.testing.assert_array_equal(found[0, 4:-4:4, 4:-4:4], in_26_bits(expected)[0, 4:-4:4, 4:-4:4])


def test_epilogues_and_codes_follow(rng):
    x = rng.integers(-55, 200, (1, 30, 70, 96), endpoint=True)
    first, second = rng.integers(-2, 3, (2, 3, 3, 96, 96), np.int8)
    bias = rng.integers(-99, 99, 96)
    weights = pack(first), pack(second)
    assert takes_winograd(x, first)

    def block(x):
        y = ops.conv(x, weights[0], np.float32(bias), input_range=(-55, 200))
        y = ops.conv(jax.numpy.clip(y, 0, 255), weights[1], input_range=(0, 255))
        return abs(y + x)

    hidden = np.clip(by_numpy(x, first) + bias, 0, 255)
    found = jax.jit(fuse(block))(np.float32(x))
    np.testing.assert_array_equal(found, abs(by_numpy(hidden, second) + x))


def test_the_report_names_it_on_large_maps_only(rng, monkeypatch):
    layers = nn.Conv(64, (3, 3)), nn.Conv(64, (3, 3), strides=10), nn.Conv(64, (3, 3))
    model, x = nn.Sequential(layers), rng.random((2, 40, 40, 64), np.float32)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    quantized, _ = quantize(model, variables, data=[x], tolerance=None, remedies=False)
    direct = f"native {info().isa}"
    found = [layer.kernel for layer in report(quantized).layers]
    assert found == [f"{direct} winograd", direct, direct]
    if info().onednn_kernel:
        monkeypatch.setenv("JAXINT8_BACKEND", "onednn")
        assert report(quantized).engine_shares == {"onednn": 1}
