"""Makes a custom call a JAX citizen: platforms, `vmap`, `grad` and sharding, once for all.

Every operation maps rows to rows independently. Its operands are `rows`, a pytree of arrays with
the batch on axis 0, and `shared`, a pytree of everything else. All its results are rows too.
"""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxint8._ops import sharding
from jaxint8._ops.product import Product, warn_if_foreign
from jaxint8._runtime.backend import active_backend

Products = tuple[Product, ...]


class Operation(Protocol):
    """Hashable, with the static options as its fields."""

    def native(self, rows: Any, shared: Products, backend: str) -> Any: ...

    def reference(self, rows: Any, shared: Products, differentiable: bool) -> Any: ...


def run(operation: Operation, rows: Any, shared: Products) -> Any:
    for product in shared:
        warn_if_foreign(product)
    return _run(operation, active_backend(), rows, shared)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(operation: Operation, backend: str, rows: Any, shared: Products) -> Any:
    def reference(rows: Any, shared: Products, differentiable: bool = False) -> Any:
        return operation.reference(rows, shared, differentiable)

    @jax.custom_batching.custom_vmap
    def foldable(rows: Any, shared: Products) -> Any:
        native = functools.partial(operation.native, backend=backend)
        return jax.lax.platform_dependent(rows, shared, cpu=native, default=reference)

    foldable.def_vmap(functools.partial(_fold_into_rows, foldable))

    @jax.custom_jvp
    def call(rows: Any, shared: Products) -> Any:
        return reference(rows, shared) if backend == "xla" else foldable(rows, shared)

    @call.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        surrogate = functools.partial(reference, differentiable=True)
        return call(*primals), jax.jvp(surrogate, primals, tangents)[1]

    with jax.named_scope(f"jaxint8.{type(operation).__name__.lower()}"):
        return sharding.on_local_rows(call, rows, shared)


def _fold_into_rows(call: Any, size: int, mapped: Any, rows: Any, shared: Products) -> Any:
    """The `vmap` rule: one larger call, or a loop if the weights are mapped too."""
    rows_mapped, shared_mapped = mapped
    rows = jax.tree.map(
        lambda x, is_mapped: x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)),
        rows,
        rows_mapped,
    )
    flags = jax.tree.leaves(shared_mapped)
    if any(flags):
        leaves, structure = jax.tree.flatten(shared)

        def one(sliced: tuple[Any, list[Any]]) -> Any:
            own = [
                whole if part is None else part
                for whole, part in zip(leaves, sliced[1], strict=True)
            ]
            return call(sliced[0], structure.unflatten(own))

        out = jax.lax.map(
            one, (rows, [x if f else None for x, f in zip(leaves, flags, strict=True)])
        )
    else:
        count = jax.tree.leaves(rows)[0].shape[1]
        out = call(jax.tree.map(lambda x: x.reshape(size * count, *x.shape[2:]), rows), shared)
        out = jax.tree.map(lambda y: y.reshape(size, count, *y.shape[1:]), out)
    return out, jax.tree.map(lambda _: True, out)
