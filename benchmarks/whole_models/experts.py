"""A mixture of experts with random weights, against dense layers that do the same work."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.whole_models import twins
from benchmarks.whole_models.subject import Variant
from benchmarks.whole_models.tables import table

_BLOCKS, _WIDTH, _INNER_WIDTH, _EXPERTS, _CHOSEN = 4, 512, 768, 16, 2
Weights = dict[str, jax.Array]


def _route(weights: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the experts that each token goes to, and their shares."""
    logits, experts = lax.top_k(x @ weights["router"], _CHOSEN)
    return experts, jax.nn.softmax(logits)


def _gathered(weights: Weights, x: jax.Array) -> jax.Array:
    experts, shares = _route(weights, x)
    gate, up = (jnp.einsum("tw,tewi->tei", x, weights[name][experts]) for name in ("gate", "up"))
    y = jnp.einsum("tei,teiw->tew", jax.nn.silu(gate) * up, weights["down"][experts])
    return jnp.einsum("te,tew->tw", shares, y)


def _ragged(weights: Weights, x: jax.Array) -> jax.Array:
    experts, shares = _route(weights, x)
    order = jnp.argsort(experts.ravel())
    product = partial(lax.ragged_dot, group_sizes=jnp.bincount(experts.ravel(), length=_EXPERTS))
    rows = x[order // _CHOSEN]
    inner = jax.nn.silu(product(rows, weights["gate"])) * product(rows, weights["up"])
    y = product(inner, weights["down"])[jnp.argsort(order)]
    return jnp.einsum("te,tew->tw", shares, y.reshape(*shares.shape, -1))


def _dense(weights: Weights, x: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ weights["gate"]) * (x @ weights["up"])) @ weights["down"]


def _net(
    layer: Callable[[Weights, jax.Array], jax.Array], blocks: list[Weights], x: jax.Array
) -> jax.Array:
    for weights in blocks:
        x += layer(weights, x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6))
    return x


def _random_blocks(**shapes: tuple[int, ...]) -> list[Weights]:
    rng = np.random.default_rng(0)

    def normal(shape: tuple[int, ...]) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) * shape[-2] ** -0.5)

    return [{name: normal(shape) for name, shape in shapes.items()} for _ in range(_BLOCKS)]


def paragraphs(seconds: float) -> Iterator[str]:
    x = np.random.default_rng(1).standard_normal((32, _WIDTH), np.float32)
    up, down = (_EXPERTS, _WIDTH, _INNER_WIDTH), (_EXPERTS, _INNER_WIDTH, _WIDTH)
    blocks = _random_blocks(router=(_WIDTH, _EXPERTS), gate=up, up=up, down=down)
    wide = _WIDTH, _CHOSEN * _INNER_WIDTH
    dense = Variant(partial(_net, _dense), _random_blocks(gate=wide, up=wide, down=wide[::-1]))
    twin, rows = twins.from_shapes(dense, (x,)), []
    for name, layer in {"`w[ids]`": _gathered, "`ragged_dot`": _ragged}.items():
        print(f"Experts, {name}", file=sys.stderr)
        original = Variant(partial(_net, layer), blocks)
        ours = twins.from_shapes(original, (x,))
        for tokens in (1, len(x)):
            cells = twins.cells(original, ours, twin, (x[:tokens],), seconds)
            rows.append([f"{name}, {tokens} token{'s' * (tokens > 1)}", *cells])
    yield (
        f"{_BLOCKS} layers of {_EXPERTS} gated experts, {_WIDTH} x {_INNER_WIDTH}, of which a "
        f"token takes {_CHOSEN}. The twin is a dense net with as many multiplications, also "
        "quantized. Milliseconds, with the mean cosine to FP32 in brackets."
    )
    yield table(["Experts", *twins.HEADER], rows)
