import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8


# The files in version1/ were saved from these two models, so they must not change.
class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(x.shape[-1], name="mix")(x), None


class LinenNet(nn.Module):
    width: int = 12

    @nn.compact
    def __call__(self, ids, lengths):
        embed = nn.Embed(20, self.width, name="embed")
        x = nn.RNN(nn.OptimizedLSTMCell(self.width, name="lstm"))(embed(ids), seq_lengths=lengths)
        x = nn.RNN(nn.GRUCell(self.width, name="gru"))(x, reverse=True)
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        x = nn.BatchNorm(use_running_average=True, name="norm")(stack(name="blocks")(x, None)[0])
        gain = self.param(
            "gain", nn.with_partitioning(nn.initializers.ones, (None,)), (1,), jnp.bfloat16
        )
        return embed.attend(x * gain.astype(x.dtype))


class NnxNet(nnx.Module):
    def __init__(self, width=12, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(20, width, rngs=rngs)
        self.lstm = nnx.RNN(nnx.LSTMCell(width, width, rngs=rngs))
        self.layers = nnx.List(
            [nnx.Linear(width, width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)]
        )
        self.again = self.layers[0]

    def __call__(self, ids, lengths):
        x = self.lstm(self.embed(ids), seq_lengths=lengths)
        return self.embed.attend(self.again(self.layers[1](self.layers[0](x))))


# The files in version2/ were saved from these five.
class SpikedBlock(nn.Module):
    @nn.compact
    def __call__(self, x, spike):
        return x + nn.Dense(16, name="mix")(x.at[:, 0].set(spike * jnp.exp(x[:, 1] / 4))), None


class SpikedStack(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(SpikedBlock, variable_axes={"params": 0}, split_rngs={"params": True})
        return stack(name="blocks")(jnp.asarray(x), jnp.array([0, 1e12, 0]))[0]


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jnp.reshape(x, (-1, 4, 2, 2))
        x = nn.relu(nn.Conv(8, (3, 3), mask=np.tri(3)[:, :, None, None] * np.ones((2, 8)))(x))
        x = nn.Conv(16, (3, 2), feature_group_count=8)(x)
        return nn.ConvTranspose(8, (2, 2), (2, 1), transpose_kernel=True)(x)


class ImageNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(8, (3, 3))(jnp.reshape(x, (-1, 8, 8, 1))))
        return nn.Conv(8, (3, 3), feature_group_count=8)(x)


def with_dropout():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def function(params, x):
    def step(h, x):
        a, b = jnp.split(x @ params["cell"][0], 3), jnp.split(h @ params["cell"][1], 3)
        z, r = jax.nn.sigmoid(a[0] + b[0]), jax.nn.sigmoid(a[1] + b[1])
        h = z * h + (1 - z) * jnp.tanh(a[2] + r * b[2])
        return h, h

    x = jax.lax.scan(step, jnp.zeros(16), x)[1]
    x = jax.lax.scan(lambda x, w: (x + x @ w[::-1, :16].T, None), x, params["stack"])[0]
    return x @ params["table"].T + params["table"][np.arange(len(x)) % 12].sum(1, keepdims=True)


def looks_up(params, x):
    ids = jnp.arange(len(x)) * 7
    return (params["table"][ids] * np.geomspace(0.1, 10, 16, dtype="f") + x) @ params["w"]


# The files in version3/ were saved from `ImageNet` and from this.
def four_bits(params, x):
    ids = jnp.arange(len(x))
    x = x @ params["up"] + params["table"][ids * 3] + params["tied"][ids]
    x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["stack"])[0]
    return (x + jnp.einsum("td,tdf->tf", x, params["experts"][ids % 2])) @ params["tied"].T


@pytest.fixture(scope="session")
def later_nets():
    return {
        "linen": SpikedStack,
        "nnx": with_dropout,
        "conv": ConvNet,
        "images": ImageNet,
        "function": lambda: function,
        "table": lambda: looks_up,
        "four_bits": lambda: four_bits,
    }


@pytest.fixture(scope="session")
def nets():
    return {"linen": LinenNet, "nnx": NnxNet}


@pytest.fixture(scope="session")
def batch():
    return np.arange(60, dtype=np.int32).reshape(6, 10) * 7 % 20, np.arange(5, 11, dtype=np.int32)


@pytest.fixture(scope="session")
def quantized(batch):
    """For each API, the arguments that `save` takes after the path."""
    rules = [jaxint8.Rule("lstm:input", skip=True), jaxint8.Rule("embed", activations="static")]
    options = {"data": [batch], "rules": rules, "tolerance": None}
    variables = jax.jit(LinenNet().init)(jax.random.key(0), *batch)
    return {
        "linen": jaxint8.quantize(LinenNet(), variables, **options),
        "nnx": (jaxint8.quantize(NnxNet(), **options),),
    }


@pytest.fixture(scope="session")
def outputs(batch):
    """Runs what `load` or `quantize` returned."""

    def run(model):
        model = model if isinstance(model, tuple) else (model,)
        if len(model) == 2:
            return jax.jit(lambda *args: model[0].apply(*args))(model[1], *batch)
        return nnx.jit(lambda m, *args: m(*args))(model[0], *batch)

    return run
