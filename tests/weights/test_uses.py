"""Every way to multiply by a weight is found, and gives the float function's result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxint8
from jaxint8 import QuantizationWarning


@jax.custom_jvp
def with_jvp(w, x):
    return x @ w


@jax.custom_vjp
def with_vjp(w, x):
    return x @ w


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), 3 * tangents[1] @ primals[0]))
with_vjp.defvjp(lambda w, x: (x @ w, w), lambda w, dy: (None, 3 * dy @ w.T))


def layer(x, w):
    return x + jnp.tanh(x @ w), None


def until_large(w, x):
    def step(carry):
        return carry[0] + 1, jnp.tanh(carry[1] @ w)

    return lax.while_loop(lambda carry: carry[0] < 2 + (x[0] > 0), step, (0, x))[1]


def channels_first(w, x):
    return lax.conv_general_dilated(x, w, (2,), [(1, 2)], rhs_dilation=(2,))


def carried(w, x):
    step = jax.checkpoint(lambda carry, _: ((carry[0], jnp.tanh(carry[1] @ carry[0])), None))
    return lax.scan(step, (w, x), length=2)[0][1]


# The weight's shape, the function of it and [B, 6, 16] rows, and how many layers that makes.
CASES = {
    "plain": ((16, 24), lambda w, x: x @ w, 1),
    "on the left": ((24, 16), lambda w, x: jax.vmap(jax.vmap(lambda row: w @ row))(x), 1),
    "transposed": ((24, 16), lambda w, x: x @ w.T, 1),
    "reshaped": ((3, 16, 8), lambda w, x: x @ w.transpose(1, 0, 2).reshape(16, 24), 1),
    "cast": ((16, 24), lambda w, x: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16), 1),
    "sliced": ((20, 40), lambda w, x: x @ w[2:18, 3::2], 1),
    "split": ((16, 32), lambda w, x: [x @ part for part in jnp.split(w, [8], 1)], 2),
    "indexed": ((2, 16, 16), lambda w, x: jnp.tanh(x @ w[0]) @ w[1], 2),
    "several axes": ((2, 8, 5, 3), lambda w, x: jnp.einsum("btkh,hkde->dbte", halves(x), w), 1),
    "inner axis of x": ((6, 9), lambda w, x: jnp.einsum("btd,ts->bsd", x, w), 1),
    "broadcast": ((16, 24), lambda w, x: x @ jnp.broadcast_to(w, (len(x), 16, 24)), 1),
    "experts": ((6, 16, 8), lambda w, x: jnp.einsum("bef,efd->bed", x, w), 1),
    "experts last": ((8, 16, 6), lambda w, x: jnp.einsum("dfe,bef->edb", w, x), 1),
    "ensemble": ((3, 16, 8), lambda w, x: jax.vmap(lambda own: x @ own)(w), 1),
    "twice": ((16, 16), lambda w, x: jnp.tanh(x @ w) @ w, 1),
    "both ways": ((16, 24), lambda w, x: jnp.tanh(x @ w) @ w.T, 2),
    "stacked": ((3, 16, 16), lambda w, x: lax.scan(layer, x, w, reverse=True)[0], 1),
    "stacked inside": ((16, 3, 16), lambda w, x: lax.scan(layer, x, w.swapaxes(0, 1))[0], 1),
    "stacked twice": (
        (2, 2, 16, 16),
        lambda w, x: lax.scan(lambda x, own: lax.scan(layer, x, own), x, w)[0],
        1,
    ),
    "fori_loop": (
        (3, 16, 16),
        lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i])[0], x),
        1,
    ),
    "carried": ((16, 16), carried, 1),
    "while_loop": (
        (16, 16),
        lambda w, x: jax.vmap(jax.vmap(lambda row: until_large(w, row)))(x),
        1,
    ),
    "cond": ((16, 16), lambda w, x: lax.cond(x.size > 0, lambda: x @ w, lambda: x), 1),
    "cond under vmap": (
        (16, 16),
        lambda w, x: jax.vmap(lambda x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: x / 9))(x),
        1,
    ),
    "remat": ((16, 24), jax.checkpoint(lambda w, x: x @ w), 1),
    "jit": ((24, 16), lambda w, x: x @ jax.jit(jnp.transpose)(w), 1),
    "custom_jvp": ((16, 24), with_jvp, 1),
    "custom_vjp": ((16, 24), with_vjp, 1),
    "channels first": ((8, 6, 3), channels_first, 1),
    "depthwise": (
        (3, 1, 32),
        lambda w, x: lax.conv_general_dilated(
            x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=16
        ),
        1,
    ),
    "conv_transpose": (
        (3, 8, 16),
        lambda w, x: lax.conv_transpose(x, w, (2,), "SAME", transpose_kernel=True),
        1,
    ),
}


def halves(x):
    return x.reshape(*x.shape[:2], 8, 2)


@pytest.mark.parametrize("case", CASES)
def test_found(quantize, weights, normal, case):
    shape, function, layers = CASES[case]
    q = quantize(lambda params, x: function(params["w"], x), weights(w=shape), normal(4, 6, 16))
    assert list(q.int8) == (["w"] if layers == 1 else [f"w/{at}" for at in range(layers)])
    unseen = normal(3, 6, 16)
    assert 0 < q.error(unseen) < 0.04
    if jaxint8.info().backend != "xla":
        assert not q.calls(unseen).keys() & {"dot", "convolution"}
    if case != "sliced":
        assert q.largest_float <= 2  # A convolution's range.


@pytest.mark.parametrize("function", [with_jvp, with_vjp])
def test_a_custom_derivative_is_kept(quantize, normal, relative_error, function):
    w, x = normal(16, 24), normal(8, 16)
    q = quantize(function, w, x)
    gradient = jax.grad(lambda x: q.function(q.params, x).sum())(x)
    assert relative_error(gradient, 3 * np.ones((8, 24)) @ w.T) < 0.02


LOOK_UPS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, 0, fill_value=7.0),
    "mapped": lambda table, ids: jax.vmap(jax.vmap(lambda one: table[one]))(ids),
    "columns": lambda table, ids: jnp.moveaxis(table.T[:, ids], 0, -1),
}


@pytest.mark.parametrize("how", LOOK_UPS)
def test_a_tied_table_is_stored_once(quantize, normal, rng, how):
    def function(table, ids):
        rows = LOOK_UPS[how](table, ids)
        return rows, rows @ table.T

    q = quantize(function, normal(40, 16), rng.integers(0, 40, (4, 5), np.int32))
    assert q.int8 == {"(model)": "embed"}
    assert [leaf.dtype for leaf in jax.tree.leaves(q.params)] == [np.int8]
    assert 0 < q.error(np.array([[0, 39, -1], [40, 99, -50]], np.int32)) < 0.03


def also_summed(params, x):
    return x @ params["w"] + params["w"].sum(0), x @ params["v"]


def test_a_weight_that_is_also_read_stays_in_float(quantize, weights, normal):
    x = normal(256, 64)
    with pytest.warns(QuantizationWarning, match="stay in float"):
        q = quantize(also_summed, weights(w=(64, 32), v=(64, 32)), x, tolerance=0.1)
    assert list(q.int8) == ["v"]
    assert "also read as values, by 'reduce_sum'" in q.rows["w"].reason
    np.testing.assert_allclose(q(x)[0], also_summed(q.float_params, x)[0], atol=1e-4)


def test_without_the_guard_it_is_unpacked_and_says_so(quantize, weights, normal):
    x = normal(256, 16) * np.geomspace(0.1, 10, 16, dtype=np.float32)
    with pytest.warns(QuantizationWarning, match="'w' is quantized and is read as values"):
        q = quantize(also_summed, weights(w=(16, 32), v=(16, 32)), x, remedies=True)
        assert "smoothing" in q.rows["w"].remedies
        assert 0 < q.error(x) < 0.03


def test_a_slice_that_calibration_did_not_see_is_unpacked(quantize, normal):
    def mix_positions(w, x):
        return w[: len(x), : len(x)] @ x

    q = quantize(mix_positions, normal(24, 24), normal(16, 32))
    with pytest.warns(QuantizationWarning, match="unpacked on every call"):
        assert 0 < q.error(normal(20, 32)) < 0.03


def test_what_is_not_found_has_a_reason(quantize, weights, normal):
    def function(params, x):
        return x @ (x.max() * params["scaled"]), params["table"][np.array([1, 2])], x @ params["w"]

    shapes = dict.fromkeys(["scaled", "table", "w", "unused"], (16, 16))
    q = quantize(function, weights(**shapes), normal(8, 16))
    assert q.int8 == {"table": "embed", "w": "dense"}
    assert 0 < q.error(normal(8, 16)) < 0.03
    assert "read by 'mul'" in q.rows["scaled"].reason
    assert "did not run" in q.rows["unused"].reason


def test_a_learned_input_leaves_the_larger_weight_in_int8(quantize, weights, normal):
    def function(params, x):
        return x @ params["w"] + params["start"] @ params["w"]

    x = normal(8, 16)
    q = quantize(function, weights(w=(16, 24), start=(1, 16)), x)
    assert list(q.int8) == ["w"]
    assert 0 < q.error(x) < 0.03


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_weights_that_are_closed_over_are_named_with_the_remedy(quantize, normal, wrap):
    hidden, x = jnp.asarray(normal(24, 16)), normal(8, 16)
    inner = wrap(lambda x: x @ hidden.T)
    message = r"closes over \(float32\[24, 16\]\).*first argument"
    with pytest.warns(QuantizationWarning, match=message):
        q = quantize(lambda w, x: inner(x) @ w, normal(24, 8), x)
    assert "closes over" in q.rows["(float32[24, 16])"].reason
    with pytest.raises(ValueError, match=message):
        quantize(lambda _, x: inner(x), {}, x)
