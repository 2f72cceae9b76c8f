"""Work within the heads of a row, such as rotary embeddings, against the unfused program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops
from jaxint8._fusion.rules import rewrite

HEADS, HEAD, WIDTH = 3, 12, 36


def twice(table):
    return jnp.concatenate([table, table], -1)


def halves(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_half(x, cos, sin):
    turned = jnp.concatenate([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)
    return x * twice(cos) + turned * twice(sin)


def stacked(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return x * twice(cos) + jnp.stack([-b, a], -2).reshape(x.shape) * twice(sin)


def interleaved(x, cos, sin):
    turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * cos.repeat(2, -1) + turned * sin.repeat(2, -1)


def in_pairs(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def flipped(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], 2, -1)
    turned = pairs[..., ::-1, :] * jnp.stack([-sin, sin], -2)
    return (pairs * cos[..., None, :] + turned).reshape(x.shape)


def rolled(x, cos, sin):
    return x * twice(cos) + jnp.roll(x, HEAD // 2, -1) * jnp.concatenate([-sin, sin], -1)


def partial(x, cos, sin):
    return jnp.concatenate([halves(x[..., :4], cos[..., :2], sin[..., :2]), x[..., 4:]], -1)


def normed(x, cos, sin):
    x = x - x.mean(-1, keepdims=True)
    scale = np.linspace(0.5, 2, HEAD, dtype=np.float32)
    return halves(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale, cos, sin) / 3


def as_complex(x, cos, sin):
    pairs = x.astype(np.float32).reshape(*x.shape[:-1], -1, 2)
    turned = jax.lax.complex(pairs[..., 0], pairs[..., 1]) * (cos + 1j * sin)
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape)


def tiled(x, cos, sin):
    return halves(x, cos, sin) * jnp.tile(x[..., :4], 3)


ROTATIONS = [halves, rotate_half, stacked, interleaved, in_pairs, flipped, rolled, partial, normed]
ROTATIONS += [as_complex, tiled]
# The batch, the tokens, the batch of the positions, and whether the heads come before the tokens.
LAYOUTS = [(1, 1, 1, False), (1, 5, 1, True), (2, 5, 1, False), (2, 5, 2, True), (2, 1, 1, False)]


def left_to_xla(function, *args):
    """The operations that compute or move anything after the first call."""
    graph = rewrite(jax.make_jaxpr(function)(*args), "auto").graph
    later, found = set(), []
    for node in graph.nodes[:-1]:
        follows = not later.isdisjoint(node.inputs)
        found += [node.name] * (follows and not node.passes)
        later.update(node.outputs if follows or node.name in ("program", "jaxint8") else ())
    return found


@pytest.fixture
def rotating(normal):
    def rotating(rotate, batch, tokens, own, heads_first, dtype=np.float32):
        weights = ops.quantize_weights(normal(WIDTH, WIDTH) / 6)

        def model(x, angles):
            q = ops.dense(x, weights).reshape(*x.shape[:2], HEADS, HEAD)
            q = q.swapaxes(1, 2) if heads_first else q
            angles = jnp.expand_dims(angles, 1 if heads_first else 2)
            q = rotate(q, jnp.cos(angles), jnp.sin(angles)).astype(dtype)
            return q.swapaxes(1, 2) if heads_first else q

        return model, normal(batch, tokens, WIDTH).astype(dtype), normal(own, tokens, HEAD // 2)

    return rotating


@pytest.mark.parametrize("rotate", ROTATIONS)
def test_a_rotation_is_part_of_its_product(check, rotating, rotate):
    for layout in LAYOUTS:
        model, *args = rotating(rotate, *layout, jnp.bfloat16)
        found = left_to_xla(model, *args)
        assert found in ([], ["transpose"] * 2 * layout[-1]), layout
    check(*rotating(rotate, *LAYOUTS[ROTATIONS.index(rotate) % len(LAYOUTS)]))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("batch", [(1, 1), (2, 5)])
def test_the_parts_of_one_einsum_are_results_of_the_call(check, normal, batch, dtype):
    weights, bias = ops.quantize_weights(normal(WIDTH, 3 * WIDTH) / 6), normal(3, 1, 1, HEADS, HEAD)

    def model(x):
        y = ops.dense(x, weights).reshape(*batch, 3, HEADS, HEAD)
        q, k, v = jnp.moveaxis(y, 2, 0) + bias.astype(dtype)
        return jax.nn.silu(q) * k, v

    x = normal(*batch, WIDTH).astype(dtype)
    assert left_to_xla(model, x) == []
    check(model, x, tolerance=2e-5 if dtype == np.float32 else 0.02)


def test_a_rotation_takes_a_symbolic_batch(rotating):
    model, x, angles = rotating(stacked, 3, 5, 1, False)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, 5, {WIDTH}"), np.float32)
    assert left_to_xla(model, spec, angles) == []
    export = jax.export.export(jax.jit(jaxint8.fuse(model)), disabled_checks=ops.export_checks())
    np.testing.assert_allclose(export(spec, angles).call(x, angles), model(x, angles), atol=1e-5)
