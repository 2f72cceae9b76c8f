"""What a model says about its derivative and its effects holds once it is quantized."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, change: (-change,))


@jax.custom_jvp
def steep_sigmoid(x):
    return jax.nn.sigmoid(x)


steep_sigmoid.defjvps(lambda change, y, x: change)


def lstm(on_carry=lambda x: x, gate=jax.nn.sigmoid, on_step=lambda step: step):
    def function(params, xs):
        def step(state, x):
            c, h = map(on_carry, state)
            i, f, g, o = jnp.split(x @ params["x"] + h @ params["h"], 4, -1)
            c = gate(f) * c + gate(i) * jnp.tanh(g)
            h = gate(o) * jnp.tanh(c)
            return (c, h), h

        return jax.lax.scan(on_step(step), (jnp.zeros((2, 8)),) * 2, xs)[1]

    return function


def gradient(function, params):
    return jax.grad(lambda x: function(params, x).sum())


@pytest.fixture
def cell(weights, normal):
    return weights(x=(8, 32), h=(8, 32)), normal(4, 2, 8)


@pytest.mark.parametrize(
    "function",
    [lstm(jax.lax.stop_gradient), lstm(reversed_gradient), lstm(gate=steep_sigmoid)],
    ids=["stop_gradient", "custom_vjp", "custom_jvp"],
)
def test_a_cell_keeps_its_derivative(
    function, cell, from_shapes, int8_calls, relative_error, needs_the_kernels
):
    params, xs = cell
    q, qparams = from_shapes(function, params, [xs])
    assert int8_calls(q, qparams, xs) == ["lstm"]
    expected = jax.jit(gradient(function, params))(xs)
    assert relative_error(jax.jit(gradient(q, qparams))(xs), expected) < 0.04


def test_a_gate_that_only_has_the_derivative_of_a_sigmoid(cell, from_shapes, relative_error):
    gate = jax.custom_jvp(jax.nn.hard_sigmoid)
    gate.defjvps(lambda change, y, x: change * y * (1 - y))
    (params, xs), function = cell, lstm(gate=gate)
    q, qparams = from_shapes(function, params, [xs])
    assert relative_error(jax.jit(q)(qparams, xs), jax.jit(function)(params, xs)) < 0.03


def rematerialized(function, *args):
    """The policy of each `remat` in the function's program."""

    def policies(jaxpr):
        for equation in jaxpr.eqns:
            if "policy" in equation.params:
                yield equation.params["policy"]
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from policies(inner)

    return set(policies(jax.make_jaxpr(function)(*args)))


POLICY = jax.checkpoint_policies.save_only_these_names("kept")


def block(params, x):
    return checkpoint_name(jnp.tanh(x @ params["x"]), "kept") @ params["h"].T


@pytest.mark.parametrize(
    "function",
    [jax.checkpoint(block, policy=POLICY), lstm(on_step=lambda f: jax.remat(f, policy=POLICY))],
    ids=["block", "cell"],
)
def test_remat_keeps_its_policy(function, cell, from_shapes):
    params, xs = cell
    q, qparams = from_shapes(function, params, [xs])
    assert POLICY in rematerialized(gradient(function, params), xs)
    assert POLICY in rematerialized(gradient(q, qparams), xs)


def test_a_weight_that_leaves_a_remat_stays_in_int8(weights, normal, from_shapes, relative_error):
    def function(params, x, layer):
        return x @ jax.checkpoint(lambda stack: stack[layer].T)(params["w"])

    params, args = weights(w=(3, 16, 8)), (normal(4, 8), np.int32(-1))
    q, qparams = from_shapes(function, params, args)
    assert 0 < relative_error(jax.jit(q)(qparams, *args), args[0] @ params["w"][-1].T) < 0.03


def test_a_cast_to_eight_bits_is_kept(weights, normal, from_shapes, relative_error):
    def function(params, x):
        return x @ params["w"].astype(jnp.float8_e5m2).astype(np.float32) @ params["v"]

    params, x = weights(w=(8, 8), v=(8, 8)), normal(64, 8)
    q, qparams = from_shapes(function, params, [x])
    y, expected = q(qparams, x), function(params, x)
    assert relative_error(y, expected) < relative_error(y, x @ params["w"] @ params["v"]) / 2


def test_callbacks_run_as_often_and_in_the_same_order(cell, from_shapes):
    log = []

    def watched(x):
        jax.debug.callback(lambda: log.append("step"), ordered=True)
        return x

    @jax.custom_jvp
    def head(w, x):
        jax.debug.callback(lambda: log.append("head"), ordered=True)
        return x @ w

    head.defjvp(lambda own, changes: (head(*own), changes[1] @ own[0]))

    def function(params, xs):
        io_callback(lambda: log.append("start"), None, ordered=True)
        return head(params["head"], lstm(watched)(params, xs))

    def logged(call, *args):
        log.clear()
        jax.block_until_ready(call(*args))
        jax.effects_barrier()
        return list(log)

    params, xs = cell
    params["head"] = params["x"][:, :8]
    q, qparams = from_shapes(function, params, [xs])
    expected = ["start", *["step"] * 8, "head"]
    assert logged(jax.jit(q), qparams, xs) == logged(q, qparams, xs) == expected
    in_float = logged(jax.jit(gradient(function, params)), xs)
    assert logged(jax.jit(gradient(q, qparams)), xs) == in_float


def test_a_result_without_a_derivative_or_a_mapped_axis(weights, normal, from_shapes):
    def function(params, x):
        return jax.lax.stop_gradient(x @ params["w"]), jnp.arange(3.0) * 2

    x = normal(4, 8)
    q, qparams = from_shapes(function, weights(w=(8, 8)), [x])

    def loss(x):  # A callback has no derivative, so it must not be asked for one.
        y = q(qparams, x)[0]
        return (x * jax.pure_callback(np.sign, y, y)).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(x), np.sign(q(qparams, x)[0]))
    mapped = jax.jit(jax.vmap(q, (None, 0), (0, None)))
    np.testing.assert_array_equal(mapped(qparams, x)[1], [0, 2, 4])


def test_a_weight_whose_gradient_is_changed_is_quantized(weights, normal, from_shapes):
    def function(params, x):
        return x @ reversed_gradient(params["w"])

    params, x = weights(w=(8, 8)), normal(4, 8)
    q, qparams = from_shapes(function, params, [x])
    np.testing.assert_allclose(gradient(q, qparams)(x)[0], params["w"].sum(1), atol=0.05)


@pytest.mark.filterwarnings("ignore::jaxint8.QuantizationWarning")
@pytest.mark.parametrize("over", ["weight", "activation"])
def test_a_rule_that_closes_over_an_array(over, weights, normal, from_shapes, relative_error):
    def function(params, x):
        y = x @ params["w"]
        scale = jax.lax.stop_gradient(jnp.abs(params["w"] if over == "weight" else y).mean())
        scaled = jax.custom_vjp(lambda y: y)
        scaled.defvjp(lambda y: (y, None), lambda _, change: (change * scale,))
        return scaled(y)

    params, x = weights(w=(8, 8)), normal(4, 8)
    q, qparams = from_shapes(function, params, [x])
    expected = jax.jit(gradient(function, params))(x)
    assert relative_error(jax.jit(gradient(q, qparams))(x), expected) < 0.03
