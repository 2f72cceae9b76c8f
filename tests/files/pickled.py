"""The pickles in pickles/ name these models, so they must not change or move."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.RNN(nn.OptimizedLSTMCell(8))(x.reshape(-1, 4, 16))
        return nn.Dense(8)(nn.relu(nn.Dense(16)(x)))


class Pictures(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(8, (3, 3))(x.reshape(-1, 4, 4, 4)))
        x = nn.Conv(8, (3, 3), feature_group_count=8)(x).reshape(len(x), -1)
        return x[:, :32] @ self.param("head", nn.initializers.lecun_normal(), (32, 16))


class Mixed(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(8, 8, 3, rngs=rngs)
        self.linear = nnx.Linear(8, 16, rngs=rngs)
        self.head = nnx.Param(jax.random.normal(rngs(), (16, 16)))

    def __call__(self, x):
        return self.linear(jnp.tanh(self.conv(x.reshape(-1, 8, 8)))) @ self.head[...]


def function(params, x):
    x = jax.lax.conv(x.reshape(-1, 4, 16), params["filter"], (1,), "SAME").reshape(-1, 16)
    x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["stack"])[0]
    return x @ params["table"].T + params["table"][jnp.arange(len(x)) % 24].sum(1, keepdims=True)
