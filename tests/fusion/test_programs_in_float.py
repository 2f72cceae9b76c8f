"""Dense layers that stay in float, between INT8 ones, against NumPy and the unfused program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops
from jaxint8._ops.dense import apply_dense
from jaxint8._ops.product import Product, stamped

DEPTH = 43
KERNELS = {
    "btk,kn->btn": (DEPTH, 70),
    "btk,nk->btn": (70, DEPTH),
    "btk,knh->btnh": (DEPTH, 5, 3),
    "btk,ckn->cbtn": (2, DEPTH, 64),
}


@pytest.mark.parametrize("equation", KERNELS)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_a_kernel_is_read_as_it_is_stored(calls, normal, equation, dtype):
    weights = ops.quantize_weights(normal(8, DEPTH))

    @jaxint8.fuse
    def model(x, kernel):
        between = ops.dense(x, weights)
        return between, jnp.einsum(equation, between, kernel.astype(np.float32))

    x, kernel = normal(1, 9, 8), normal(*KERNELS[equation]).astype(dtype)
    assert calls(model, x, kernel) == {"program": 1}
    between, y = jax.jit(model)(x, kernel)
    expected = np.einsum(equation, np.float64(between), np.float64(kernel))
    np.testing.assert_allclose(y, expected, atol=1e-4)
    tokens = equation.split("->")[1].index("t")
    np.testing.assert_array_equal(jax.jit(model)(x[:, :2], kernel)[1], y.take(np.r_[:2], tokens))


@pytest.mark.parametrize(
    "product",
    [
        lambda y, kernel: y @ jnp.tanh(kernel),
        lambda y, kernel: y.T @ kernel,
        lambda y, kernel: y @ y.T,
        lambda y, kernel: jnp.concatenate([y] * 3, -1).reshape(-1, 8) @ kernel,
        lambda y, kernel: jnp.einsum("bk,ckn->bcn", y, kernel.reshape(2, 8, 4)),
    ],
)
def test_other_products_are_left_to_xla(check, normal, product):
    weights = ops.quantize_weights(normal(8, 8))
    made = check(lambda x, k: product(ops.dense(x, weights), k), normal(8, 8), normal(8, 8))
    assert made["dot"] == 1


def test_a_scan_reads_stacks_in_place_whichever_slices_are_in_float(normal):
    kernels, floats = normal(3, 64, 64) / 8, (normal(3, 64, 512) / 8).astype(jnp.bfloat16)
    by_slice = [
        stamped(Product(ops.quantize_weights(kernel), in_float=np.float32(at == 1)))
        for at, kernel in enumerate(kernels)
    ]
    stack = jax.tree.map(lambda *own: np.stack(own), *by_slice)

    def model(x, stack, floats):
        def layer(_, own):
            y = apply_dense(x, own[0])
            return None, (y, (y @ own[1]).sum(-1))

        return jax.lax.scan(layer, None, (stack, floats))[1]

    x = normal(2, 64)
    compiled = jax.jit(jaxint8.fuse(model)).lower(x, stack, floats).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < kernels[0].size
    y, totals = compiled(x, stack, floats)
    exact = [x @ np.multiply(*ops.unpack(own.weights)) for own in by_slice]
    errors = np.abs(y - np.stack(exact)).max((1, 2))
    assert errors[1] < 1e-5 and 1e-3 < min(errors[::2]) <= max(errors) < 0.1
    np.testing.assert_allclose(totals, (np.float64(y) @ np.float64(floats)).sum(-1), atol=1e-3)
