"""Corners of the program rule and its passes, each of which once went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxint8
from jaxint8 import ops
from jaxint8._ops.dense import apply_dense
from jaxint8._ops.product import Product
from jaxint8._ops.weights import Unpacked


@pytest.fixture
def conv(normal):
    def conv(size=3, **options):
        weights = ops.quantize_weights(normal(size, size, 8, 8) / (3 * size))
        bias = normal(8)
        return lambda x: ops.conv(x, weights, bias, **options)

    return conv


@pytest.mark.parametrize("combine", [jnp.add, jnp.subtract, jnp.multiply])
def test_images_of_one_pixel_each_keep_their_own_operand(check, normal, conv, combine):
    layer, x, y = conv(1), normal(5, 1, 1, 8), normal(5, 1, 1, 8)
    assert check(lambda x, y: combine(layer(x), y), x, y) == {"program": 1}


@pytest.mark.parametrize("width", [3, 8])
def test_an_infinite_factor_gives_infinities_that_a_clip_takes_back(check, normal, conv, width):
    weights, second = ops.quantize_weights(normal(3, 3, width, 8) / 9), conv()

    def scaled(x, spread):
        return jnp.clip((x - 0.25) / spread[..., : x.shape[-1]], -2, 2)

    def model(x, spread):
        return scaled(second(scaled(ops.conv(scaled(x, spread), weights), spread)), spread)

    spread = 1 + np.abs(normal(3, 1, 1, 8))
    spread[1, ..., 1] = 0
    assert check(model, normal(3, 5, 5, width), spread, flips=True) == {"program": 1}


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x[::-1],
        lambda x: jnp.concatenate([x, x]),
        lambda x: jnp.pad(x, [(0, 1), (1, 1), (1, 1), (0, 0)]),
        lambda x: jnp.pad(x > 0, [(0, 0), (1, 1), (1, 1), (0, 0)]).astype(np.float32),
    ],
)
def test_samples_that_the_call_cannot_take_are_left_in_front_of_it(check, normal, conv, before):
    first, second = conv(), conv()
    made = check(lambda x: second(jnp.tanh(first(before(x)))), normal(2, 4, 4, 8), flips=True)
    assert made == {"program": 1}


def test_booleans_are_not_summed_or_pooled_as_numbers(check, normal, conv):
    layer, both = conv(), np.ones((4, 4), bool)

    def model(x):
        is_high = layer(x) > 0
        mixed = lax.dot_general(both, is_high, (((1,), (1,)), ((), ()))).swapaxes(0, 1)
        padding = [(0, 0), (2, 2), (0, 0), (0, 0)]
        pooled = lax.reduce_window(is_high, False, lax.max, (1, 2, 1, 1), (1,) * 4, padding)
        return mixed.astype(np.float32) * layer(x), pooled

    check(model, normal(2, 4, 4, 8))


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y[jnp.arange(y.shape[0])[::-1]],
        lambda y: jnp.take(y, jnp.arange(4) * jnp.arange(y.shape[0]).min(), 1),
        lambda y: jnp.pad(y, [(0, y.shape[0]), (0, 0), (0, 0), (0, 0)]),
        lambda y: y + lax.pad(y.sum(), 0.0, []),
        lambda y: jax.image.resize(y, (y.shape[0], 8, 6, 8), "bilinear"),
    ],
)
def test_a_symbolic_batch_may_size_what_lies_between_layers(normal, conv, between):
    first, second, x = conv(), conv(), normal(3, 4, 4, 8)

    def model(x):
        return second(between(first(x)))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 8"), np.float32)
    export = jax.export.export(jax.jit(jaxint8.fuse(model)), disabled_checks=ops.export_checks())
    expected = jax.jit(model)(x)
    np.testing.assert_allclose(export(spec).call(x), expected, atol=0.01 * expected.max())


def test_a_huge_input_dilation_is_not_split_into_a_stage_for_each_phase(normal, conv):
    x, padding = normal(2, 1, 1, 8), [(1, 1), (1, 1)]
    weights = ops.quantize_weights(normal(3, 3, 8, 8))
    spread = ops.conv(x, weights, input_dilation=2**20, padding=padding)
    np.testing.assert_array_equal(spread, ops.conv(x, weights, padding=padding))


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_resize_is_read_on_the_shards_of_a_mesh(check, normal, conv, method, kind):
    first, second = conv(), conv()
    mesh, split = jax.make_mesh((1,), ("d",), (kind,)), jax.sharding.PartitionSpec("d")

    @jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
    def model(x):
        return second(jax.image.resize(first(x), (2, 8, 6, 8), method))

    with jax.set_mesh(mesh):
        x = jax.device_put(normal(2, 4, 4, 8), split)
        assert check(model, x, tolerance=0.01) == {"program": 1}


def in_groups(x):
    groups = x.reshape(*x.shape[:-1], 2, 4)
    return (groups - groups.mean((1, 2, 4), keepdims=True)).reshape(x.shape)


def twice(x):
    return jnp.concatenate([x, jnp.tanh(x)], -1)


SPELLINGS = {
    "groups of images side by side": lambda x: in_groups(jnp.concatenate([x, jnp.tanh(x)], 2)),
    "GLU after a resize": lambda x: jax.nn.glu(jax.image.resize(twice(x), (2, 6, 9, 16), "linear")),
    "a slice of a slice": lambda x: twice(x)[..., :12][..., 4:],
    "one channel with a stride": lambda x: x * x[..., 2:4:2],
    "one pixel resized": lambda x: (
        x + jax.image.resize(x.mean((1, 2), keepdims=True), x.shape, "linear")
    ),
    "integers for booleans": lambda x: x * jnp.where(x > 0, 1, -2) + x * (x < 0).astype(np.int8),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_steps_in_a_row_stay_in_the_call(check, normal, conv, name):
    first, second, x = conv(), conv(), normal(2, 4, 5, 8)
    assert check(lambda x: second(SPELLINGS[name](first(x))), x, flips=True) == {"program": 1}


def test_integers_that_float32_lacks_stay_exact(check, normal, conv):
    layer = conv()

    def model(x):
        is_high = jnp.tanh(layer(x)) > 0
        return jnp.where(is_high, 2**24 + 1, 2**24) % 2, jnp.where(is_high, 7, -1)

    check(model, normal(2, 4, 5, 8))


def test_weights_that_calibration_borrows_are_not_read_as_packed(normal):
    x, kernel = normal(3, 8), normal(8, 128)
    fused = jaxint8.fuse(lambda x, w: jnp.tanh(apply_dense(x, Product(Unpacked(w, w.shape)))))
    np.testing.assert_allclose(jax.jit(fused)(x, kernel), np.tanh(x @ kernel), atol=1e-5)
