"""Each usual step between two layers leaves them one call, whatever the layers and the dtype."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops
from jaxint8._fusion.rules import rewrite

SHAPE = 2, 6, 8, 16


def stock(module):
    """With uneven parameters, in the input's dtype."""

    def apply(x):
        shapes = jax.eval_shape(module.init, jax.random.key(0), x)
        values = jax.tree.map(lambda s: 1.2 + np.cos(np.arange(s.size)).reshape(s.shape), shapes)
        return module.apply(jax.tree.map(lambda a: a.astype(x.dtype), values), x).astype(x.dtype)

    return apply


def by_channel(x):
    return np.linspace(-1, 1, x.shape[-1]).astype(x.dtype)


def padded(*widths, **options):
    return lambda x: jnp.pad(x, [(0, 0), *widths, (0, 0)], **options)


def resized(height, width, method):
    return lambda x: jax.image.resize(x, (len(x), height, width, x.shape[-1]), method)


STEPS = {
    **{name: getattr(nn, name) for name in ("leaky_relu", "elu", "selu", "celu", "softplus")},
    **{name: getattr(nn, name) for name in ("glu", "hard_tanh", "soft_sign", "log_sigmoid")},
    **{name: getattr(nn, name) for name in ("gelu", "silu", "hard_swish", "hard_sigmoid")},
    "softmax": nn.softmax,
    "PReLU": stock(nn.PReLU()),
    "PReLU by channel": lambda x: jnp.where(x > 0, x, by_channel(x) * x),
    "Mish": jax.nn.mish,
    "QuickGELU": lambda x: x * nn.sigmoid(1.702 * x),
    "squared ReLU": lambda x: nn.relu(x) ** 2,
    "snake": lambda x: x + jnp.sin(2 * x) ** 2 / 2,
    "where": lambda x: jnp.where((x > -1) & ~(x > 2), x, 0.5 * x),
    "clip": lambda x: jnp.clip(x, -0.5, by_channel(x) + 1),
    "powers": lambda x: jnp.abs(x) ** 1.5 - x**3 / 9 + (1 + x * x) ** -2,
    "logs": lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)) + jnp.exp(-x * x),
    "LayerNorm": stock(nn.LayerNorm()),
    "RMSNorm": stock(nn.RMSNorm()),
    "GroupNorm": stock(nn.GroupNorm(4)),
    "GroupNorm in two passes": stock(nn.GroupNorm(4, use_fast_variance=False)),
    "InstanceNorm": stock(nn.InstanceNorm()),
    "BatchNorm": lambda x: nn.relu(stock(nn.BatchNorm(use_running_average=True))(jnp.tanh(x))),
    "unit length": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    "squeeze and excite": lambda x: x * nn.sigmoid(x.mean((1, 2), keepdims=True)),
    "concatenation": lambda x: jnp.concatenate([nn.relu(x), x, nn.relu(-x)[..., :3]], -1),
    "slice": lambda x: x[..., 3:11],
    "swapped halves": lambda x: jnp.concatenate(jnp.split(x, 2, -1)[::-1], -1),
    "more channels": lambda x: jnp.pad(x, [(0, 0)] * 3 + [(3, 5)]),
    "zeros around": padded((1, 2), (0, 3)),
    "ones around": padded((1, 1), (1, 1), constant_values=1),
    **{mode: padded((2, 1), (1, 3), mode=mode) for mode in ("reflect", "edge", "wrap")},
    "crop": lambda x: x[:, 1:-1, ::2],
    "nearest": resized(12, 12, "nearest"),
    "bilinear": resized(12, 16, "bilinear"),
    "bilinear and smaller": resized(4, 4, "bilinear"),
    "bicubic": resized(9, 8, "cubic"),
    "repeat": lambda x: jnp.repeat(jnp.repeat(x, 2, 1), 3, 2),
    "max pool": lambda x: nn.max_pool(x, (2, 2), (2, 2)),
    "average pool": lambda x: nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False),
}
LAYERS = [("dense", "dense"), ("conv", "conv"), ("dense", "conv"), ("conv", "dense")]
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]


@functools.cache
def layer(kind, inputs):
    rng, taps = np.random.default_rng(inputs), (3, 3) if kind == "conv" else ()
    kernel = rng.standard_normal((*taps, inputs, 16), np.float32) / (inputs * np.prod(taps)) ** 0.5
    weights, bias = ops.quantize_weights(kernel), rng.standard_normal(16, np.float32) / 4
    return lambda x: getattr(ops, kind)(x, weights, bias)


def model(name, kinds):
    def apply(x):
        between = STEPS[name](layer(kinds[0], 16)(x / 2 - 0.25))
        return layer(kinds[1], between.shape[-1])(between.astype(x.dtype))

    return apply


@pytest.mark.parametrize("name", STEPS)
def test_the_step_stays_in_the_call(name):
    """Each pair of layers comes once, and the dtypes and batches take turns."""
    for at, kinds in enumerate(LAYERS, len(name)):
        x = jax.ShapeDtypeStruct((1 + at % 2, *SHAPE[1:]), DTYPES[at % 3])
        graph = rewrite(jax.make_jaxpr(model(name, kinds))(x), "auto").graph
        (call,) = (node for node in graph.nodes if node.fused or node.name == "jaxint8")
        assert graph.inputs[0] in call.inputs and graph.results == call.outputs, (kinds, x)


@pytest.mark.parametrize(("at", "name"), list(enumerate(STEPS)))
def test_the_step_keeps_its_values(check, normal, at, name):
    x = normal(1 + at % 3, *SHAPE[1:])
    assert check(model(name, LAYERS[at % 4]), x, flips=True) == {"program": 1}


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ["gelu", "GroupNorm", "bilinear", "concatenation"])
def test_half_precision_is_as_close_to_float32_fused_as_unfused(
    normal, relative_error, name, dtype
):
    function, x = model(name, ("conv", "dense")), normal(*SHAPE).astype(dtype)
    fused, exact = jax.jit(jaxint8.fuse(function))(x), jax.jit(function)(x.astype(np.float32))
    assert fused.dtype == dtype
    assert relative_error(fused, exact) <= 1.1 * relative_error(jax.jit(function)(x), exact)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_transformer_layer_in_half_precision_is_three_calls(normal, relative_error, dtype):
    def block(x):
        normed = STEPS["RMSNorm"](x)
        q, k, v = (layer("dense", 16)(normed * scale).reshape(2, -1, 2, 8) for scale in (1, 2, -1))
        mixed = nn.dot_product_attention(q, k, v).reshape(x.shape)
        return STEPS["LayerNorm"](x + layer("dense", 16)(mixed))

    x = normal(2, 12, 16).astype(dtype)
    graph = rewrite(jax.make_jaxpr(block)(x), "auto").graph
    assert [node.name for node in graph.nodes if node.fused] == ["program", "attention", "program"]
    assert relative_error(jax.jit(jaxint8.fuse(block))(x), jax.jit(block)(x.astype("f"))) < 0.03


def grouped(x):
    groups = x.reshape(len(x), 4, -1)
    return jax.nn.standardize(groups).reshape(x.shape)


CHANNELS_FIRST = {
    "GroupNorm": grouped,
    "Snake": lambda x: x + jnp.sin(x) ** 2,
    "nearest": lambda x: jax.image.resize(x, (*x.shape[:2], 9, 12), "nearest"),
    "flatten": lambda x: x.reshape(len(x), -1),
}


@pytest.mark.parametrize("name", CHANNELS_FIRST)
def test_steps_with_channels_first(check, normal, name):
    def apply(w, x):
        x = CHANNELS_FIRST[name](jax.lax.conv(x, w["first"], (1, 1), "SAME"))
        return x @ w["head"] if x.ndim == 2 else jax.lax.conv(x, w["second"], (1, 1), "SAME")

    shapes = {"first": (16, 8, 3, 3), "second": (16, 16, 3, 3), "head": (16 * 6 * 8, 8)}
    w, x = {key: normal(*shape) / 8 for key, shape in shapes.items()}, normal(2, 8, 6, 8)
    function, params = jaxint8.quantize(apply, w, data=[jax.ShapeDtypeStruct(x.shape, x.dtype)])
    assert check(function, params, x, flips=True) == {"program": 1}
