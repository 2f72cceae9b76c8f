"""The INT8 format: a byte for each weight. A lane holds four of a column's, in stored order."""

import numpy as np

from jaxint8._numerics.arrays import Array, pad_axis, round_up
from jaxint8._numerics.formats.integer import IntegerFormat, as_lanes, as_panels
from jaxint8._numerics.formats.interface import Tensors, TensorType
from jaxint8._numerics.headroom import quantize_columns
from jaxint8._numerics.layout import DEPTHWISE, Layout


class Int8(IntegerFormat):
    name, bits, dtype, main_tensor = "int8", 8, np.dtype(np.int8), "values"
    magic = 0x3138494A  # "JI81"

    def tensor_types(self, depth: int, columns: int) -> dict[str, TensorType]:
        return {
            "values": TensorType(np.int8, (depth, columns)),
            "scales": TensorType(np.float32, (columns,)),
        }

    def quantize(self, kernel: Array, headroom: bool = True) -> Tensors:
        values, scales = quantize_columns(kernel, headroom)
        return {"values": values, "scales": scales}

    def values(self, tensors: Tensors, depth: int) -> Array:
        return tensors["values"]

    def column_bytes(self, layout: Layout) -> int:
        if layout.panel_width == DEPTHWISE:
            return layout.depth
        return round_up(layout.depth, max(layout.panel_width, 8))

    def _panels(self, tensors: Tensors, layout: Layout) -> tuple[Array, Array]:
        values, depth = tensors["values"], self.column_bytes(layout)
        if layout.panel_width == DEPTHWISE:
            return values, values
        eights = pad_axis(values, 0, depth).view(np.uint8).reshape(depth // 8, 2, 2, 2, -1)
        return as_panels(as_lanes(eights.swapaxes(1, 2)).reshape(depth // 4, -1), layout), values

    def _decoded(self, columns: Array, layout: Layout) -> Array:
        return columns

    def unpack(self, packed: Array, layout: Layout) -> Tensors:
        scales = self.scales_and_sums(packed, layout)[0]
        return {"values": self.packed_values(packed, layout), "scales": scales}
