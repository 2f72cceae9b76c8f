"""The order of a packed matrix's rows and columns, which every weight format shares."""

from typing import NamedTuple

from jaxint8._numerics.arrays import Array, ArrayT, pad_axis, round_up

PANEL_WIDTHS = (1, 8, 16, 64)
DEPTHWISE = 4  # This panel width means one `[K, N]` panel, with N padded to 16.
MOST_DEPTH = 65536  # 255 * 128 * depth must fit int32.
COLUMN_PADDING = 64
_GATE_UNITS = 16


class Layout(NamedTuple):
    """How a `[depth, gates * units]` matrix is padded and cut into panels."""

    depth: int
    units: int
    gates: int
    panel_width: int

    @property
    def gate_columns(self) -> int:
        return self.units if self.gates == 1 else round_up(self.units, _GATE_UNITS) * self.gates

    @property
    def stored_columns(self) -> int:
        return round_up(self.gate_columns, 16 if self.panel_width == DEPTHWISE else COLUMN_PADDING)


def to_stored_columns(matrix: Array, layout: Layout) -> Array:
    """Puts the gates of each 16 units side by side, along the last axis, and pads it."""
    lead = matrix.shape[:-1]
    if layout.gates > 1:
        by_gate = matrix.reshape(*lead, layout.gates, layout.units)
        by_gate = pad_axis(by_gate, -1, layout.gate_columns // layout.gates)
        groups = by_gate.reshape(*lead, layout.gates, -1, _GATE_UNITS)
        matrix = groups.swapaxes(-2, -3).reshape(*lead, layout.gate_columns)
    return pad_axis(matrix, -1, layout.stored_columns)


def from_stored_columns(matrix: ArrayT, layout: Layout) -> ArrayT:
    lead = matrix.shape[:-1]
    matrix = matrix[..., : layout.gate_columns]
    if layout.gates == 1:
        return matrix
    padded = layout.gate_columns // layout.gates
    groups = matrix.reshape(*lead, padded // _GATE_UNITS, layout.gates, _GATE_UNITS)
    by_gate = groups.swapaxes(-2, -3).reshape(*lead, layout.gates, padded)
    return by_gate[..., : layout.units].reshape(*lead, layout.gates * layout.units)


def swap_depth_order(rows: ArrayT, stored_depth: int) -> ArrayT:
    """Pads the last axis and swaps it between natural and stored order, in either direction."""
    lead = rows.shape[:-1]
    eights = pad_axis(rows, -1, stored_depth).reshape(*lead, stored_depth // 8, 2, 2, 2)
    return eights.swapaxes(-2, -3).reshape(*lead, stored_depth)
