"""`ops.matmul` and `ops.dense`: matrix products that store their whole result."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._ops import checks
from jaxint8._ops.custom_call import Result, Shared, custom_call
from jaxint8._ops.operation import Products, run
from jaxint8._ops.product import (
    Product,
    Rows,
    check_depth,
    checked_product,
    integer_product,
    native_operands,
    reference_product,
)
from jaxint8._ops.quantized import Quantized, codes_of
from jaxint8._ops.sharding import unsharded
from jaxint8._ops.weights import Weights
from jaxint8._program.ops import OPS, activation_number

_BUILT_IN = ("relu", "gelu", "tanh", "sigmoid", "silu", "exact_gelu", "hard_swish")
ACTIVATIONS = {None: OPS["copy"].reference} | {name: OPS[name].reference for name in _BUILT_IN}


def check_activation(activation: Any) -> None:
    if not isinstance(activation, str | None) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, but is {activation!r}.")


@dataclasses.dataclass(frozen=True)
class Matmul:
    def results(self, rows: Array, shared: Products) -> list[Result]:
        return [Result(shared[0].weights.shape[1:], np.int32)]

    def native(self, rows: Array, shared: Products, backend: str) -> Sequence[Array]:
        operands = [rows, None, None, Shared(native_operands(shared[0])[0])]
        return custom_call("matmul", operands, self.results(rows, shared), backend)

    def reference(self, rows: Array, shared: Products, differentiable: bool) -> list[Array]:
        return [integer_product(rows, 0, shared[0].weights)]


@dataclasses.dataclass(frozen=True)
class Dense:
    """A dense layer whose `rows` are `(input, residual or None)`."""

    activation: str | None

    def results(self, rows: Any, shared: Products) -> list[Result]:
        return [Result(shared[0].weights.shape[1:])]

    def native(
        self, rows: tuple[Rows, Array | None], shared: Products, backend: str
    ) -> Sequence[Array]:
        x, residual = rows
        return custom_call(
            "dense",
            [x.values, x.scale, x.zero_point, shared[0], residual],
            self.results(rows, shared),
            backend,
            activation=np.int32(activation_number(self.activation)),
        )

    def reference(
        self, rows: tuple[Rows, Array | None], shared: Products, differentiable: bool
    ) -> list[Array]:
        x, residual = rows
        y = ACTIVATIONS[self.activation](reference_product(x, shared[0], differentiable))
        return [y if residual is None else y + residual]


def as_matrix(x: Array) -> Array:
    return unsharded(x, range(x.ndim)).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def input_rows(x: Any, product: Product) -> tuple[Rows, tuple[int, ...]]:
    """Checks `x` against the weights, and returns it as `Rows` with its batch shape."""
    if not isinstance(x, Quantized):
        x = checks.float_array("x", x)
        check_depth(x, product.weights)
        return Rows(jnp.asarray(x, np.float32)), x.shape[:-1]
    if product.input_range is not None:
        raise ValueError("x is already quantized, so input_range cannot apply. Leave it out.")
    values, scale, zero_point = codes_of(x)
    check_depth(values, product.weights)
    return Rows(values, scale[..., 0], zero_point[..., 0], x._source), values.shape[:-1]


def matmul(a: Any, weights: Weights) -> jax.Array:
    """Multiplies uint8 or int8 `[..., K]` by the weights' integers, to exact int32 `[..., N]`."""
    product = checked_product(weights, None, None)
    a = checks.as_array("a", a)
    if a.dtype not in (np.uint8, np.int8):
        raise TypeError(f"a must be uint8 or int8, but is {a.dtype}. Use ops.dense for floats.")
    check_depth(a, weights, "a")
    return run(Matmul(), a, (product._replace(source=None),), a.ndim - 1)[0]


def apply_dense(
    x: Any, product: Product, activation: str | None = None, residual: Any = None
) -> jax.Array:
    """Runs `dense` on a `Product`, and always returns float32."""
    rows, batch = input_rows(x, product)
    residual = checks.float32("residual", residual, (*batch, product.weights.shape[1]))
    return run(Dense(activation), (rows, residual), (product,), len(batch))[0]


def dense(
    x: Any,
    weights: Weights,
    bias: Any = None,
    *,
    input_range: Any = None,
    activation: str | None = None,
    residual: Any = None,
) -> jax.Array:
    """Returns `activation(x @ weights + bias) + residual`, computed in one call.

    Args:
        x: Floats `[..., K]`, or the result of `quantize`.
        weights: From `quantize_weights` or `pack`.
        bias: `[N]`.
        input_range: A static `(low, high)`, beyond which `x` is clipped. None quantizes
            dynamically, with a range for each row (per token).
        activation: "relu", "gelu" (the tanh form, as in JAX), "exact_gelu", "tanh", "sigmoid",
            "silu" or "hard_swish".
        residual: `[..., N]`.

    Returns:
        `[..., N]` in float32, or in the dtype of a half-precision `x`.

    >>> dense(np.ones((2, 64)), quantize_weights(np.ones((64, 8))), activation="relu").shape
    (2, 8)
    """
    check_activation(activation)
    y = apply_dense(x, checked_product(weights, bias, input_range), activation, residual)
    return y.astype(checks.result_dtype(x))
