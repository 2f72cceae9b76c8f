"""Calls a handler of the extension."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._ops import sharding
from jaxint8._ops.product import Product, native_operands
from jaxint8._ops.slices import Slice
from jaxint8._runtime import extension
from jaxint8._runtime.backend import BACKEND_CODES


class Result(NamedTuple):
    row_shape: tuple[int, ...]
    dtype: Any = np.float32


class Shared(NamedTuple):
    """An operand that is the same for every row."""

    array: Array | Slice | None


def custom_call(
    name: str,
    operands: Sequence[Array | Shared | Product | None],
    results: Sequence[Result],
    backend: str,
    row_axes: int = 1,
    around: Callable[..., Sequence[Array]] = operator.call,
    **attributes: Any,
) -> Sequence[Array]:
    """Operands come in the handler's order. A bare array holds rows, and None is left out.

    All but the last `row_axes` axes of the first operand are the batch.
    `around(handler, *operands)` makes the call, on one device's rows.
    """
    flat: list[tuple[Array | None, bool]] = []
    for operand in operands:
        if not isinstance(operand, Product | Shared):
            flat.append((operand, True))
            continue
        for own in native_operands(operand) if isinstance(operand, Product) else [operand.array]:
            flat += [(x, False) for x in (own.operands() if isinstance(own, Slice) else [own])]
    present = {i: array for i, (array, _) in enumerate(flat) if array is not None}
    starts = [0 if flat[i][1] else None for i in present]
    axes = present[0].ndim - row_axes

    def handle(given: dict[int, Array]) -> Sequence[Array]:
        # A NumPy placeholder would be a constant, which `custom_partitioning` refuses.
        filled = [given[i] if i in given else jnp.zeros(0, np.float32) for i in range(len(flat))]
        rows = given[0].shape[0]
        shapes = [jax.ShapeDtypeStruct((rows, *r.row_shape), r.dtype) for r in results]
        handler = functools.partial(
            jax.ffi.ffi_call(extension.target(name), shapes),
            backend=np.int32(BACKEND_CODES[backend]),
            **attributes,
        )
        return tuple(sharding.vary_like(around(handler, *sharding.vary_like(filled, given)), given))

    def call(*arrays: Array) -> Sequence[Array]:
        given = dict(zip(present, arrays, strict=True))
        rows = {i: array for i, array in given.items() if flat[i][1]}
        return sharding.on_one_batch_axis(lambda rows: handle(given | rows), rows, axes)

    return sharding.partitioned(call, list(present.values()), sharding.Batches(starts, axes))


def held(x: Array, backend: str) -> Array:
    """The same array, which XLA must compute once and store."""
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    call = jax.ffi.ffi_call(extension.target("hold"), result, input_output_aliases={0: 0})
    return call(x, backend=np.int32(BACKEND_CODES[backend]))


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export.export` accept jaxint8's custom calls."""
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in extension.TARGETS]
