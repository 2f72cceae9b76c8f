"""test_sharding.py runs these in a process with `JAX_NUM_CPU_DEVICES=2`."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxint8
from jaxint8 import ops

from ..fusion import sharded
from ..fusion import test_cache_updates as caches
from .operations import (
    DEPTH,
    OPERATIONS,
    assert_close,
    assert_equal,
    custom_calls,
    each_operation,
    stack,
    take,
    total,
)

DENSE, LSTM = OPERATIONS["dense"], OPERATIONS["lstm"]
dense_and_lstm = pytest.mark.parametrize("op", [DENSE, LSTM], ids=["dense", "lstm"])


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2,), ("data",), (request.param,))


def split(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*(spec or ["data"]))))


def run_on_local_rows(function, *args, rows=4, allowed=()):
    """The result, after checking that nothing is gathered and each call gets `rows` rows."""
    compiled = jax.jit(function).lower(*args).compile()
    hlo = compiled.as_text()
    collectives = set(re.findall("all-gather|all-reduce|all-to-all|collective-permute", hlo))
    assert collectives <= set(allowed)
    if rows:
        assert {int(re.search(r"32\[(\d+)", call)[1]) for call in custom_calls(hlo)} == {rows}
    return compiled(*args)


@each_operation
def test_jit(op, mesh, rng):
    x, weights = op.input(rng, 8), op.weights(rng)
    y = run_on_local_rows(op, split(mesh, x), weights)
    assert_equal(y, op(x, weights))
    assert all(leaf.sharding.shard_shape(leaf.shape)[0] == 4 for leaf in jax.tree.leaves(y))


@dense_and_lstm
def test_shard_map(op, mesh, rng):
    x, weights = op.input(rng, 8), op.weights(rng)
    mapped = jax.shard_map(op, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    assert_equal(run_on_local_rows(mapped, split(mesh, x), weights), op(x, weights))


@dense_and_lstm
def test_xla_backend(op, mesh, rng, monkeypatch):
    monkeypatch.setenv("JAXINT8_BACKEND", "xla")
    x, weights = op.input(rng, 8), op.weights(rng)
    assert_close(run_on_local_rows(op, split(mesh, x), weights, rows=None), op(x, weights))


def test_eager_with_and_without_a_current_mesh(mesh, rng):
    op = LSTM
    x, weights = op.input(rng, 8), op.weights(rng)
    expected = op(x, weights)
    assert_equal(op(split(mesh, x), weights), expected)
    with jax.set_mesh(mesh):
        assert_equal(op(split(mesh, x), weights), expected)
        assert_equal(op(x, weights), expected)
        assert_equal(op(x[0], weights), take(expected, 0))


@dense_and_lstm
@pytest.mark.parametrize("axis", [0, 1], ids=["mapped axis", "inner axis"])
def test_vmap(op, mesh, rng, axis):
    x, weights = op.input(rng, 4, 2), op.weights(rng)
    given = split(mesh, x, *[None] * axis, "data")
    assert_equal(run_on_local_rows(jax.vmap(op, (0, None)), given, weights), op(x, weights))


@dense_and_lstm
def test_grad(op, mesh, rng):
    x, kernels = op.input(rng, 8), op.kernels(rng)
    step = jax.value_and_grad(lambda x, kernels: total(op(x, op.pack(kernels))), (0, 1))
    result = run_on_local_rows(step, split(mesh, x), kernels, allowed=["all-reduce"])
    assert_close(result, jax.jit(step)(x, kernels), 1e-4)


def test_grad_through_shard_map(mesh, rng):
    x, kernels = LSTM.input(rng, 8), LSTM.kernels(rng)

    def layer(x, kernels):
        return LSTM(x, LSTM.pack(kernels))

    def gradient(function):
        return jax.jit(jax.grad(lambda *args: total(function(*args)), (0, 1)))

    mapped = jax.shard_map(layer, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    with jax.set_mesh(mesh):
        result = gradient(mapped)(split(mesh, x), kernels)
    assert_close(result, gradient(layer)(x, kernels), 1e-4)


@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
def test_scan_carry(mesh, rng, manual):
    x, weights = DENSE.input(rng, 8), DENSE.weights(rng, units=DEPTH)

    def repeat(x):
        return jax.lax.scan(lambda x, _: (DENSE(x, weights), None), x, length=3)[0]

    mapped = jax.shard_map(repeat, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert_equal(run_on_local_rows(mapped if manual else repeat, split(mesh, x)), repeat(x))


def test_each_device_with_its_own_weights(mesh, rng):
    x, weights = LSTM.input(rng, 4), [LSTM.weights(rng) for _ in range(2)]

    def own(weights):
        return LSTM(x, jax.tree.map(lambda w: w[0], weights))[1][None]

    mapped = jax.shard_map(own, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    y = run_on_local_rows(mapped, split(mesh, stack(weights)))
    assert_equal(y, stack([LSTM(x, w)[1] for w in weights]))


def test_time_major_with_lengths_and_a_carry(mesh, rng):
    x, weights = LSTM.input(rng, 8).swapaxes(0, 1), LSTM.weights(rng)
    lengths, carry = rng.integers(1, 4, 8), LSTM(x.swapaxes(0, 1), weights)[0]

    def layer(x, lengths):
        options = {"time_major": True, "reverse": True, "initial_carry": carry}
        return ops.lstm(x, *weights, seq_lengths=lengths, **options)

    y = run_on_local_rows(layer, split(mesh, x, None, "data"), split(mesh, lengths))
    assert_equal(y, layer(x, lengths))


def test_second_batch_axis_and_quantized_input(mesh, rng):
    x, (weights,) = DENSE.input(rng, 4, 2), DENSE.weights(rng, units=DEPTH)

    def layer(x):
        return ops.dense(ops.quantize(x), weights, residual=x)

    assert_close(run_on_local_rows(layer, split(mesh, x, None, "data")), layer(x))


@pytest.mark.parametrize("spec", [(None, "data"), (None, None, "data")], ids=["time", "features"])
def test_other_axes_are_gathered_as_needed(mesh, rng, spec):
    op = LSTM
    x, weights = rng.standard_normal((3, 4, DEPTH), np.float32), op.weights(rng)
    assert_equal(jax.jit(op)(split(mesh, x, *spec), weights), op(x, weights))


def test_mesh_with_explicit_and_automatic_axes(rng):
    x, weights = DENSE.input(rng, 8), DENSE.weights(rng)
    for types in [(AxisType.Explicit, AxisType.Auto), (AxisType.Auto, AxisType.Explicit)]:
        mesh = jax.make_mesh((2, 1), ("data", "model"), types)
        assert_equal(run_on_local_rows(DENSE, split(mesh, x), weights), DENSE(x, weights))


def test_one_row_and_sharded_weights(mesh, rng):
    x, (kernel,) = DENSE.input(rng), DENSE.kernels(rng)
    weights = ops.quantize_weights(kernel)
    y = jax.jit(ops.dense)(split(mesh, x), split(mesh, weights, None, "data"))
    assert_equal(y, ops.dense(x, weights))


def test_pmap(rng):
    x, weights = LSTM.input(rng, 2, 4), LSTM.weights(rng)
    assert_equal(jax.pmap(LSTM, in_axes=(0, None))(x, weights), LSTM(x, weights))


@pytest.mark.parametrize("batch", ["8", "b"])
def test_export(rng, batch):
    x, weights = DENSE.input(rng, 8), DENSE.weights(rng)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, {DEPTH}"), np.float32)
    function = jax.jit(lambda x: DENSE(x, weights))
    exported = jax.export.export(function, disabled_checks=ops.export_checks())(spec)
    assert_equal(jax.export.deserialize(exported.serialize()).call(x), function(x))


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.RNN(nn.OptimizedLSTMCell(32))(x)
        return nn.Dense(32)(jnp.tanh(y))


def test_quantized_model(mesh, rng):
    x, model = LSTM.input(rng, 8), Tagger()
    variables = jax.jit(model.init)(jax.random.key(0), x)
    qmodel, qvariables = jaxint8.quantize(model, variables, data=x, tolerance=None)
    y = run_on_local_rows(qmodel.apply, qvariables, split(mesh, x), rows=None)
    assert_close(y, jax.jit(qmodel.apply)(qvariables, x))
    assert y.sharding.shard_shape(y.shape)[0] == 4


def test_shardings_that_only_the_outer_jit_names(rng):
    x, weights = DENSE.input(rng, 8), DENSE.weights(rng)
    rows = NamedSharding(jax.make_mesh((2,), ("data",), (AxisType.Auto,)), P("data"))
    function = jax.jit(lambda x: DENSE(x, weights), in_shardings=rows)
    assert "all-gather" not in function.lower(x).compile().as_text()
    assert_equal(function(x), DENSE(x, weights))


@pytest.mark.parametrize("abstract", [False, True], ids=["devices", "abstract mesh"])
@pytest.mark.parametrize("wrap", [lambda f: f, jaxint8.fuse], ids=["plain", "fused"])
def test_export_of_a_sharded_batch(mesh, rng, wrap, abstract):
    x, weights = DENSE.input(rng, 8), DENSE.weights(rng)
    rows = NamedSharding(mesh.abstract_mesh if abstract else mesh, P("data"))
    function = jax.jit(wrap(lambda x: DENSE(x, weights)))
    export = jax.export.export(function, platforms=["cpu"], disabled_checks=ops.export_checks())
    exported = export(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows))
    call = jax.export.deserialize(exported.serialize()).call
    with jax.set_mesh(mesh):
        y = run_on_local_rows(call, split(mesh, x))
    assert_equal(y, DENSE(x, weights))


def mlp(params, x):
    return jax.nn.relu(x @ params["up"]) @ params["down"]


@pytest.fixture
def params(rng):
    return {name: rng.standard_normal((16, 16), np.float32) / 4 for name in ("up", "down")}


def quantized(function, params, x):
    return jaxint8.quantize(
        function, params, data=jax.ShapeDtypeStruct(x.shape, x.dtype), tolerance=None
    )


def assert_alike(y, expected):
    assert y.sharding.is_equivalent_to(expected.sharding, y.ndim)
    assert (
        0 < np.linalg.norm(np.asarray(y) - np.asarray(expected)) < 0.04 * np.linalg.norm(expected)
    )


@pytest.mark.parametrize("inside", [False, True], ids=["around the model", "inside it"])
def test_traced_weights_under_shard_map(mesh, rng, params, inside):
    def mapped(function):
        return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))

    def sharding_itself(params, x):
        return mapped(mlp)(params, split(mesh, x))

    x = rng.standard_normal((8, 16), np.float32)
    q, qparams = quantized(sharding_itself if inside else mlp, params, x)
    y = run_on_local_rows(q if inside else mapped(q), qparams, split(mesh, x))
    assert_alike(y, jax.jit(mapped(mlp))(params, split(mesh, x)))


def test_each_device_with_its_own_traced_weights(mesh, rng, params):
    x = rng.standard_normal((4, 16), np.float32)
    members = [params, jax.tree.map(np.negative, params)]
    (q, first), (_, second) = (quantized(mlp, own, x) for own in members)

    def own(params):
        return q(jax.tree.map(lambda w: w[0], params), x)[None]

    mapped = jax.shard_map(own, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    y = run_on_local_rows(mapped, split(mesh, stack([first, second])))
    assert_close(y, stack([q(first, x), q(second, x)]))


def einsum(params, x, spec=None):
    return jnp.einsum("bij,ijo->bo", x, params["up"].reshape(2, 8, 16), out_sharding=spec)


def experts(params, x, spec=None):
    stack = params["up"].reshape(2, 8, 16)
    return jnp.einsum("bej,ejo->beo", x, stack, out_sharding=spec)


def gathered(params, x, spec=None):
    stack = jnp.asarray(params["up"]).reshape(2, 8, 16)
    chosen = stack.at[(x[..., 0] > 0).astype(int)].get(
        out_sharding=spec and jax.typeof(x).sharding.spec
    )
    return jnp.einsum("bej,bejo->beo", x, chosen, out_sharding=spec)


def convolution(params, x, spec=None):
    kernel = params["up"].reshape(16, 2, 8)
    return jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", out_sharding=spec)


def look_up(params, x, spec=None):
    return jnp.asarray(params["table"]).at[(x[..., 0] > 0).astype(int)].get(out_sharding=spec)


@pytest.mark.parametrize("function", [einsum, experts, gathered, convolution, look_up])
@pytest.mark.parametrize("given", [P("data"), P(None, "data")], ids=["batch", "second axis"])
def test_out_sharding(function, given, rng, params):
    x, mesh = rng.standard_normal((4, 2, 8), np.float32), jax.make_mesh((2,), ("data",))
    if function is look_up:
        params = {"table": rng.standard_normal((300, 64), np.float32)}
    else:
        del params["down"]
    q, qparams = quantized(function, params, x)
    with jax.set_mesh(mesh):
        args, qparams = (split(mesh, x, *given), P(None, "data")), jax.device_put(qparams, P())
        y = jax.jit(q, static_argnums=2)(qparams, *args)
        assert_alike(y, jax.jit(function, static_argnums=2)(params, *args))


@pytest.mark.parametrize("spec", [P(), P(None, "data")], ids=["replicated", "columns"])
def test_the_shardings_of_a_models_own_jit(rng, params, spec):
    mesh, x = jax.make_mesh((2,), ("data",), (AxisType.Auto,)), np.ones((8, 16), np.float32)

    def constrained(params, x):
        columns = NamedSharding(mesh, P(None, "data"))
        return mlp(jax.lax.with_sharding_constraint(params, columns), x)

    rows, result = NamedSharding(mesh, P("data")), NamedSharding(mesh, spec)
    function = jax.jit(constrained, in_shardings=(None, rows), out_shardings=result)
    q, qparams = quantized(function, params, x)
    for call in (q, jax.jit(q)):
        assert_alike(call(qparams, x), function(params, x))


def decoded(style, *sizes, scans=True):
    """Checks the results against those with no shardings, and gives the compiled program."""
    model, expected = (
        sharded.Decoder(style, sharded.mesh_of(style, *sizes), scans),
        sharded.unsharded(scans)[2],
    )
    with jax.set_mesh(model.mesh):
        params, args = model.arguments()
        qmodel, qparams = sharded.quantized(model, params, args)
        compiled = jax.jit(qmodel).lower(qparams, *args).compile()
        results, floats = compiled(qparams, *args), jax.jit(model)(params, *args)
    for y, plain, original in zip(*map(jax.tree.leaves, (results, expected, floats)), strict=True):
        np.testing.assert_allclose(y, plain, atol=0.01)
        assert jax.typeof(y) == jax.typeof(original)
        assert y.sharding.is_equivalent_to(original.sharding, y.ndim)
    return compiled


@pytest.mark.parametrize("style", ["constraint", "jit", "out_sharding", "device_put", "shard_map"])
def test_a_decoder_is_fused_on_each_devices_rows(style):
    scans = style not in ("jit", "device_put")
    compiled = decoded(style, 2, 1, scans=scans)
    assert not sharded.collectives(compiled)
    assert {"attention", "program", "top_k"} <= set(sharded.custom_calls(compiled.as_text()))


@pytest.mark.parametrize("style", ["constraint", "out_sharding"])
def test_a_tensor_parallel_decoder(style):
    decoded(style, 1, 2)


def test_a_batch_that_only_the_model_splits(mesh, rng, params):
    def model(params, x):
        place = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        h = place(jax.nn.relu(x @ params["up"]), NamedSharding(mesh, P("data")))
        return h @ params["down"]

    x = rng.standard_normal((8, 16), np.float32)
    with jax.set_mesh(mesh):
        q, qparams = quantized(model, params, x)
        assert_alike(run_on_local_rows(q, qparams, x), jax.jit(model)(params, x))
        assert len(custom_calls(jax.jit(q).lower(qparams, x).compile().as_text())) == 1


def test_calibration_inside_a_models_own_shard_map(rng, params, capfd):
    """The devices report in any order, and the last layer's rows must still be paired."""
    mesh = jax.make_mesh((2, 1), ("data", "model"))

    def model(params, x):
        specs = {"up": P(None, "model"), "down": P("model")}
        local = lambda *own: jax.lax.psum(mlp(*own), "model").argmax(-1)  # noqa: E731
        y = jax.shard_map(local, in_specs=(specs, P("data")), out_specs=P("data"))
        return y(jax.reshard({name: params[name] for name in specs}, specs), x @ params["first"])

    with jax.set_mesh(mesh):
        batches = [split(mesh, x) for x in rng.standard_normal((16, 32, 16), np.float32)]
        q, _ = jaxint8.quantize(model, params | {"first": params["up"].T}, data=batches)
    assert jaxint8.report(q).int8_share == 1
    assert "rematerialization" not in capfd.readouterr().err


def stacked(write, shape, read):
    def step(cache, q, new, at):
        (cache,) = cache
        for layer in (2, at % 2):
            for side in (0, 1):
                cache = write(cache, new[side], layer, side, at)
            q = caches.attend(q, read(cache, layer, 0), read(cache, layer, 1), caches.causal(at))
        return q, [cache]

    return step, shape, 1


CACHE_STEPS = caches.STEPS | {
    "stack of pairs": stacked(
        lambda cache, new, *at: caches.update(cache, new[None, None], (*at[:2], 0, at[2], 0, 0)),
        (3, 2, caches.B, caches.S, caches.G, caches.D),
        lambda cache, layer, side: cache[layer, side],
    ),
    "pairs in a row": stacked(
        lambda cache, new, *at: caches.update(cache, new[None, :, None], (at[0], 0, *at[1:], 0, 0)),
        (3, caches.B, 2, caches.S, caches.G, caches.D),
        lambda cache, layer, side: cache[layer, :, side],
    ),
}
BATCH_AXES = {"scattered_into_a_stack": 1, "pairs in a row": 1, "stack of pairs": 2}


@pytest.mark.parametrize("is_constrained", [False, True], ids=["as given", "constrained"])
@pytest.mark.parametrize("name", CACHE_STEPS)
def test_each_device_updates_its_rows_of_a_cache_in_place(rng, name, is_constrained):
    mesh, (step, shape, count) = jax.make_mesh((2,), ("data",), (AxisType.Auto,)), CACHE_STEPS[name]
    cache = list(rng.standard_normal((count, *shape), np.float32))
    q = rng.standard_normal((caches.B, caches.T, caches.G, 2, caches.D), np.float32)
    new = rng.standard_normal((2, caches.B, caches.T, caches.G, caches.D), np.float32)

    def constrained(cache, q, *rest):
        return step(
            cache, jax.lax.with_sharding_constraint(q, NamedSharding(mesh, P("data"))), *rest
        )

    def given(at):
        rows = *[None] * BATCH_AXES.get(name, 0), "data"
        return split(mesh, cache, *rows), split(mesh, q), split(mesh, new, None, "data"), at

    fused = jax.jit(jaxint8.fuse(constrained if is_constrained else step), donate_argnums=0)
    compiled = fused.lower(*given(0)).compile()
    for at in (5, caches.S - 2, -2):
        (y, updated), (expected, wanted) = compiled(*given(at)), jax.jit(step)(cache, q, new, at)
        np.testing.assert_allclose(y, expected, atol=2e-5)
        assert_equal(updated, wanted)
    if name != "scattered_into_a_stack":  # Its row numbers are data, so XLA sends them around.
        assert not sharded.collectives(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < caches.S * caches.G * caches.D * 4


def test_a_sharded_axis_under_vmap_is_fused(rng):
    x, (weights,) = DENSE.input(rng, 2, 4), DENSE.weights(rng, units=DEPTH)
    twice = jax.vmap(jaxint8.fuse(lambda x: ops.dense(jnp.tanh(ops.dense(x, weights)), weights)))
    given = split(jax.make_mesh((2, 1), ("data", "model")), x, None, "data")
    assert_close(run_on_local_rows(twice, given), jax.jit(twice)(x))
    assert len(custom_calls(jax.jit(twice).lower(given).compile().as_text())) == 1
