"""The one primitive behind all operations, with its rules for platforms, vmap, grad and sharding.

Every operation maps rows to rows independently. Its operands are `rows`, a pytree of arrays with
the same leading batch axes, and `shared`, a pytree of everything else. Its results are rows too.
In a traced program it is one equation, which the fusion pass can read.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxint8._numerics.arrays import Array, is_float
from jaxint8._ops import sharding
from jaxint8._ops.custom_call import Result
from jaxint8._ops.product import Product, warn_if_foreign, with_float_weights
from jaxint8._ops.weights import Unpacked, filters_of
from jaxint8._runtime.backend import active_backend

Products = tuple[Product, ...]


class Operation(Protocol):
    """What an operation implements. It must be hashable, with its static options as fields."""

    def results(self, rows: Any, shared: Products) -> Sequence[Result]: ...

    def native(self, rows: Any, shared: Products, backend: str) -> Sequence[Array]:
        """Calls the native handler, on rows with any number of batch axes."""

    def reference(self, rows: Any, shared: Products, differentiable: bool) -> Sequence[Array]:
        """Computes the results in `jax.lax`, on rows with one batch axis."""


class Use(NamedTuple):
    """The static parameter of `operation_p`. The first `axes` axes of the rows are the batch."""

    operation: Operation
    backend: str
    axes: int
    structure: Any = jax.tree.structure(None)

    def unflatten(self, operands: Sequence[Any]) -> tuple[Any, Products]:
        return jax.tree.unflatten(self.structure, operands)

    def __repr__(self) -> str:
        return repr(self.operation)


operation_p = Primitive("jaxint8")
operation_p.multiple_results = True


def run(operation: Operation, rows: Any, shared: Products, axes: int) -> Sequence[jax.Array]:
    """Applies `operation` to `rows`, whose first `axes` axes are the batch."""
    for product in shared:
        warn_if_foreign(product)
    return run_as_packed(operation, rows, shared, axes)


def run_as_packed(
    operation: Operation, rows: Any, shared: Products, axes: int
) -> Sequence[jax.Array]:
    """Applies an operation that reads any CPU's weight layout, so it never warns of repacking."""
    return _run(Use(operation, active_backend(), axes), rows, shared)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _run(use: Use, rows: Any, shared: Products) -> Sequence[jax.Array]:
    def local(rows: Any, shared: Products) -> Sequence[Array]:
        operands, structure = jax.tree.flatten((rows, shared))
        own = use._replace(structure=structure)
        return operation_p.bind(*operands, use=own, **sharding.mesh_request(operands))

    with jax.named_scope(f"jaxint8.{type(use.operation).__name__.lower()}"):
        results = sharding.on_local_rows(local, rows, shared, use.axes)
        show_to_checkify(use.operation, rows, shared, results)
        return results


def show_to_checkify(operation: Operation, rows: Any, shared: Products, results: Any) -> None:
    """Adds equations that fail checkify's automatic checks where the float operation would.

    checkify has rules only for JAX's own primitives. Nothing reads these, so they otherwise
    never run.
    """
    if getattr(operation, "indexes_columns", False):
        show_indices(rows, shared[0].weights.shape[1])
    else:
        for result in filter(is_float, results):
            jax.lax.add(result, result)


def show_indices(ids: Array, entries: int, wraps: bool = True) -> None:
    """Lets checkify see out-of-bounds `ids`. With `wraps`, negative ones count from the end."""
    for extreme in (ids.min(initial=0), ids.max(initial=0)):
        jax.lax.dynamic_index_in_dim(jnp.zeros(entries), extreme, allow_negative_indices=wraps)


@operation_p.def_impl
def _eagerly(*operands: Array, use: Use, **_: Any) -> Sequence[Array]:
    with jax.disable_jit(False):
        return _run(use, *use.unflatten(operands))


@operation_p.def_abstract_eval
def _types(*operands: Any, use: Use, **_: Any) -> list[Any]:
    first, results = operands[0], use.operation.results(*use.unflatten(operands))
    whole = {"sharding": first.sharding.update(spec=PartitionSpec()), "weak_type": False}
    batch = first.shape[: use.axes]
    return [first.update(shape=(*batch, *r.row_shape), dtype=r.dtype, **whole) for r in results]


def by_slice(call: Callable[[Products], Any], shared: Products, done: Products = ()) -> Any:
    """Calls `call`, with float weights for any stacked layer whose `in_float` flag is set.

    Experts are left as they are, since each row has a slice of its own.
    """
    if not shared:
        return call(done)
    product, rest = shared[0], shared[1:]
    if product.in_float is None or product.in_float.ndim:
        return by_slice(call, rest, (*done, product))
    return jax.lax.cond(
        product.in_float != 0,
        lambda: by_slice(call, rest, (*done, with_float_weights(product))),
        lambda: by_slice(call, rest, (*done, product)),
    )


def _in_lax(*operands: Array, use: Use, differentiable: bool = False, **_: Any) -> list[Array]:
    rows, shared = use.unflatten(operands)

    def call(shared: Products) -> list[Array]:
        return sharding.on_one_batch_axis(
            lambda rows: list(use.operation.reference(rows, shared, differentiable)), rows, use.axes
        )

    return by_slice(call, shared)


def on_a_cpu(*operands: Any, use: Use, **_: Any) -> Sequence[Array]:
    rows, shared = use.unflatten(operands)
    if use.backend == "xla" or isinstance(shared[0].weights, Unpacked):
        return _in_lax(*operands, use=use)
    native = functools.partial(use.operation.native, rows, backend=use.backend)
    # The other handlers read the `in_float` flag themselves, but a convolution's does not.
    return by_slice(native, shared) if filters_of(shared[0].weights) else native(shared)


def _straight_through(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    surrogate = functools.partial(_in_lax, differentiable=True, **params)
    return operation_p.bind(*operands, **params), jvp_of(surrogate, operands, tangents)[1]


def jvp_of(function: Callable[..., Any], operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Runs `jax.jvp` inside a primitive's rule, where tangents may be symbolic zeros."""
    moving = [at for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    still: list[bool] = []  # What follows a `stop_gradient` may have no derivative.

    def moved(*values: Array) -> Any:
        given = dict(zip(moving, values, strict=True))
        results = function(*(given.get(*pair) for pair in enumerate(operands)))
        still.extend(not isinstance(own, ad.JVPTracer) for own in results)
        return results

    results, changes = jax.jvp(moved, [operands[i] for i in moving], [tangents[i] for i in moving])
    return results, [
        ad.Zero(jax.typeof(change)) if is_still or change.dtype == jax.float0 else change
        for change, is_still in zip(changes, still, strict=True)
    ]


def _mapped(operands: Sequence[Array], axes: Sequence[int | None], *, use: Use, **_: Any) -> Any:
    """Adds vmap's axis to the batch. If weights are mapped, it makes one call for each slice."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    row_count = len(jax.tree.leaves(use.unflatten(operands)[0]))
    mapped = {
        at: jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for at, (x, axis) in enumerate(zip(operands, axes, strict=True))
        if axis is not None or at < row_count
    }

    def call(use: Use, own: Mapping[int, Array]) -> Sequence[Array]:
        return _run(use, *use.unflatten([own.get(*pair) for pair in enumerate(operands)]))

    if len(mapped) > row_count:
        results = jax.lax.map(functools.partial(call, use), mapped)
    else:
        results = call(use._replace(axes=use.axes + 1), mapped)
    return results, [0] * len(results)


mlir.register_lowering(operation_p, mlir.lower_fun(_in_lax))
mlir.register_lowering(operation_p, sharding.lowering(on_a_cpu), platform="cpu")
ad.primitive_jvps[operation_p] = _straight_through
batching.primitive_batchers[operation_p] = _mapped
