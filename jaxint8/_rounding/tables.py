"""Builds the forms of an embedding table that is only looked up.

Nothing multiplies by it, so it needs no headroom and no remedies, and each entry lies in one piece.
"""

import math

import numpy as np

from jaxint8._layers import stacks
from jaxint8._numerics.formats.integer import IntegerFormat
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack_tensors
from jaxint8._rounding.plan import Form, Site
from jaxint8._rounding.rounded import column_blocks, joined
from jaxint8._rounding.rounders import ROUNDERS


def _rounded(table: np.ndarray, format: IntegerFormat) -> tuple[Product, float]:
    """Returns the rounded table, and the relative error of its weights."""
    blocks, moved, size = [], 0.0, 1e-300
    for block in column_blocks(table):
        blocks.append(tensors := ROUNDERS[format].round(block, headroom=False))
        moved += np.square(format.matrix(tensors, len(block)) - block, dtype=np.float64).sum()
        size += np.square(block, dtype=np.float64).sum()
    weights = pack_tensors(format, joined(blocks), table.shape, by_column=True)
    return Product(weights), math.sqrt(moved / size)


def table_forms(site: Site, format: IntegerFormat) -> list[Form]:
    by_slice, errors = zip(*(_rounded(table, format) for table, _ in site.matrices), strict=True)
    product = stacks.stacked_product(by_slice, site.spec.stack)
    return [Form("dynamic", ROUNDERS[format].cost, lambda: product, errors, weights=format.name)]
