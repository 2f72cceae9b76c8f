"""On one device. tests/ops/two_devices.py has the cases with a sharded batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import PartitionSpec as P

import jaxint8
from jaxint8 import ops

from .sharded import Decoder, custom_calls, mesh_of, quantized, unsharded


@pytest.mark.parametrize("style", ["constraint", "shard_map"])
def test_a_decoder_is_fused_as_it_is_without_shardings(style):
    report, calls, _ = unsharded()
    model = Decoder(style, mesh_of(style, 1, 1))
    with jax.set_mesh(model.mesh):
        params, args = model.arguments()
        qmodel, qparams = quantized(model, params, args)
        traced, original = (
            jax.jit(qmodel).trace(qparams, *args),
            jax.jit(model).trace(params, *args),
        )
        assert custom_calls(traced.lower().as_text()) == calls
    assert jaxint8.report(qmodel).fused == report.fused and report.fused["attention"] == 2
    assert traced.jaxpr.out_avals == original.jaxpr.out_avals


def solved(x):
    """Its equation holds programs, whose types name the explicit axes."""
    return jax.lax.custom_linear_solve(lambda v: 2 * v, x, lambda _, b: b / 2)


def through_a_ref(x):
    ref = jax.new_ref(x)
    ref[...] += 1
    return jax.freeze(ref)


def on_shards(function):
    return jax.shard_map(function, in_specs=P("data"), out_specs=P("data"))


Space = jax.memory.Space
STEPS = {
    "auto_axes": (jax.sharding.auto_axes(jnp.tanh, out_sharding=P("data")), 1),
    "a layout": (lambda x: with_layout_constraint(x, Layout((0, 1))), 1),
    "the host's memory": (lambda x: jax.device_put(jax.device_put(x, Space.Host), Space.Device), 2),
    "an idle sum": (on_shards(lambda x: x + jax.lax.psum(x, "data")), 1),
    "a device's index": (on_shards(lambda x: x + jax.lax.axis_index("data")), 2),
    "a loop": (lambda x: jax.lax.while_loop(lambda x: x.max() < 99, lambda x: 2 * x, x), 2),
    "a solver": (solved, 2),
    "a ref": (jax.jit(through_a_ref), 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_on_explicit_axes(name, check, normal):
    (step, programs), weights = STEPS[name], ops.quantize_weights(normal(16, 16) / 4)

    def model(x):
        y = step(jnp.tanh(jax.reshard(ops.dense(x, weights), P("data", None))))
        return jax.reshard(jnp.sin(ops.dense(y, weights)), P(None, "model")) * 2

    with jax.set_mesh(mesh_of("out_sharding", 1, 1)):
        assert check(model, jax.device_put(normal(4, 16), P("data")), flips=True) == {
            "program": programs
        }


def test_a_sum_that_is_left_unfinished_stays_outside(calls, normal):
    weights = ops.quantize_weights(normal(16, 16))

    @jaxint8.fuse
    def model(x, w):
        y = jax.reshard(jnp.tanh(ops.dense(x, weights)), P(None, "model"))
        return jnp.dot(y, w, out_sharding=P(unreduced={"model"}))

    with jax.set_mesh(mesh_of("out_sharding", 1, 1)):
        w = jax.device_put(np.ones((16, 8), np.float32), P("model"))
        assert calls(model, normal(4, 16), w) == {"program": 1, "dot": 1}
