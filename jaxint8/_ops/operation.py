"""Makes a custom call a JAX citizen: platforms, `vmap`, `grad` and sharding, once for all.

Every operation maps rows to rows independently. Its operands are `rows`, a pytree of arrays with
the same leading batch axes, and `shared`, a pytree of everything else. Its results are rows too.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxint8._ops import sharding
from jaxint8._ops.product import Product, warn_if_foreign, with_float_weights
from jaxint8._runtime.backend import active_backend

Products = tuple[Product, ...]


class Operation(Protocol):
    """Hashable, with the static options as its fields."""

    def native(self, rows: Any, shared: Products, backend: str) -> Any:
        """Takes any number of batch axes."""

    def reference(self, rows: Any, shared: Products, differentiable: bool) -> Any:
        """Takes one batch axis."""


def run(operation: Operation, rows: Any, shared: Products, axes: int) -> Any:
    """Applies `operation` to `rows`, whose first `axes` axes are the batch."""
    for product in shared:
        warn_if_foreign(product)
    return _run(operation, active_backend(), axes, rows, shared)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(operation: Operation, backend: str, axes: int, rows: Any, shared: Products) -> Any:
    def in_lax(rows: Any, shared: Products, differentiable: bool = False) -> Any:
        local = functools.partial(_reference, operation, axes, differentiable)
        return sharding.on_local_rows(local, rows, shared, axes)

    @jax.custom_jvp
    def call(rows: Any, shared: Products) -> Any:
        if backend == "xla":
            return in_lax(rows, shared)
        return _tuned(operation, backend, axes, rows, shared)

    @call.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        surrogate = functools.partial(in_lax, differentiable=True)
        return call(*primals), jax.jvp(surrogate, primals, tangents)[1]

    with jax.named_scope(f"jaxint8.{type(operation).__name__.lower()}"):
        return call(rows, shared)


def _reference(
    operation: Operation, axes: int, differentiable: bool, rows: Any, shared: Products
) -> Any:
    def call(shared: Products) -> Any:
        return sharding.on_one_batch_axis(
            lambda rows: operation.reference(rows, shared, differentiable), rows, axes
        )

    return _by_slice(call, shared)


def _by_slice(call: Callable[[Products], Any], shared: Products, done: Products = ()) -> Any:
    """Branches on each product whose stack has slices that multiply in float."""
    if not shared:
        return call(done)
    product, rest = shared[0], shared[1:]
    if product.in_float is None:
        return _by_slice(call, rest, (*done, product))
    return jax.lax.cond(
        product.in_float != 0,
        lambda: _by_slice(call, rest, (*done, with_float_weights(product))),
        lambda: _by_slice(call, rest, (*done, product)),
    )


def _tuned(operation: Operation, backend: str, axes: int, rows: Any, shared: Products) -> Any:
    """The custom call on a CPU, and the reference on other platforms."""

    def local(rows: Any, shared: Products) -> Any:
        def native(rows: Any, shared: Products) -> Any:
            return _by_slice(lambda own: operation.native(rows, own, backend), shared)

        reference = functools.partial(_reference, operation, axes, False)
        return jax.lax.platform_dependent(rows, shared, cpu=native, default=reference)

    @jax.custom_batching.custom_vmap
    def call(rows: Any, shared: Products) -> Any:
        return sharding.on_local_rows(local, rows, shared, axes)

    @call.def_vmap
    def _(size: int, mapped: Any, rows: Any, shared: Products) -> Any:
        rows = jax.tree.map(
            lambda x, is_mapped: x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)),
            rows,
            mapped[0],
        )
        if any(flags := jax.tree.leaves(mapped[1])):
            out = _loop(call, rows, shared, flags)
        else:
            out = _tuned(operation, backend, axes + 1, rows, shared)
        return out, jax.tree.map(lambda _: True, out)

    return call(rows, shared)


def _loop(call: Any, rows: Any, shared: Products, mapped: list[bool]) -> Any:
    """One call for each slice of `rows` and of the `mapped` leaves of `shared`."""
    leaves, structure = jax.tree.flatten(shared)

    def one(sliced: tuple[Any, list[Any]]) -> Any:
        parts = zip(leaves, sliced[1], strict=True)
        own = [whole if part is None else part for whole, part in parts]
        return call(sliced[0], jax.tree.unflatten(structure, own))

    return jax.lax.map(one, (rows, [x if m else None for x, m in zip(leaves, mapped, strict=True)]))
