import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8 import fuse, info, ops

from .. import oracle


def random_case(seed):
    """The shapes of an input and a kernel, and the options of a convolution."""
    rng = np.random.default_rng(seed)

    def each(*choices):
        return tuple(int(n) for n in rng.choice(choices, axes))

    axes = (2, 1, 2, 3)[seed % 4]
    groups = int(rng.choice([1, 1, 1, 2, 3, 20, 70]))
    inputs, features = rng.choice([1, 3, 8, 12, 16, 40]), rng.choice([1, 2, 5, 16, 48, 70])
    if groups > 3:
        inputs, features = rng.choice([1, 1, 1, 4]), rng.choice([1, 1, 2, 4])
    modes = ["SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", *["CAUSAL"] * (axes == 1)]
    options = {"strides": each(1, 1, 2, 3), "kernel_dilation": each(1, 1, 2)}
    if rng.random() < 0.4:
        options["padding"] = list(zip(each(-1, 0, 1, 4), each(0, 1, 3), strict=True))
        options["input_dilation"] = each(1, 1, 2)
    else:
        options["padding"] = str(rng.choice(modes))
    batch = [(), (1,), (3,), (2, 1)][rng.integers(4)]
    x = (*batch, *each(*range(2, (200, 24, 8)[axes - 1])), int(groups * inputs))
    return x, (*each(1, 2, 3, 3, 5), int(inputs), int(groups * features)), groups, options


def by_flax(x, kernel, groups, options):
    """On integers, that is `lax.conv_general_dilated` in int32."""
    stock = nn.Conv(
        kernel.shape[-1],
        kernel.shape[:-2],
        feature_group_count=groups,
        use_bias=False,
        promote_dtype=lambda *arrays, dtype: arrays,
        kernel_init=nn.initializers.zeros,
        **options,
    )
    return np.asarray(jax.jit(stock.apply)({"params": {"kernel": kernel}}, x))


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_integers_are_exact(backend, first):
    for seed in range(first, first + (4 if backend == "xla" else 12)):
        shape, kernel, groups, options = random_case(seed)
        rng, dtype = np.random.default_rng(seed), (np.uint8, np.int8)[seed % 3 == 0]
        x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        largest = 32 if seed % 5 < 3 else 128  # With headroom, and without.
        values = rng.integers(-largest, largest, kernel, np.int8)
        weights = ops.pack(values, np.ones(kernel[-1], np.float32), groups=groups)
        np.testing.assert_array_equal(ops.unpack(weights)[0], values, strict=True)
        expected = by_flax(np.int32(x), np.int32(values), groups, options)
        found = jax.jit(lambda x, w, options=options: ops.conv(x, w, **options))(x, weights)
        np.testing.assert_array_equal(found, expected, f"seed {seed}", strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])  # With a zero point of 0, and of 128.
@pytest.mark.parametrize(
    ("image", "kernel", "strides"),
    [
        ((23, 19), (3, 3, 16, 70), 1),
        ((21, 30), (3, 3, 96, 24), 2),
        ((7, 7), (5, 3, 160, 136), 1),
        ((40,), (5, 24, 16), 3),
        ((37, 30), (3, 3, 24, 128), 1),  # Whole panels, as oneDNN's bands of pixels need.
        ((18, 27), (5, 3, 40, 64), 2),
        ((7, 7), (3, 3, 512, 64), 1),  # It takes our order of the weights only on lower bands.
    ],
)
def test_bands_of_rows_are_exact(monkeypatch, rng, image, kernel, strides, dtype):
    if "onednn" not in info().available_backends:
        pytest.skip("needs oneDNN")
    monkeypatch.setenv("JAXINT8_BACKEND", "onednn")
    x = rng.integers(0, 256, (1, *image, kernel[-2]), np.uint8).view(dtype)
    values = rng.integers(-32, 32, kernel, np.int8)
    found = ops.conv(x, ops.pack(values, np.ones(kernel[-1], np.float32)), strides=strides)
    expected = by_flax(np.int32(x), np.int32(values), 1, {"strides": strides})
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("code", [1, 255])
def test_weights_whose_sums_could_pass_float32_are_exact(backend, code):
    """They have headroom, so only the sums themselves show whether oneDNN rounded them."""
    x, values = np.full((3, 6, 256), code, np.uint8), np.full((3, 3, 256, 16), 31, np.int8)
    x[0] -= np.arange(6 * 256).reshape(6, 256) % 768 == 0
    found = ops.conv(x, ops.pack(values, np.ones(16, np.float32)), padding="VALID")
    assert (np.asarray(found) == (9 * 256 * code - 1) * 31).all()


@pytest.mark.parametrize(
    "kernel", [(1, 1, 8, 17), (1, 1, 24, 144), (1, 1, 192, 70), (1, 1, 13, 40), (3, 3, 3, 32)]
)
def test_thin_products_on_a_static_range_are_exact(rng, kernel):
    x = rng.integers(-55, 200, (23, 27, kernel[2]), np.int32, endpoint=True)
    values = rng.integers(-32, 32, kernel, np.int8)
    weights = ops.pack(values, np.ones(kernel[-1], np.float32))
    found = ops.conv(np.float32(x), weights, input_range=(-55, 200))
    np.testing.assert_allclose(found, by_flax(x, np.int32(values), 1, {}), rtol=2e-7)


def test_sums_beyond_float32_are_exact(backend):
    x, values = np.full((3, 3, 512), 255, np.uint8), np.full((3, 3, 512, 16), 127, np.int8)
    x[0, 0, 0] = 254
    found = ops.conv(x, ops.pack(values, np.ones(16, np.float32)), padding="VALID")
    assert (np.asarray(found) == (9 * 512 * 255 - 1) * 127).all()


@pytest.mark.parametrize("seed", range(100, 116))
def test_floats_are_rounded_on_each_windows_own_range(route, seed):
    shape, kernel, groups, options = random_case(seed)
    rng, depth = np.random.default_rng(seed), math.prod(kernel[:-1])
    x = np.float32(rng.normal(size=shape) * 10.0 ** rng.integers(-3, 4, (*shape[:-1], 1)))
    weights = ops.quantize_weights(rng.normal(size=kernel), groups=groups)
    values, scales = map(np.asarray, ops.unpack(weights))
    values = values.reshape(depth, groups, -1)
    # A kernel of identity matrices gives the windows themselves.
    copier = np.tile(np.eye(depth, dtype=np.float32), groups).reshape(*kernel[:-1], -1)
    windows = by_flax(x, copier, groups, options)
    windows = windows.reshape(*windows.shape[:-1], groups, depth) * values.any((1, 2))
    rows = windows if groups > 1 and kernel[-2] == 1 else oracle.rounded(windows)
    expected = np.einsum("...gk,kgn->...gn", rows, values * scales.reshape(groups, -1))
    found = np.asarray(ops.conv(x, weights, **options)).reshape(expected.shape)
    errors = np.abs(found - expected).max(-1) / (np.abs(windows).max(-1) + 1e-30)
    # A value that lies between two codes may fall the other way in float32.
    assert (errors > 1e-4).sum() <= 1 + errors.size * depth / 5000 and (errors < 0.05).all()


@pytest.mark.parametrize("name", ["relu", "hard_swish", "exact_gelu"])
def test_the_epilogue(route, rng, name):
    x, residual = rng.normal(size=(2, 9, 16)), rng.normal(size=(2, 9, 70))
    weights, bias = ops.quantize_weights(rng.normal(size=(3, 16, 70)) / 4), rng.normal(size=70)
    activate = getattr(jax.nn, name, lambda y: jax.nn.gelu(y, approximate=False))
    expected = activate(ops.conv(x, weights) + bias) + residual
    found = ops.conv(x, weights, bias, activation=name, residual=residual)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_padding_is_a_real_zero(backend):
    weights = ops.pack(np.ones((3, 3, 1, 1), np.int8), np.ones(1, np.float32))
    found = ops.conv(np.ones((3, 3, 1)), weights, input_range=(-1, 3))[..., 0]
    np.testing.assert_allclose(found, [[4, 6, 4], [6, 9, 6], [4, 6, 4]], rtol=0.005)


def test_an_even_kernel_pads_more_at_the_end(backend):
    weights = ops.pack(np.ones((4, 1, 1), np.int8), np.ones(1, np.float32))
    assert ops.conv(np.ones((6, 1), np.uint8), weights).ravel().tolist() == [3, 4, 4, 4, 3, 2]


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_image_is_independent_of_its_batch(backend, rng, groups, bad):
    x = np.float32(rng.normal(size=(5, 30, 30, 16)))
    x[1] *= 1000
    x[3, 7, 7, 2] = bad
    weights = ops.quantize_weights(rng.normal(size=(3, 3, 16 // groups, 16)), groups=groups)
    together = np.asarray(ops.conv(x, weights))
    reads_it = np.zeros(x.shape, bool)
    reads_it[3, 6:9, 6:9, 2 if groups > 1 else slice(None)] = True
    np.testing.assert_array_equal(~np.isfinite(together), reads_it)
    for image, expected in zip(x, together, strict=True):
        np.testing.assert_array_equal(ops.conv(image, weights), expected)


def test_many_short_sequences_are_each_computed_as_alone(backend, rng):
    x, weights = rng.normal(size=(301, 3, 12)), ops.quantize_weights(rng.normal(size=(2, 12, 20)))
    together = ops.conv(x, weights)
    for at in (0, 127, 128, 300):
        np.testing.assert_array_equal(ops.conv(x[at], weights), together[at])


def test_a_static_range_keeps_nan_in_its_windows(backend, rng):
    x, weights = rng.normal(size=(20, 16)), ops.quantize_weights(rng.normal(size=(3, 16, 16)))
    expected = np.array(ops.conv(x, weights, input_range=(-1, 1)))
    x[9, 3], expected[8:11] = np.nan, np.nan
    np.testing.assert_allclose(ops.conv(x, weights, input_range=(-1, 1)), expected, atol=1e-5)


def test_a_fused_mean_over_a_million_pixels_keeps_its_low_bits(rng):
    x = 1 + 0.05 * rng.standard_normal((1, 1024, 1024, 8), np.float32)
    weights = ops.quantize_weights(rng.normal(size=(1, 1, 8, 8)) / 3)
    pixels = np.asarray(jax.nn.sigmoid(ops.conv(x, weights)), np.float64)
    pooled = jax.jit(fuse(lambda x: jax.nn.sigmoid(ops.conv(x, weights)).mean((1, 2))))
    assert "reduce" not in pooled.lower(x).as_text()
    np.testing.assert_allclose(pooled(x), pixels.mean((1, 2)), rtol=2e-6)


def test_empty_images_and_windows_larger_than_the_image(route):
    weights = ops.quantize_weights(np.ones((3, 2, 4)))
    assert ops.conv(np.ones((0, 5, 2)), weights).shape == (0, 5, 4)
    assert ops.conv(np.ones((2, 2, 2)), weights, padding="VALID").shape == (2, 0, 4)
    found = ops.conv(np.ones((1, 0, 2)), weights, np.arange(4.0), padding=2)
    np.testing.assert_array_equal(found, [[np.arange(4)] * 2])


def test_the_gradient_is_straight_through(rng, relative_error):
    x, kernel = (
        np.float32(rng.normal(size=(2, 8, 8, 6))),
        np.float32(rng.normal(size=(3, 3, 1, 12))),
    )
    stock = nn.Conv(12, (3, 3), 2, "CIRCULAR", feature_group_count=6, use_bias=False)

    def ours(x, kernel):
        return ops.conv(x, ops.quantize_weights(kernel, groups=6), strides=2, padding="CIRCULAR")

    found, expected = (
        jax.jit(jax.grad(lambda *args, f=f: jnp.square(f(*args)).sum(), (0, 1)))(x, kernel)
        for f in (ours, lambda x, kernel: stock.apply({"params": {"kernel": kernel}}, x))
    )
    assert max(map(relative_error, found, expected)) < 0.02


def test_depthwise_weights_are_small():
    assert ops.quantize_weights(np.ones((3, 3, 1, 960)), groups=960).packed.nbytes < 18 * 960


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: ops.conv(np.ones((2, 4, 8, 8)), w), "Put the channels last"),
        (lambda w: ops.conv(np.ones((8, 4)), w), "2 spatial axes"),
        (lambda w: ops.conv(np.ones((8, 8, 4)), w, strides=(1, 0)), "strides must be"),
        (lambda w: ops.conv(np.ones((8, 8, 4)), w, padding="FULL"), "padding must be"),
        (lambda w: ops.conv(np.ones((8, 8, 4)), w, padding=[1, 2, 3]), "padding must be"),
        (lambda w: ops.conv(np.ones((8, 8, 4)), w, padding="CAUSAL"), "for one axis"),
        (lambda w: ops.conv(np.ones((8, 8, 4)), w, input_dilation=2), "must be numbers"),
        (lambda w: ops.conv(np.ones((8, 8, 4), np.uint8), w, np.ones(8)), "Cast x to float"),
        (lambda w: ops.dense(np.ones(36), w), r"a \[K, N\] matrix"),
        (lambda w: ops.conv(np.ones((8, 4)), ops.quantize_weights(np.ones((4, 8)))), "kernel"),
        (lambda w: ops.quantize_weights(np.ones((3, 4, 8)), groups=3), "divides N = 8"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call(ops.quantize_weights(np.ones((3, 3, 4, 8))))
