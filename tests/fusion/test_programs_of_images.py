"""Fused convolutions against the same program unfused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops


@pytest.fixture
def conv(normal):
    def conv(inputs, features, size=3, groups=1, **options):
        kernel = normal(size, size, inputs // groups, features) / (size * (inputs / groups) ** 0.5)
        weights, bias = ops.quantize_weights(kernel, groups=groups), normal(features)
        return lambda x: ops.conv(x, weights, bias, **options)

    return conv


@pytest.fixture
def norm(normal):
    def norm(width):
        params = {"scale": normal(width), "bias": normal(width)}
        statistics = {"mean": normal(width), "var": 0.5 + np.abs(normal(width))}
        variables = {"params": params, "batch_stats": statistics}
        return lambda x: nn.BatchNorm(use_running_average=True).apply(variables, x)

    return norm


@pytest.mark.parametrize("seed", range(16))
def test_random_networks(check, normal, conv, norm, seed):
    rng, width = np.random.default_rng(seed), (8, 20, 64, 72)[seed % 4]
    gate = conv(width, width, 1)
    unary = [
        *(nn.relu, nn.relu6, nn.silu, nn.gelu, nn.hard_swish, nn.sigmoid, lambda x: x / 3 - 1),
        lambda x: nn.max_pool(x, (3, 3), padding="SAME"),
        lambda x: nn.avg_pool(x, (2, 3), padding="SAME"),
        lambda x: x * nn.hard_sigmoid(gate(x.mean((1, 2), keepdims=True))),
        *(norm(width), norm(width), conv(width, width), conv(width, width, 1)),
        *(conv(width, width, groups=width), conv(width, width, groups=4, activation="relu")),
    ]
    first, picks = conv(3, width, strides=2), rng.integers(0, 1000, (9, 3))

    def network(x):
        values = [first(x)]
        for kind, a, b in picks:
            x = values[-1] if a % 3 else values[a % len(values)]
            values.append(unary[b % len(unary)](x) if kind % 4 else x + values[b % len(values)])
        return values[-1] + values[-2], values[picks[0, 0] % len(values)]

    assert check(network, normal(1 + seed % 3, 19, 14, 3), flips=True) == {"program": 1}


def test_a_reused_convolution_keeps_its_path_without_the_norm(check, normal, conv, norm):
    layer, bn = conv(8, 8), norm(8)

    def network(x, y):
        h = layer(x)
        return bn(h) + h, layer(y), bn(layer(x + y))

    check(network, normal(2, 6, 6, 8), normal(2, 6, 6, 8))


def test_a_bias_is_scaled_with_its_norm(check):
    weights = ops.quantize_weights(np.ones((3, 1, 2)), groups=2)
    variables = {
        "params": {"scale": np.full(2, 6, "f"), "bias": np.zeros(2, "f")},
        "batch_stats": {"mean": np.zeros(2, "f"), "var": np.full(2, 4, "f")},
    }

    @jax.jit
    @jaxint8.fuse
    def network(x):
        return nn.BatchNorm(True).apply(variables, ops.conv(x, weights, np.ones(2)))

    np.testing.assert_allclose(network(np.zeros((1, 5, 2), "f")), 3, rtol=1e-5)


@pytest.mark.parametrize("images", [1, 8])
@pytest.mark.parametrize(
    "between",
    [
        lambda y: (y - y.mean((0, 1, 2))) * jax.lax.rsqrt(y.var((0, 1, 2))),
        lambda y: y * jnp.arange(8.0)[:, None],
        lambda y: y + jnp.arange(8.0)[:, None, None],
        lambda y: y - y.max(-1, keepdims=True),
        lambda y: y + y.transpose(0, 2, 1, 3),
        lambda y: y + y[::-1],
        lambda y: 1 - y,
        lambda y: y - nn.relu(y) + y * y,
        lambda y: y - y.mean(1, keepdims=True),
        lambda y: jnp.maximum(jnp.minimum(y, 0.5), 1) + jnp.maximum(y, jnp.arange(8.0)),
        lambda y: y * nn.relu6(y + 2) / 6,
        lambda y: nn.relu(y.reshape(-1, 8, 4, 16) * jnp.arange(16.0)).reshape(y.shape),
        lambda y: nn.relu(y).reshape(1, -1, 8, 8),
        lambda y: jax.lax.reduce_window(y, 0.0, jax.lax.add, (1, 1, 1, 3), (1,) * 4, "SAME"),
        lambda y: jax.lax.reduce_window(y, 0.0, jax.lax.add, (2, 2, 1, 1), (1,) * 4, "SAME"),
        lambda y: nn.avg_pool(y, (3, 3), (2, 2), "SAME", count_include_pad=False),
    ],
)
def test_near_misses_keep_their_meaning(check, normal, conv, between, images):
    first, second = conv(8, 8), conv(8, 8)
    check(lambda x: second(between(first(x))), normal(images, 8, 8, 8), flips=True)


def test_nan_passes_through_clamps_and_pools(normal, conv):
    first, second = conv(8, 16), conv(16, 8)
    x = normal(3, 8, 8, 8)
    x[1, 2, 2, 2] = np.nan
    network = jaxint8.fuse(lambda x: second(nn.max_pool(nn.relu6(first(x)), (2, 2), (2, 2))))
    y = np.asarray(jax.jit(network)(x))
    reads_it = np.zeros(y.shape, bool)
    reads_it[1, :3, :3] = True
    np.testing.assert_array_equal(np.isnan(y), reads_it)


@pytest.mark.parametrize("bad_part", [0, 1])
def test_a_concatenation_whose_codes_are_declined_has_all_its_floats(normal, conv, bad_part):
    first, second, last = conv(8, 16, 1), conv(8, 8, 1), conv(24, 8, input_range=(-9, 9))
    images = [normal(3, 8, 8, 8), normal(3, 8, 8, 8)]
    images[bad_part][1, 2, 2, 2] = np.nan

    def network(x, y):
        return last(jnp.concatenate([first(x), jnp.sin(second(y))], -1))

    expected = network(*images)
    assert np.isnan(expected).sum() == 9 * 8
    np.testing.assert_allclose(jax.jit(jaxint8.fuse(network))(*images), expected, atol=0.03)


def test_under_vmap_and_with_a_symbolic_batch(check, normal, conv, norm):
    first, bn, second = conv(8, 16), norm(16), conv(16, 8, strides=2)
    network = jaxint8.fuse(lambda x: second(nn.relu(bn(first(x)))).mean((-3, -2)))
    x = normal(3, 8, 8, 8)
    assert check(jax.vmap(network), x, flips=True) == {"program": 1}
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, 8, 8"), np.float32)
    exported = jax.export.export(jax.jit(network), disabled_checks=ops.export_checks())(spec)
    assert exported.mlir_module().count("custom_call @jaxint8") == 1
    np.testing.assert_allclose(exported.call(x), jax.jit(network)(x), atol=1e-5)
