"""Weights on explicit mesh axes, where their sharding is part of the model's types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxint8

ROWS, COLUMNS, BOTH = P("data"), P(None, "model"), P("data", "model")


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(jax.make_mesh((1, 1), ("data", "model"))):
        yield


@pytest.fixture
def array(rng):
    return lambda spec, *shape: jax.device_put(rng.standard_normal(shape, np.float32) / 4, spec)


def quantized(*model, x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
    return jaxint8.quantize(*model, data=shape, tolerance=None)


def assert_alike(y, expected):
    assert jax.typeof(y) == jax.typeof(expected)
    assert 0 < np.linalg.norm(np.asarray(y) - expected) < 0.04 * np.linalg.norm(expected)


class Cached(nnx.Module):
    def __init__(self):
        sharded = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        self.key = nnx.Linear(16, 32, kernel_init=sharded, rngs=nnx.Rngs(0))

    def __call__(self, x):
        """The update must be sharded as the cache is."""
        cache = jnp.zeros((6, 32), out_sharding=BOTH)
        return jax.lax.dynamic_update_slice(cache, self.key(x), (1, 0))


def test_a_layers_result_is_sharded_as_its_kernel_is_also_after_loading(array, tmp_path):
    model, x = Cached(), array(ROWS, 4, 16)
    qmodel = quantized(model, x=x)
    jaxint8.save(tmp_path / "model", qmodel)
    for own in (qmodel, jaxint8.load(tmp_path / "model", model)):
        assert_alike(nnx.jit(lambda own, x: own(x))(own, x), model(x))


def partly_used(params, x):
    return jax.lax.with_sharding_constraint(x @ params["up"][:16], BOTH)


def on_shards(params, x):
    """Its axes have one device, so each shard of a weight is all of it."""

    @jax.shard_map(in_specs=(P("model"), COLUMNS, ROWS), out_specs=ROWS)
    def local(up, down, x):
        return jax.lax.psum(jax.nn.relu(x @ up.T) @ down.T, "model")

    return local(params["up"][:16].T, jax.reshard(params["down"], COLUMNS), x)


def experts(params, x):
    chosen = params["experts"].at[(x[:, 0] > 0).astype(int)].get(out_sharding=ROWS)
    return jnp.einsum("bd,bdf->bf", x, chosen)


@pytest.mark.parametrize("function", [partly_used, on_shards, experts])
def test_a_function_keeps_its_types(function, array):
    params = {"up": array(COLUMNS, 20, 32), "down": array(ROWS, 16, 32)}
    params, x = params | {"experts": array(COLUMNS, 2, 16, 32)}, array(ROWS, 4, 16)
    qfunction, qparams = quantized(function, params, x=x)
    assert jaxint8.report(qfunction).int8_share == 1
    assert_alike(jax.jit(qfunction)(qparams, x), jax.jit(function)(params, x))


def test_a_weight_from_outside_can_be_read_as_values_on_a_shard(array):
    def function(params, x):
        def local(w, x):
            return x @ w + w.max(0)

        flipped = jax.reshard(params["w"].reshape(16, 32)[::-1], COLUMNS)
        return (
            jax.shard_map(local, in_specs=(COLUMNS, ROWS), out_specs=BOTH)(flipped, x)
            + x @ params["v"]
        )

    params, x = {"w": array(P(), 4, 4, 32), "v": array(COLUMNS, 16, 32)}, array(ROWS, 4, 16)
    with pytest.warns(jaxint8.QuantizationWarning, match="read as values"):
        qfunction, qparams = quantized(function, params, x=x)
        assert_alike(jax.jit(qfunction)(qparams, x), jax.jit(function)(params, x))


def test_the_shardings_are_ignored_where_no_mesh_has_their_axes(array):
    params, x = {"w": array(COLUMNS, 16, 32)}, array(ROWS, 4, 16)
    qfunction, qparams = quantized(lambda params, x: x @ params["w"], params, x=x)
    (params, qparams, x) = jax.device_get((params, qparams, x))
    with jax.set_mesh(jax.make_mesh((1,), ("other",))):
        assert_alike(jax.jit(qfunction)(qparams, x), jnp.asarray(x) @ params["w"])


def test_a_cell_with_shardings_is_one_call(array):
    def function(params, x):
        def step(carry, x):
            gates = jax.reshard(x @ params["input"] + carry[0] @ params["hidden"], ROWS)
            i, f, g, o = jnp.split(gates, 4, -1)
            c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.reshard(jax.nn.sigmoid(o) * jnp.tanh(c), ROWS)
            return (h, c), h

        return jax.lax.scan(step, (jnp.zeros((4, 8), out_sharding=ROWS),) * 2, x)[1]

    params = {"input": array(COLUMNS, 16, 32), "hidden": array(COLUMNS, 8, 32)}
    x = array(P(None, "data"), 5, 4, 16)
    qfunction, qparams = quantized(function, params, x=x)
    assert {row.kind for row in jaxint8.report(qfunction).layers} == {"lstm"}
    assert_alike(jax.jit(qfunction)(qparams, x), jax.jit(function)(params, x))
