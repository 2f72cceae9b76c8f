"""A matmul in which each row chooses its own weights, as in a mixture of experts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._ops import sharding
from jaxint8._ops.custom_call import Result, custom_call
from jaxint8._ops.operation import Products, by_slice, run
from jaxint8._ops.product import Product, Rows, is_foreign, native_operands, reference_product
from jaxint8._ops.slices import taken


class Routing(NamedTuple):
    """The assignment of rows to experts.

    `experts` has each row's expert, or the number of experts for a row without one. `ranks` counts
    the earlier rows that chose the same expert, and `sizes` counts each expert's rows.
    """

    experts: Array
    ranks: Array
    sizes: Array

    @classmethod
    def of(cls, ids: Array, count: int) -> "Routing":
        experts = jnp.where((ids >= 0) & (ids < count), ids, np.int32(count))
        sizes = jnp.zeros(count + 1, np.int32).at[experts].add(1)
        places = jnp.argsort(jnp.argsort(experts)).astype(np.int32)
        return cls(experts, places - (sizes.cumsum(dtype=np.int32) - sizes)[experts], sizes[:count])


def _by_block(
    multiply: Callable[[Array, Product], Array], x: Array, ids: Array, stack: Product
) -> Array:
    """Multiplies in blocks of rows that share an expert. Padding at most doubles the rows."""
    (rows, depth), count, columns = x.shape, stack.weights.packed.shape[0], stack.weights.shape[1]
    size = max(rows // count, 1) if isinstance(rows, int) else 1
    blocks, routing = (rows + count * (size - 1)) // size, Routing.of(ids, count)
    ends = (-(-routing.sizes // size)).cumsum(dtype=np.int32)
    firsts = jnp.concatenate([jnp.zeros(1, np.int32), ends])[routing.experts]
    places = jnp.where(routing.experts < count, firsts * size + routing.ranks, blocks * size)
    padded = jnp.zeros((blocks * size, depth), x.dtype).at[places].set(x, mode="drop")

    def one(block: tuple[Array, Array]) -> Array:
        x, expert = block
        return jax.lax.cond(
            expert < count,
            lambda: multiply(x, jax.tree.map(lambda own: jnp.asarray(own)[expert], stack)),
            lambda: sharding.vary_like(jnp.zeros((size, columns), np.float32), block),
        )

    experts = (ends[None] <= jnp.arange(blocks, dtype=np.int32)[:, None]).sum(1)
    y = jax.lax.map(one, (padded.reshape(blocks, size, depth), experts))
    return y.reshape(blocks * size, columns).at[places].get(mode="fill", fill_value=0)


@dataclasses.dataclass(frozen=True)
class Experts:
    """A matmul whose `rows` are `(floats, int32 ids)`, and whose arrays are stacked by expert."""

    def results(self, rows: tuple[Array, Array], shared: Products) -> list[Result]:
        return [Result(shared[0].weights.shape[1:])]

    def native(self, rows: tuple[Array, Array], shared: Products, backend: str) -> Sequence[Array]:
        (x, ids), (stack,) = rows, shared
        if is_foreign(stack.weights):
            packed, *companions = jax.vmap(native_operands)(jax.tree.map(taken, stack))
            weights = dataclasses.replace(stack.weights, packed=jnp.asarray(packed))
            stack = Product(weights, *companions)
        return custom_call(
            "experts", [x, None, None, ids, stack], self.results(rows, shared), backend
        )

    def reference(
        self, rows: tuple[Array, Array], shared: Products, differentiable: bool
    ) -> list[Array]:
        def multiply(x: Array, product: Product) -> Array:
            return by_slice(
                lambda own: reference_product(Rows(x), own[0], differentiable), (product,)
            )

        (x, ids), (stack,) = rows, shared
        if x.shape[0] == 0:
            return [jnp.zeros((0, stack.weights.shape[1]), np.float32)]
        is_beyond = ids[:, None] >= stack.weights.packed.shape[0]
        return [jnp.where(is_beyond, np.nan, _by_block(multiply, x, ids, stack))]


def apply_experts(x: Array, ids: Array, stack: Product) -> jax.Array:
    """Multiplies each row of float32 `[..., K]` by the expert that the int32 `[...]` ids name.

    A negative id gives zeros, and one past the last expert gives NaN.
    """
    return run(Experts(), (x, ids), (stack,), ids.ndim)[0]
