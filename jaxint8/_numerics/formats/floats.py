"""Weights that stay in float32, packed as `[panels, K, 64]`."""

import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._numerics.formats.interface import Tensors, TensorType, WeightFormat
from jaxint8._numerics.layout import COLUMN_PADDING, Layout, from_stored_columns, to_stored_columns


class Float(WeightFormat):
    name, bits, dtype, main_tensor = "float", 32, np.dtype(np.float32), "kernel"

    def tensor_types(self, depth: int, columns: int) -> dict[str, TensorType]:
        return {"kernel": TensorType(np.float32, (depth, columns))}

    def quantize(self, kernel: Array, headroom: bool = True) -> Tensors:
        return {"kernel": kernel}

    def matrix(self, tensors: Tensors, depth: int) -> Array:
        return tensors["kernel"]

    def packed_shape(self, layout: Layout) -> tuple[int, ...]:
        return layout.stored_columns // COLUMN_PADDING, layout.depth, COLUMN_PADDING

    def pack(self, tensors: Tensors, layout: Layout) -> Array:
        columns = to_stored_columns(tensors["kernel"], layout)
        return columns.reshape(layout.depth, -1, COLUMN_PADDING).swapaxes(0, 1)

    def unpack(self, packed: Array, layout: Layout) -> Tensors:
        columns = packed.swapaxes(0, 1).reshape(layout.depth, -1)
        return {"kernel": from_stored_columns(columns, layout)}
