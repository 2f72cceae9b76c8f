"""The form of a product whose weights are rounded to nearest, with no remedies."""

import math
from collections.abc import Sequence

import numpy as np

from jaxint8._layers import stacks
from jaxint8._numerics.formats.integer import IntegerFormat
from jaxint8._ops.product import Product
from jaxint8._ops.weights import Weights, pack_tensors
from jaxint8._rounding.plan import Form, Site
from jaxint8._rounding.ranges import Bounds
from jaxint8._rounding.rounded import column_blocks

# The time that each format adds to a product, against that of moving it to float.
_COSTS = {"int8": 0.0, "int4": -0.2}


def _rounded(kernel: np.ndarray, format: IntegerFormat, is_table: bool) -> tuple[Weights, float]:
    """With the relative error of the weights."""
    blocks, moved, size = [], 0.0, 1e-300
    for block in column_blocks(kernel):
        blocks.append(tensors := format.quantize(block, headroom=not is_table))
        moved += np.square(format.matrix(tensors, len(block)) - block, dtype=np.float64).sum()
        size += np.square(block, dtype=np.float64).sum()
    tensors = {name: np.concatenate([own[name] for own in blocks], -1) for name in blocks[0]}
    return pack_tensors(format, tensors, kernel.shape, by_column=is_table), math.sqrt(moved / size)


def plain_form(site: Site, format: IntegerFormat, ranges: Sequence[Bounds] | None = None) -> Form:
    """`ranges` are the static ones of each slice.

    Nothing multiplies by a table that is only looked up, so it needs no headroom, and each of its
    entries lies in one piece.
    """
    by_slice, errors = [], []
    for at, (kernel, bias) in enumerate(site.matrices):
        weights, error = _rounded(kernel, format, site.spec.only_looked_up)
        bounds = np.array(ranges[at], np.float32) if ranges else None
        by_slice.append(Product(weights, bias, bounds))
        errors.append(error)
    product = stacks.stacked_product(by_slice, site.spec.stack)
    return Form(
        "static" if ranges else "dynamic",
        _COSTS[format.name],
        lambda: product,
        errors,
        has_range=bool(ranges),
        weights=format.name,
    )
