"""Look-ups in an embedding table, whose entries are stored as a weight matrix's columns."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._numerics.rotation import rotate_if_asked
from jaxint8._ops.custom_call import Result, Shared, custom_call
from jaxint8._ops.operation import Products, run_as_packed
from jaxint8._ops.product import Product, native_operands, unbundled
from jaxint8._ops.weights import integer_format_of, is_integer, layout_of, to_matrix


def _in_float(ids: Array, table: Product) -> Array:
    return jnp.take(to_matrix(table.weights).T, ids, 0)


@dataclasses.dataclass(frozen=True)
class LookUp:
    """An embedding look-up whose `rows` are int32 ids."""

    indexes_columns = True

    def results(self, rows: Array, shared: Products) -> list[Result]:
        return [Result(shared[0].weights.shape[:1])]

    def native(self, rows: Array, shared: Products, backend: str) -> Sequence[Array]:
        (table,) = shared
        if not is_integer(table.weights):
            return [_in_float(rows, table)]
        operands = [rows, *(Shared(own) for own in native_operands(table, repacks=False))]
        entries = np.int32(table.weights.shape[1])
        results = self.results(rows, shared)
        return custom_call("look_up", operands, results, backend, row_axes=0, entries=entries)

    def reference(self, rows: Array, shared: Products, differentiable: bool) -> list[Array]:
        weights, smoothing = shared[0].weights, unbundled(shared[0]).smoothing
        if not is_integer(weights):
            return [_in_float(rows, shared[0])]
        found = integer_format_of(weights).take_columns(weights.packed, layout_of(weights), rows)
        if smoothing is None:
            return [found]
        return [rotate_if_asked(found, 1, smoothing) * jax.lax.stop_gradient(smoothing[1:2])]


def apply_look_up(ids: Array, table: Product) -> jax.Array:
    """Returns the table's entries as float32 `[*ids.shape, K]`, indexed as by `jnp.take`."""
    if not np.can_cast(ids.dtype, np.int32):  # An id beyond the table must not wrap into it.
        entries = table.weights.shape[1]
        ids = jnp.clip(ids, max(-entries - 1, np.iinfo(ids.dtype).min), entries)
    return run_as_packed(LookUp(), jnp.asarray(ids, np.int32), (table,), ids.ndim)[0]
