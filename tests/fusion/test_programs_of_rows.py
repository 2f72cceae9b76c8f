"""Products and the row-wise work around them, against the unfused program."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops

WIDTH = 40
ONE_CALL = {"program": 1}


@pytest.fixture
def weights(normal):
    return lambda k=WIDTH, n=WIDTH: ops.quantize_weights(normal(k, n) / k**0.5)


def gelu_by_tanh(x, cubic=0.044715):
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + cubic * jnp.power(x, 3.0))))


def stock(module):
    def apply(x):
        shapes = jax.eval_shape(module.init, jax.random.key(0), x)
        return module.apply(jax.tree.map(lambda s: np.cos(np.arange(s.size, dtype="f")), shapes), x)

    return apply


AROUND = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "exact gelu": lambda x: nn.gelu(4 * x, approximate=False),
    "gelu by erf": lambda x: x * (1 + jax.lax.erf(x / math.sqrt(2))) / 2,
    "gelu by tanh": gelu_by_tanh,
    "silu": nn.silu,
    "quick gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu6": nn.relu6,
    "gated": lambda x: nn.silu(jnp.split(x, 2, -1)[0]) * x[..., WIDTH // 2 :],
    "LayerNorm": stock(nn.LayerNorm()),
    "slow LayerNorm": stock(nn.LayerNorm(1e-2, use_fast_variance=False)),
    "RMSNorm": stock(nn.RMSNorm()),
    "norm by hand": lambda x: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1)[..., None] + 1),
    "rms by hand": lambda x: x * (jnp.mean(x**2, -1, keepdims=True) + 1e-6) ** -0.5,
    "another cubic": lambda x: gelu_by_tanh(x, 0.05),
    "another slope": lambda x: x * (1 + jax.lax.erf(x * 0.7)) / 2,
    "a norm over the rows": lambda x: x - x.mean(-2, keepdims=True),
    "a norm over both": lambda x: x / jnp.sqrt((x * x).mean((-2, -1), keepdims=True)),
    "sums as columns": lambda x: x + x.sum(-1)[..., None, :],
    "a norm over groups": lambda x: (
        (g := x.reshape(2, WIDTH, 5, 8)) - g.mean(-1, keepdims=True)
    ).reshape(x.shape),
    "positions": lambda x: x + np.arange(WIDTH, dtype="f")[:, None] / 9,
    "every other column": lambda x: x[..., ::2],
    "shuffled columns": lambda x: x.reshape(2, WIDTH, 5, 8).swapaxes(2, 3).reshape(x.shape),
}
NEAR_MISSES = {
    "a transposed residual": lambda x: x + x.swapaxes(-1, -2),
    "columns that trade places with rows": lambda x: (
        x.reshape(2, WIDTH, 2, -1).swapaxes(1, 2)[..., ::2].reshape(2, WIDTH, -1)
    ),
    "the rows backwards": lambda x: x[::-1, :, ::2],
}


@pytest.mark.parametrize("name", [*AROUND, *NEAR_MISSES])
def test_work_between_two_products(check, normal, weights, name):
    work = (AROUND | NEAR_MISSES)[name]
    x, up = normal(2, WIDTH, WIDTH), weights()
    down = weights(jax.eval_shape(work, x).shape[-1], 24)

    def model(x):
        between = work(ops.dense(x, up, np.ones(WIDTH, np.float32) / 4))
        return ops.dense(between, down), between

    assert (check(model, x, flips=True) == ONE_CALL) == (name in AROUND)
    check(lambda x: model(x)[1], x, tolerance=2e-6)


def test_products_of_one_input_and_the_norm_before_them(check, normal, weights, backend):
    own = [weights(n=n) for n in (8, 70, 130)]

    def model(x):
        x = stock(nn.RMSNorm())(x)
        return [ops.dense(x, w, input_range=(-2, 2) if w is own[1] else None) for w in own]

    assert check(model, normal(3, 50, WIDTH), flips=True) == (
        {"dot": 3} if backend == "xla" else ONE_CALL
    )


def random_program(rng, weights):
    """Each step reads earlier values. Some steps cannot be fused, and some values are results."""
    vector, steps = rng.standard_normal(WIDTH, np.float32), []
    choices = [
        *[lambda a, b, w: ops.dense(a, w)] * 4,
        lambda a, b, w: ops.dense(a, w, vector, activation="tanh", residual=b),
        *[lambda a, b, w: a + b] * 2,
        lambda a, b, w: a * nn.sigmoid(b),
        lambda a, b, w: jnp.minimum(a, b) - vector,
        lambda a, b, w: vector / (1 + jnp.abs(a)),
        lambda a, b, w: -a * b.mean(-1, keepdims=True),
        lambda a, b, w: nn.gelu(a, approximate=False),
        lambda a, b, w: nn.relu(a),
        lambda a, b, w: AROUND["LayerNorm"](a),
        lambda a, b, w: a.reshape(-1, 5, 8).reshape(a.shape) / 2,
        lambda a, b, w: jnp.sin(a),
        lambda a, b, w: jnp.stack([a[..., ::2], b[..., :19:-1]], -1).reshape(a.shape),
        lambda a, b, w: (a.reshape(-1, 5, 8) * b.reshape(-1, 5, 8)[:, 3:4]).reshape(a.shape),
        lambda a, b, w: a[::-1] + b.sum(0) / b.shape[0],
    ]
    for at in range(1, 15):
        operands = np.maximum(at - rng.geometric(0.5, 2), 0)
        steps.append((choices[rng.integers(len(choices))], *operands, weights()))
    returned = {14, *rng.integers(0, 15, 3)}

    def program(x):
        values = [x]
        for step, a, b, w in steps:
            values.append(step(values[a], values[b], w))
        return [values[at] for at in sorted(returned)]

    return program


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(check, weights, seed):
    rng = np.random.default_rng(seed)
    batch = [(1,), (5,), (2, 17), (WIDTH,), (3, 100)][seed % 5]
    x = rng.standard_normal((*batch, WIDTH), np.float32)
    check(random_program(rng, weights), x, flips=True)


def test_rows_are_independent(normal, weights):
    up, down = weights(256, 1024), weights(1024, 256)
    block = jax.jit(
        jaxint8.fuse(lambda x: AROUND["LayerNorm"](x + ops.dense(nn.gelu(ops.dense(x, up)), down)))
    )
    x = normal(300, 256)
    x[7, 3] = np.inf
    whole = np.asarray(block(x))
    assert np.isnan(whole[7]).all() and np.isfinite(np.delete(whole, 7, 0)).all()
    for rows in (1, 20):  # These split the work among threads in other ways.
        np.testing.assert_array_equal(block(x[:rows]), whole[:rows])
