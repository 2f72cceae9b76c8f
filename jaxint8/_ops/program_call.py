"""The custom call that runs a program, and the stages that products and convolutions become."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxint8._numerics.arrays import Array
from jaxint8._numerics.usual_range import is_image
from jaxint8._numerics.window import Window
from jaxint8._ops.custom_call import Result, Shared, custom_call
from jaxint8._ops.product import Product, has_usual_range, is_foreign, unbundled
from jaxint8._ops.slices import Slice, taken
from jaxint8._ops.weights import filters_of, is_integer
from jaxint8._program.encode import encoded, products_of
from jaxint8._program.program import Buffer, Head, Multiplier, Program, Stage, Storage


def multiplication(
    number: int, product: Product, x: Buffer, out: Buffer, window: Window | None = None
) -> Stage:
    """Only the shapes of the product's arrays are read."""
    filters, weights = filters_of(product.weights), product.weights
    head = Head.PRODUCT if not filters else Head.DEPTHWISE if filters.is_depthwise else Head.CONV
    multiplier = Multiplier(
        number,
        *weights.shape,
        groups=filters.groups if filters and head is Head.CONV else 1,
        has_range=product.input_range is not None,
        has_usual_range=bool(window and is_image(window.sizes)) and has_usual_range(product),
        is_integer=is_integer(weights),
    )
    return Stage(head, x, out, window, product=multiplier)


def _operands(
    program: Program, arrays: Mapping[Storage, Array], products: Any, batch: tuple[Any, ...]
) -> Iterator[Array | Shared | Product]:
    for storage in program.operands:
        array: Any = arrays[storage]
        array = array if isinstance(array, Slice) else jnp.asarray(array, storage.dtype)
        yield Shared(array.ravel()) if storage.shared else array.reshape(*batch, storage.size)
    for number, stage in products_of(program).items():
        product = products[number]
        if is_foreign(product.weights):  # Repacking drops the bundle.
            product = unbundled(jax.tree.map(taken, product))
        yield product
        if stage.product and stage.product.has_usual_range:
            yield Shared(product.usual_range)


def run_program(
    program: Program,
    arrays: Mapping[Storage, Array],
    products: Mapping[int, Product],
    batch: tuple[Any, ...],
    backend: str,
) -> Sequence[Array]:
    """Takes a prepared program. Each result is `[*batch, size]`."""
    operands = list(_operands(program, arrays, products, batch))
    results = [Result((storage.size,), jnp.dtype(storage.dtype)) for storage in program.results]
    return custom_call("program", operands, results, backend, program=encoded(program))
