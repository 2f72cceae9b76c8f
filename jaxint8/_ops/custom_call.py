"""Calls a handler of the extension."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._ops import sharding
from jaxint8._ops.product import Product, native_operands
from jaxint8._runtime import extension
from jaxint8._runtime.backend import BACKEND_CODES


class Result(NamedTuple):
    row_shape: tuple[int, ...]
    dtype: Any = np.float32


class Shared(NamedTuple):
    """An operand that is the same for every row."""

    array: Array


def custom_call(
    name: str,
    operands: Sequence[Array | Shared | Product | None],
    results: Sequence[Result],
    backend: str,
    **attributes: Any,
) -> Sequence[Array]:
    """Operands come in the handler's order. A bare array holds rows, and None is left out."""
    flat: list[tuple[Array | None, bool]] = []
    for operand in operands:
        if isinstance(operand, Product):
            flat += [(array, False) for array in native_operands(operand)]
        else:
            flat.append((operand.array, False) if isinstance(operand, Shared) else (operand, True))
    present = [(array, by_row) for array, by_row in flat if array is not None]

    def layouts(arrays: Sequence[Any]) -> list[tuple[int, ...] | None]:
        # With this layout XLA turns the caller's swap of batch and time into a no-op.
        time_major = attributes.get("time_major")
        return [(1, 0, 2) if time_major and i == 0 else None for i in range(len(arrays))]

    def call(*arrays: Array) -> Sequence[Array]:
        given = iter(arrays)
        filled = [np.zeros(0, np.float32) if array is None else next(given) for array, _ in flat]
        rows = arrays[0].shape[0]
        shapes = [jax.ShapeDtypeStruct((rows, *r.row_shape), r.dtype) for r in results]
        handler = jax.ffi.ffi_call(
            extension.target(name),
            shapes,
            input_layouts=layouts(filled),
            output_layouts=layouts(shapes),
        )
        out = handler(
            *sharding.vary_like(filled, arrays),
            backend=np.int32(BACKEND_CODES[backend]),
            **attributes,
        )
        return tuple(sharding.vary_like(out, arrays))

    return sharding.partitioned(call, *zip(*present, strict=True))


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export.export` accept jaxint8's custom calls."""
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in extension.TARGETS]
