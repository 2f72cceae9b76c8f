"""Accounts for layers that were quantized earlier, as parts of another model."""

import dataclasses
import math

import numpy as np

from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import from_state
from jaxint8._models.arrays import size_of
from jaxint8._models.host import Host
from jaxint8._models.record import Record, Row
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.rotation import asks_for_rotation
from jaxint8._ops.product import unbundled
from jaxint8._ops.weights import format_of, is_integer


def _visible_remedies(smoothing: Array | None) -> tuple[str, ...]:
    if smoothing is None:
        return ()
    return ("smoothing", "rotation") if asks_for_rotation(smoothing) else ("smoothing",)


def frozen_rows(host: Host, spec: LayerSpec, rows: int | None = None) -> list[Row]:
    """Returns the report's rows for a layer that was quantized earlier.

    `rows` is how many rows go through it in an average batch, if that is known.
    """
    products = from_state(spec, host.frozen_state(spec))
    described = []
    for name, shape, product in zip(spec.kind.inputs, spec.shapes, products, strict=True):
        mode = "dynamic" if product.input_range is None else "static"
        described.append(
            Row(
                name=spec.name,
                input=name,
                kind=spec.kind.name,
                mode=mode if is_integer(product.weights) else "float",
                weights=format_of(product.weights).name,
                weight_count=math.prod((*spec.stack, *shape)),
                remedies=_visible_remedies(unbundled(product).smoothing),
                bytes=size_of(product),
                multiply_adds=None if rows is None else rows * math.prod(shape),
                product_shape=None if spec.only_looked_up else (rows or 1, *shape),
                reason="it was quantized earlier",
            )
        )
    return described


def record_of_parts(host: Host) -> Record:
    """Builds a record for a model made of quantized parts, which was never measured as a whole."""
    rows = tuple(row for spec in host.frozen for row in frozen_rows(host, spec))
    quantized = [row for row in rows if row.mode != "float"]
    replaced = 4 * sum(row.weight_count or 0 for row in quantized)
    size = size_of(host.variables)
    float_bytes = size - sum(row.bytes for row in quantized) + replaced
    return Record(
        # Without the other layers, the bits for each weight would mislead.
        layers=tuple(dataclasses.replace(row, weight_count=None) for row in rows),
        int8_share=replaced / float_bytes,
        float_bytes=float_bytes,
        bytes=size,
        output_error=np.nan,
        caveats=(
            "Only parts of this model were quantized. Its error was not measured, and its share "
            "in INT8 is estimated from the weights. Pass it to jaxint8.quantize for both.",
        ),
    )
