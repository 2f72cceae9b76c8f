"""The INT8 form of an embedding table that is only looked up.

Nothing multiplies by it, so it needs no headroom and no remedies, and each entry lies in one piece.
"""

import math

import numpy as np

from jaxint8._layers import stacks
from jaxint8._layers.kind import LayerSpec
from jaxint8._numerics.headroom import quantize_columns
from jaxint8._numerics.layout import Layout
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack_matrix
from jaxint8._rounding.plan import Form, Site
from jaxint8._rounding.rounded import column_blocks

_LARGEST_SHARE = 0.6  # Of its float size.


def shrinks(spec: LayerSpec) -> bool:
    """A small one is mostly padding and scales."""
    float_bytes = math.prod(spec.shapes[0]) * np.dtype(spec.dtype).itemsize
    return Layout(*spec.shapes[0], 1, 1).int8_bytes < _LARGEST_SHARE * float_bytes


def _rounded(table: np.ndarray) -> tuple[Product, float]:
    blocks, moved, size = [], 0.0, 1e-300
    for block in column_blocks(table):
        values, scales = quantize_columns(block, headroom=False)
        moved += np.square(values * scales - block, dtype=np.float64).sum()
        size += np.square(block, dtype=np.float64).sum()
        blocks.append((values, scales))
    values, scales = (np.concatenate(parts, -1) for parts in zip(*blocks, strict=True))
    return Product(pack_matrix(values, scales, 1, by_column=True)), math.sqrt(moved / size)


def table_form(site: Site) -> Form:
    by_slice, errors = zip(*(_rounded(table) for table, _ in site.matrices), strict=True)
    product = stacks.stacked_product(by_slice, site.spec.stack)
    return Form("dynamic", 0.0, lambda: product, errors)
