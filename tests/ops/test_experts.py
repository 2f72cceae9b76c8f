"""The product in which each row chooses its weights, against NumPy."""

import jax
import numpy as np
import pytest

from jaxint8 import ops
from jaxint8._layers.stacks import stacked_product
from jaxint8._ops.experts import apply_experts
from jaxint8._ops.product import Product


@pytest.fixture
def case(rng):
    """Rows that quantize exactly, but for those of the last expert, whose input stays in float."""
    values = rng.integers(-30, 30, (3, 20, 70), np.int8)
    bias, scales = rng.standard_normal((3, 70), np.float32), np.full(70, 0.5, np.float32)
    x, ids = rng.integers(0, 256, (40, 20)).astype("f4"), rng.integers(-1, 4, 40, np.int32)
    x[:, 0] = 255
    x[ids == 2] += 0.4

    def stack():
        products = [
            Product(ops.pack(*own[:2]), own[2])
            for own in zip(values, [scales] * 3, bias, strict=True)
        ]
        return stacked_product([*products[:2], products[2]._replace(in_float=np.float32(1))], (3,))

    y = np.einsum("mk,mkn->mn", x, values[ids % 3] / 2) + bias[ids % 3]
    y[ids < 0], y[ids > 2] = 0, np.nan
    return x, ids, stack, y, values / 2


def test_rows_are_independent(case, backend):
    x, ids, stack, expected, _ = case
    y = apply_experts(x, ids, stack())
    np.testing.assert_allclose(y, expected, atol=0.02)
    mapped = jax.vmap(apply_experts, (0, 0, None))(x[:3], ids[:3], stack())
    np.testing.assert_allclose(mapped, y[:3], atol=0.02 * (backend == "xla"), rtol=0)


def test_weights_of_another_cpu(case, tuned, monkeypatch):
    x, ids, stack, expected, _ = case
    with monkeypatch.context() as patch:
        patch.setenv("JAXINT8_BACKEND", "xla")
        foreign = stack()
    with pytest.warns(match="packed for another CPU"):
        np.testing.assert_allclose(apply_experts(x, ids, foreign), expected, atol=0.02)


def test_the_gradient_follows_each_rows_expert(case):
    x, ids, stack, _, matrices = case
    ids, experts = np.minimum(ids, 2), stack()
    gradient = jax.jit(jax.grad(lambda x: apply_experts(x, ids, experts).sum()))(x)
    np.testing.assert_allclose(gradient, matrices[ids].sum(2) * (ids[:, None] >= 0), atol=1e-3)
