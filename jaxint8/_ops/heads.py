"""Output heads over a vocabulary, which reduce the logits on the fly and never store them."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._ops import checks
from jaxint8._ops.custom_call import Result, Shared, custom_call
from jaxint8._ops.dense import input_rows
from jaxint8._ops.operation import Products, run
from jaxint8._ops.product import Product, Rows, checked_product, reference_product
from jaxint8._ops.weights import Weights
from jaxint8._program.ops import native_ops


@dataclasses.dataclass(frozen=True)
class LogProb:
    def results(self, rows: Any, shared: Products) -> list[Result]:
        return [Result(())]

    def native(self, rows: tuple[Rows, Array], shared: Products, backend: str) -> Sequence[Array]:
        (x, targets), (product,) = rows, shared
        operands = [x.values, x.scale, x.zero_point, product, targets]
        columns = np.int32(product.weights.shape[1])
        return custom_call(
            "log_prob", operands, self.results(rows, shared), backend, columns=columns
        )

    def reference(
        self, rows: tuple[Rows, Array], shared: Products, differentiable: bool
    ) -> Sequence[Array]:
        x, targets = rows
        log_probs = jax.nn.log_softmax(reference_product(x, shared[0], differentiable))
        picked = jnp.take_along_axis(log_probs, targets[:, None], 1, mode="clip")[:, 0]
        return [jnp.where((targets >= 0) & (targets < log_probs.shape[1]), picked, np.nan)]


@dataclasses.dataclass(frozen=True)
class TopK:
    k: int

    def results(self, rows: Any, shared: Products) -> list[Result]:
        return [Result((self.k,)), Result((self.k,), np.int32)]

    def native(self, rows: Rows, shared: Products, backend: str) -> Sequence[Array]:
        operands = [rows.values, rows.scale, rows.zero_point, shared[0]]
        columns = np.int32(shared[0].weights.shape[1])
        return custom_call("top_k", operands, self.results(rows, shared), backend, columns=columns)

    def reference(self, rows: Rows, shared: Products, differentiable: bool) -> Sequence[Array]:
        logits = reference_product(rows, shared[0], differentiable)
        logits = jnp.where(jnp.isnan(logits), np.nan, logits)  # XLA ranks a NaN by its sign.
        return tuple(jax.lax.top_k(logits, self.k))


def apply_log_prob(x: Any, product: Product, targets: Any) -> jax.Array:
    rows, batch = input_rows(x, product)
    targets = checks.int32("targets", targets, batch)
    return run(LogProb(), (rows, targets), (product,), len(batch))[0]


def apply_top_k(x: Any, product: Product, k: int) -> tuple[jax.Array, jax.Array]:
    if isinstance(k, bool) or not isinstance(k, int | np.integer):
        raise TypeError(f"k must be a Python int, static under jit, but is {type(k).__name__}.")
    if not 1 <= k <= product.weights.shape[1]:
        raise ValueError(f"k must be between 1 and N = {product.weights.shape[1]}, but is {k}.")
    rows, batch = input_rows(x, product)
    values, indices = run(TopK(int(k)), rows, (product,), len(batch))
    return values, indices


class Kind(enum.IntEnum):
    """Whether an operand is the logits, one number, or one for each row or each column."""

    LOGITS = 0
    NUMBER = 1
    ROW = 2
    COLUMN = 3


class Operand(NamedTuple):
    kind: Kind
    array: Any = None


@dataclasses.dataclass(frozen=True)
class Adjustment:
    """The columns of a product that a fused head keeps, and the steps that it runs on them.

    A step is the name of an element-wise operation in jaxint8/_program/ops.py, and its operands.
    """

    columns: range
    steps: tuple[tuple[str, Sequence[Operand]], ...] = ()


def adjusted_head(
    head: LogProb | TopK,
    x: Array,
    product: Product,
    adjustment: Adjustment,
    backend: str,
    *targets: Array,
) -> Sequence[Array]:
    """Runs a head on sliced or adjusted logits, in a program that is being lowered for a CPU.

    xla_ffi/handlers/heads.cc reads the description that this builds.
    """
    (rows, batch), width = input_rows(x, product), product.weights.shape[1]
    picks = [own.reshape(batch) for own in targets]
    if adjustment == Adjustment(range(width)):
        return run(head, (rows, *picks) if picks else rows, (product,), len(batch))
    description, arrays = [adjustment.columns.start, len(adjustment.columns)], []
    for name, operands in adjustment.steps:
        description += [native_ops()[name].code, *(own.kind for own in operands)]
        for kind, array in (own for own in operands if own.kind != Kind.LOGITS):
            arrays.append(array.reshape(batch) if kind == Kind.ROW else Shared(array))
    return custom_call(
        "adjusted_log_prob" if picks else "adjusted_top_k",
        [rows.values, None, None, product, *arrays, *picks],
        head.results(rows, (product,)),
        backend,
        columns=np.int32(width),
        description=np.array(description, np.int32),
    )


def dense_log_prob(
    x: Any, weights: Weights, targets: Any, bias: Any = None, *, input_range: Any = None
) -> jax.Array:
    """Returns `log_softmax(dense(x, weights, bias))` at the integer `targets`, of shape `[...]`.

    A target outside `[0, N)` gives NaN. The other arguments are those of `dense`.
    """
    log_probs = apply_log_prob(x, checked_product(weights, bias, input_range), targets)
    return log_probs.astype(checks.result_dtype(x))


def dense_top_k(
    x: Any, weights: Weights, k: int, bias: Any = None, *, input_range: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns `jax.lax.top_k(dense(x, weights, bias), k)`: logits and indices, `[..., k]` each."""
    values, indices = apply_top_k(x, checked_product(weights, bias, input_range), k)
    return values.astype(checks.result_dtype(x)), indices
