"""A loop that rounding noise could keep from ending stays in float, and no other does."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jaxint8

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float)")
RNG = np.random.default_rng(0)
PARAMS = {name: RNG.standard_normal((32, 32), np.float32) / 16 for name in ("in", "loop", "out")}
X = RNG.standard_normal((64, 32), np.float32)


def fixed_point(step, x):
    def moving(c):
        return jnp.abs(c[0] - c[1]).max() > 1e-5

    return lax.while_loop(moving, lambda c: (c[1], step(c[1]) + x), (x + 1, x))[1]


def with_a_status(step, x):
    def body(c):
        new = step(c[0]) + x
        return new, jnp.where(jnp.abs(new - c[0]).max() < 1e-5, 0, 1), c[2] + 1

    return lax.while_loop(lambda c: (c[1] == 1) & (c[2] < 500), body, (x, 1, 0))[0]


SOLVERS = {
    "fixed point": fixed_point,
    "status code": with_a_status,
    "under vmap": lambda step, x: jax.vmap(lambda row: fixed_point(step, row))(x),
    "ode": lambda step, x: odeint(lambda y, _: step(y), x, jnp.array([0.0, 1.0]))[1],
    "conjugate gradients": lambda step, x: jax.scipy.sparse.linalg.cg(lambda v: 9 * v + step(v), x)[
        0
    ],
}


def modes(qmodel):
    return {row.name: row.mode for row in jaxint8.report(qmodel).layers if row.name in PARAMS}


@pytest.mark.parametrize("name", SOLVERS)
def test_only_the_products_inside_a_solver_stay_in_float(name, relative_error):
    def model(p, x):
        return SOLVERS[name](lambda h: h @ p["loop"], x @ p["in"]) @ p["out"]

    qmodel, qparams = jaxint8.quantize(model, PARAMS, data=np.split(X, 4))
    assert modes(qmodel) == {"in": "dynamic", "loop": "float", "out": "dynamic"}
    assert relative_error(jax.jit(qmodel)(qparams, X), model(PARAMS, X)) < 0.04


class Equilibrium(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer = jaxint8.linen.QuantDense(32, name="loop")
        x = layer(nn.Dense(32, name="in")(x))

        def moving(_, c):
            return jnp.abs(c[0] - c[1]).max() > 1e-5

        def step(own, c):
            return c[1], jnp.tanh(own(c[1]) / 4) + x

        return nn.while_loop(moving, step, layer, (x, x + 1))[1]


@pytest.mark.parametrize("data", [X, jax.ShapeDtypeStruct(X.shape, X.dtype)])
def test_a_drop_in_inside_a_solver_stays_in_float_without_a_guard(data):
    layer = {"kernel": PARAMS["loop"], "bias": np.zeros(32, np.float32)}
    variables = {"params": {"in": layer, "loop": layer}}
    qmodel, _ = jaxint8.quantize(Equilibrium(), variables, data=data, tolerance=None)
    assert modes(qmodel) == {"in": "dynamic", "loop": "float"}
    assert "converging" in jaxint8.report(qmodel).layers[1].reason


@pytest.mark.parametrize(("limited", "mode"), [(True, "dynamic"), (False, "float")])
def test_a_token_loop_is_in_int8_if_its_steps_are_limited(limited, mode):
    def model(p, x):
        def step(c):
            return c[0] + 1, (x[c[1]] @ p["loop"] + c[0] * (np.arange(32) == 0)).argmax(-1)

        def goes_on(c):
            return (c[1] != 0).any() & (c[0] < 20) if limited else (c[1] != 0).any()

        return lax.while_loop(goes_on, step, (0, jnp.arange(64)))[1]

    assert modes(jaxint8.quantize(model, PARAMS, data=X)[0])["loop"] == mode
