"""Names the kernel that runs each layer on this CPU, from the shapes in the model's record."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence

from jaxint8._models.record import LayerReport, Record, Row
from jaxint8._numerics.layout import MOST_DEPTH
from jaxint8._runtime.info import convolution_kernel, product_kernel

_TAPS = slice(3, None, 9)  # Where `Window.encoded` puts each axis's kernel size.


def _kernel(row: Row, window: Sequence[int], call_bytes: int) -> str | None:
    if row.mode == "float" or row.product_shape is None or row.product_shape[1] > MOST_DEPTH:
        return None
    rows, depth, columns = row.product_shape
    if window and depth:  # An earlier release recorded no window.
        groups, *encoded = window
        channels = depth // max(math.prod(encoded[_TAPS]), 1) * groups
        with contextlib.suppress(ValueError, TypeError):  # A damaged window changes no result.
            return convolution_kernel(encoded, channels, columns, groups, row.range is not None)
    return product_kernel(rows, depth, columns, call_bytes, row.weights)


def kernels_of(record: Record) -> Iterator[str | None]:
    """Yields the kernel's name for each row of the record, or None for a row in float.

    If the model has fused programs, its dense and convolutional layers count as one call, whose
    weights compete for the cache.
    """
    in_programs = "product" in (record.fused or ())
    sizes: collections.Counter[str] = collections.Counter()

    def call_of(row: Row) -> str:
        return "" if row.kind in ("dense", "conv") else row.name

    for row in record.layers:
        if row.kind in ("conv", "lstm", "gru") or (row.kind == "dense" and in_programs):
            sizes[call_of(row)] += row.bytes
    for row in record.layers:
        window = record.windows.get(row.name, ()) if row.kind == "conv" else ()
        is_alone = row.kind == "dense" and not in_programs
        yield _kernel(row, window, 0 if is_alone else sizes[call_of(row)])


def engine_shares(layers: Sequence[LayerReport]) -> dict[str, float]:
    """Returns each engine's share of the integer multiply-adds, largest first."""
    work: collections.Counter[str] = collections.Counter()
    for layer in layers:
        if layer.kernel and layer.multiply_adds:
            work[layer.kernel.split()[0]] += layer.multiply_adds
    return {engine: own / work.total() for engine, own in work.most_common()}
