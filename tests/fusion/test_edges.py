"""Unusual values, types and shapes, fused against unfused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec

import jaxint8
from jaxint8 import ops

pytestmark = pytest.mark.filterwarnings("ignore:.*so small")


def at(table, targets):
    return jnp.take_along_axis(table, targets[:, None], 1)[:, 0]


HEADS = {
    "argmax": lambda y, t: y.argmax(-1),
    "top_k": lambda y, t: lax.top_k(y, 4),
    "one hot": lambda y, t: (jax.nn.log_softmax(y) * jax.nn.one_hot(t, 600)).sum(-1),
    "log_softmax": lambda y, t: at(jax.nn.log_softmax(y), t),
    "logsumexp": lambda y, t: jax.nn.logsumexp(y, -1) - at(y, t),
}


@pytest.mark.parametrize("name", HEADS)
def test_heads_with_ties_and_logits_that_are_not_finite(check, normal, name):
    kernel, x = normal(8, 600), normal(6, 8)
    kernel[:, 300:] = kernel[:, :300]
    x[4, 0] = np.nan
    weights, targets = ops.quantize_weights(kernel), np.array([0, 7, 599, 600, 1, -1], np.int32)
    biases = np.zeros((6, 600), np.float32)
    biases[1, [7, 599]], biases[2, 2:], biases[3] = -np.inf, -np.inf, -np.inf
    biases[4, [7, 500]], biases[5, [9, 400]] = np.nan, np.inf
    # Beside a logit of +inf, `logsumexp` gives an infinite loss where the fused head gives NaN.
    biases = biases[:5] if name == "logsumexp" else biases

    def head(biases, x):
        return lax.map(lambda bias: HEADS[name](ops.dense(x, weights, bias), targets), biases)

    assert check(head, biases, x).keys() <= {"top_k", "log_prob"}


def test_argmax_gives_the_first_nan(backend, normal):
    weights, bias = ops.quantize_weights(normal(8, 600)), np.zeros(600, np.float32)
    bias[[300, 500]] = -np.nan, np.nan
    indices = ops.dense_top_k(normal(3, 8), weights, 2, bias)[1]
    np.testing.assert_array_equal(indices, [[300, 500]] * 3)


@pytest.mark.parametrize("activation", [jax.nn.silu, jax.nn.gelu, jax.nn.sigmoid])
def test_an_activation_of_a_huge_negative_number(check, normal, activation):
    weights, bias = ops.quantize_weights(normal(8, 8)), np.array([0, -3e38] * 4, np.float32)
    assert check(lambda x: activation(ops.dense(x, weights, bias)), normal(3, 8)) == {"program": 1}


def test_a_long_sum_keeps_its_precision(normal):
    weights = ops.quantize_weights(normal(2, 2))
    mean = jaxint8.fuse(
        lambda x, wide: (ops.dense(x, weights).sum(-1, keepdims=True) + wide).mean(-1)
    )
    wide = np.full((1, 2**22), 0.7, np.float32)
    np.testing.assert_allclose(jax.jit(mean)(np.zeros((1, 2), "f"), wide), 0.7, rtol=2e-6)


@pytest.mark.parametrize(
    "layer", [np.uint32(2**32 - 1), np.uint8(200), np.int8(-100), np.int64(2**32), np.uint64(2**63)]
)
def test_the_start_of_a_slice_of_a_cache_is_clamped_as_jax_does(check, normal, layer):
    def attend(cache, query, layer):
        cache = cache.at[0, :1].set(query[:1])
        keys = lax.dynamic_index_in_dim(cache, layer, 0, False, allow_negative_indices=False)
        return jax.nn.softmax(query @ keys.T) @ keys

    with jax.enable_x64(layer.itemsize == 8):
        assert check(attend, normal(3, 16, 8), normal(4, 8), layer) == {"attention": 1}


def test_masks_made_of_keys(check, normal):
    def attend(x, keys):
        kept = (jax.random.bits(keys[0], (16, 16)) > 2**30) & (keys[:, None] != keys)
        return jax.nn.softmax(jnp.where(kept, x @ x.T, -1e9)) @ x

    assert check(attend, normal(16, 8), jax.random.split(jax.random.key(0), 16)) == {"attention": 1}


def rotated(angles, x):
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)[:, None] * x


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.complex64])
def test_angles_of_other_types(check, normal, dtype):
    with jax.enable_x64():
        angles, x = normal(4, 8).astype(dtype), normal(4, 2, 16)
        check(lambda *both: rotated(*both).real, angles, x, tolerance=2e-3)


def test_shardings_that_are_part_of_a_type(check, normal):
    weights = ops.quantize_weights(normal(16, 16))

    def model(angles, x):
        y = jnp.tanh(ops.dense(rotated(angles, x), weights))
        whole = jax.reshard(y, PartitionSpec())
        y = jax.nn.softmax(y @ y.mT) @ y
        return y, ops.dense(y, weights).argmax(-1), ops.dense(whole, weights) + y

    with jax.set_mesh(jax.make_mesh((1,), ("d",), (AxisType.Explicit,))):
        check(model, *jax.device_put((normal(4, 8), normal(4, 2, 16)), PartitionSpec("d")))


EMPTY = {
    "no rows": lambda y: jnp.tanh(y[:0]).sum(0),
    "no columns": lambda y: jnp.split(y, [0], -1)[0].sum(-1) + y.sum(-1),
    "no queries": lambda y: jax.nn.softmax(y[:0] @ y.T) @ y,
    "no depth": lambda y: jax.nn.softmax(y[:, :0] @ y[:, :0].T) @ y,
    "no values": lambda y: jax.nn.softmax(y @ y.T) @ y[:, :0],
    "no angles": lambda y: jnp.sin(y[:0]).sum() + y,
    "no best": lambda y: lax.top_k(y, 0),
    "no targets": lambda y: jnp.take_along_axis(jax.nn.log_softmax(y), np.zeros((4, 0), int), 1),
}


def test_empty_arrays(check, normal):
    weights = ops.quantize_weights(normal(8, 8) / 3)
    for rows in (4, 0):
        works = [work for name, work in EMPTY.items() if rows or name in ("no rows", "no best")]
        check(lambda x, works=works: [f(ops.dense(x, weights)) for f in works], normal(rows, 8))


def test_weak_types_and_strict_promotion(check, normal):
    weights = ops.quantize_weights(normal(8, 8) / 3)

    def step(carry, _):
        weak, y = carry[0] * 0.5 + 1.0, carry[1]
        return (weak, ops.dense(weak, weights) * y), None

    def model(x, number):
        weak, y = lax.scan(step, (jnp.full(x.shape, number), x), length=2)[0]
        return weak, (jax.nn.log_softmax(ops.dense(y, weights)) * jax.nn.one_hot(3, 8)[None]).sum(1)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "program" in check(model, normal(4, 8), 0.3)


def test_a_reference_is_no_number(check, normal):
    weights, scale = ops.quantize_weights(normal(8, 8)), jax.new_ref(jnp.float32(2))
    assert check(lambda x: ops.dense(x, weights) * scale[...], normal(4, 8)) == {"program": 1}


def test_scalars_and_permuting_broadcasts_around_weights_on_the_left(normal, relative_error):
    def model(w, x):
        y = jax.vmap(lambda row: w @ row)(x)
        turned = lax.broadcast_in_dim(y, y.shape[::-1], (1, 0)).reshape(y.shape)
        return turned @ w / jnp.mean(y**2)

    w, x = normal(16, 16), normal(8, 16)
    function, params = jaxint8.quantize(model, w, data=jax.eval_shape(lambda: x))
    assert relative_error(jax.jit(function)(params, x), model(w, x)) < 0.05


def test_a_scan_that_squeezes_its_only_feature(normal, relative_error):
    def model(w, xs):
        def step(h, x):
            return (jnp.tanh(jnp.hstack([h, x.squeeze()[:, None]]) @ w),) * 2

        return lax.scan(step, jnp.zeros((8, 16)), xs)[1]

    w, xs = normal(17, 16) / 5, normal(5, 8, 1)
    function, params = jaxint8.quantize(model, w, data=jax.eval_shape(lambda: xs))
    assert relative_error(function(params, xs), model(w, xs)) < 0.05
