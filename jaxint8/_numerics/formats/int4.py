"""The INT4 format: group-wise 4-bit weights with two levels of scales, 4.25 bits in all.

Each group of 32 inputs of a column has an integer step from 1 to 16 and a zero point from 0 to 15,
which share a byte. A weight's int8 value is `(code - zero point) * step`, and each column has a
float scale. So the matrix is an int8 matrix too, and its products are as exact.

A panel is a run of blocks of four groups. A block is a row with the groups' bytes, and then four
rows for each group. In such a row, the low nibbles are one row of an int8 panel and the high
nibbles are the next. The last block holds only the groups that exist.
"""

from typing import NamedTuple

import numpy as np

from jaxint8._numerics.arrays import Array, namespace, pad_axis, round_up
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.formats.integer import IntegerFormat, as_lanes, as_panels
from jaxint8._numerics.formats.interface import Tensors, TensorType
from jaxint8._numerics.layout import Layout, from_stored_columns, swap_depth_order

GROUP = 32
TOP_CODE, LARGEST_STEP = 15, 16
_BLOCK_GROUPS, _GROUP_ROWS = 4, GROUP // 8
_BLOCK_ROWS = 1 + _BLOCK_GROUPS * _GROUP_ROWS
# The largest weight of a column, in units of its scale. Up to 120, any group's range fits the
# largest step, and any weight is within half a step of a level that fits int8. A whole number would
# lie halfway between two levels, where traced and eager rounding can differ.
_LARGEST_VALUE = 119.7


def groups_in(depth: int) -> int:
    return round_up(depth, GROUP) // GROUP


def by_group(matrix: Array) -> Array:
    """Reshapes `[K, N]` to `[groups, GROUP, N]`, padding with zeros."""
    return pad_axis(matrix, 0, round_up(len(matrix), GROUP)).reshape(-1, GROUP, matrix.shape[1])


def column_scales(kernel: Array) -> Array:
    xp = namespace(kernel)
    scales = xp.abs(kernel).max(0) * np.float32(1 / _LARGEST_VALUE)
    return xp.where(scales < 1e-36, np.float32(1), scales)


class Grid(NamedTuple):
    """Each group's step and zero point, as `[groups, N]` whole numbers of any dtype."""

    steps: Array
    zero_points: Array

    @classmethod
    def of_bytes(cls, groups: Array) -> "Grid":
        return cls((groups & 15) + 1, groups >> 4)

    def as_bytes(self) -> Array:
        return self.zero_points.astype(np.uint8) << 4 | (self.steps.astype(np.uint8) - 1)

    def code_bounds(self) -> tuple[Array, Array]:
        """Returns the lowest and the highest code whose value fits int8, as float32."""
        xp = namespace(*self)
        steps, zero_points = (own.astype(np.float32) for own in self)
        lowest, highest = zero_points - 128 // steps, zero_points + 127 // steps
        return xp.maximum(lowest, 0), xp.minimum(highest, TOP_CODE)

    def values(self, codes: Array) -> Array:
        """Decodes uint8 `[groups, GROUP, N]` codes to int8 values."""
        steps, zero_points = (own.astype(np.int8)[:, None] for own in self)
        return (codes.view(np.int8) - zero_points) * steps


def as_tensors(codes: Array, grid: Grid, scales: Array) -> Tensors:
    """Builds the format's tensors from `[K, N]` codes within the grid's `code_bounds`."""
    codes = pad_axis(codes.astype(np.uint8), 0, round_up(len(codes), 2))
    return {"nibbles": codes[1::2] << 4 | codes[::2], "groups": grid.as_bytes(), "scales": scales}


def _codes(tensors: Tensors, depth: int) -> tuple[Array, Grid]:
    """Returns `[groups, GROUP, N]` codes and their grid. Codes past K are the zero point."""
    nibbles, grid = tensors["nibbles"], Grid.of_bytes(tensors["groups"])
    xp, columns = namespace(nibbles, *grid), nibbles.shape[1]
    codes = xp.stack([nibbles & 15, nibbles >> 4], 1).reshape(-1, columns)[:depth]
    if missing := -depth % GROUP:
        codes = xp.concatenate([codes, xp.broadcast_to(grid.zero_points[-1], (missing, columns))])
    return codes.reshape(-1, GROUP, columns), grid


def _parts(columns: Array, layout: Layout) -> tuple[Array, Array]:
    """Splits `[N, column_bytes]` into `[N, groups, GROUP]` codes, as stored, and group bytes."""
    count, groups = columns.shape[0], groups_in(layout.depth)
    blocks = round_up(groups, _BLOCK_GROUPS) // _BLOCK_GROUPS
    rows = pad_axis(columns, 1, blocks * _BLOCK_ROWS * 4).reshape(count, blocks, _BLOCK_ROWS, 4)
    nibbles = rows[:, :, 1:].reshape(count, blocks * _BLOCK_GROUPS, _GROUP_ROWS, 4)[:, :groups]
    codes = namespace(columns).stack([nibbles & 15, nibbles >> 4], 3)
    group_bytes = rows[:, :, 0].reshape(count, blocks * _BLOCK_GROUPS)[:, :groups]
    return codes.reshape(count, groups, GROUP), group_bytes


class Int4(IntegerFormat):
    name, bits, dtype, main_tensor = "int4", 4, np.dtype(np.uint8), "nibbles"
    magic = 0x3134494A  # "JI41"
    last_fields = (GROUP,)

    def serves(self, gates: int, filters: Filters | None) -> bool:
        return gates == 1 and not filters

    def tensor_types(self, depth: int, columns: int) -> dict[str, TensorType]:
        return {
            "nibbles": TensorType(np.uint8, (round_up(depth, 2) // 2, columns)),
            "groups": TensorType(np.uint8, (groups_in(depth), columns)),
            "scales": TensorType(np.float32, (columns,)),
        }

    def quantize(self, kernel: Array, headroom: bool = True) -> Tensors:
        """Rounds each weight by at most half of its group's step. Nibbles need no headroom."""
        xp, scales = namespace(kernel), column_scales(kernel)
        groups = by_group(kernel / scales[None])
        lows, highs = xp.minimum(groups.min(1), 0), xp.maximum(groups.max(1), 0)
        steps = xp.clip(xp.ceil((highs - lows) / TOP_CODE), 1, LARGEST_STEP)
        grid = Grid(steps, xp.round(-lows / steps))
        codes = xp.round(groups / steps[:, None]) + grid.zero_points[:, None]
        codes = xp.clip(codes, *(bound[:, None] for bound in grid.code_bounds()))
        return as_tensors(codes.reshape(-1, kernel.shape[1])[: len(kernel)], grid, scales)

    def values(self, tensors: Tensors, depth: int) -> Array:
        codes, grid = _codes(tensors, depth)
        return grid.values(codes).reshape(-1, codes.shape[2])[:depth]

    def flaw(self, tensors: Tensors, depth: int) -> str | None:
        if depth % 2 and (tensors["nibbles"][-1] >> 4).any():
            return "the nibbles past its last row must be 0"
        codes, grid = _codes(tensors, depth)
        lowest, highest = grid.code_bounds()
        if (codes.min(1) < lowest).any() or (codes.max(1) > highest).any():
            return "each (nibble - zero point) * step must fit int8"
        return None

    def column_bytes(self, layout: Layout) -> int:
        groups = groups_in(layout.depth)
        return round_up(groups, _BLOCK_GROUPS) + groups * GROUP // 2

    def _panels(self, tensors: Tensors, layout: Layout) -> tuple[Array, Array]:
        codes, grid = _codes(tensors, layout.depth)
        groups, _, columns = codes.shape
        eights, blocks = codes.reshape(-1, 2, 2, 2, columns), -(-groups // _BLOCK_GROUPS)
        nibbles = as_lanes(eights[:, :, 1] << 4 | eights[:, :, 0])
        nibbles = pad_axis(nibbles, 0, blocks * (_BLOCK_ROWS - 1)).reshape(blocks, -1, columns)
        first = pad_axis(tensors["groups"], 0, blocks * _BLOCK_GROUPS)
        first = as_lanes(first.reshape(blocks, 1, 2, 2, columns))
        rows = namespace(codes).concatenate([first, nibbles], 1).reshape(-1, columns)
        panels = as_panels(rows[: self.column_bytes(layout) // 4], layout)
        return panels, grid.values(codes).reshape(-1, columns)

    def _decoded(self, columns: Array, layout: Layout) -> Array:
        codes, group_bytes = _parts(columns, layout)
        steps, zero_points = (own.view(np.int8)[..., None] for own in Grid.of_bytes(group_bytes))
        values = (codes.view(np.int8) - zero_points) * steps
        return values.reshape(columns.shape[0], codes.shape[1] * GROUP)

    def unpack(self, packed: Array, layout: Layout) -> Tensors:
        codes, group_bytes = _parts(self._columns(packed, layout), layout)
        codes = swap_depth_order(codes.reshape(len(codes), -1), codes.shape[1] * GROUP)
        return as_tensors(
            from_stored_columns(codes[:, : layout.depth].T, layout),
            Grid.of_bytes(from_stored_columns(group_bytes.T, layout)),
            self.scales_and_sums(packed, layout)[0],
        )
