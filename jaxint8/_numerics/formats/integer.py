"""The base of the integer formats. xla_ffi/gemm/weights.h describes and reads their bytes.

Each stands for int8 values with a scale for each column, so sums are exact in all of them. Its
packed array is `[rows, 4 * panel_width]`: a header, the panels, the scales and the column sums. The
shape names the layout, and a jitted call pays for one argument. For the same reason a smoothing, a
bias and a checked static range may be bundled at the end. In a row of a panel, each column has a
lane of four bytes.
"""

import abc
import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array, namespace, pad_axis, round_up
from jaxint8._numerics.formats.interface import Tensors, WeightFormat
from jaxint8._numerics.headroom import GROUP
from jaxint8._numerics.layout import (
    DEPTHWISE,
    Layout,
    from_stored_columns,
    swap_depth_order,
    to_stored_columns,
)
from jaxint8._runtime.threads import own_threads

HEADER_BYTES = 256
_COLUMNS_AT_ONCE = 1024
_WORTH_THREADS, _MOST_THREADS = 1 << 20, 4


def as_lanes(fours: Array) -> Array:
    """Packs uint8 `[..., 2, 2, N]` into uint32 `[..., N]`, as moving single bytes is far slower."""
    pairs = fours[..., 1, :].astype(np.uint16) << 8 | fours[..., 0, :].astype(np.uint16)
    return pairs[..., 1, :].astype(np.uint32) << 16 | pairs[..., 0, :].astype(np.uint32)


def as_panels(lanes: Array, layout: Layout) -> Array:
    """Cuts uint32 `[rows, N]` lanes into `[panels, rows, panel_width]`."""
    return lanes.reshape(len(lanes), -1, layout.panel_width).swapaxes(0, 1)


def _sums_by_sign(values: Array) -> tuple[Array, Array]:
    """Returns the magnitudes of the positive and negative totals in each aligned group of rows."""
    groups = pad_axis(values, 0, round_up(len(values), GROUP)).reshape(-1, GROUP, values.shape[1])
    positive = (groups & ~(groups >> 7)).sum(1, dtype=np.int16)
    return positive, positive - groups.sum(1, dtype=np.int16)


class IntegerFormat(WeightFormat):
    """A format that stands for int8 values, with per-column scales in the tensor "scales".

    Attributes:
        magic: The header's first field.
        last_fields: The header's fields after the stamp.
    """

    magic: int
    last_fields: tuple[int, ...] = ()

    @abc.abstractmethod
    def values(self, tensors: Tensors, depth: int) -> Array:
        """Returns the int8 matrix that the tensors stand for."""

    @abc.abstractmethod
    def column_bytes(self, layout: Layout) -> int:
        """Returns the bytes that one column takes of its panel."""

    @abc.abstractmethod
    def _panels(self, tensors: Tensors, layout: Layout) -> tuple[Array, Array]:
        """Returns the panels of some stored columns, and their int8 values."""

    @abc.abstractmethod
    def _decoded(self, columns: Array, layout: Layout) -> Array:
        """Decodes some columns' `[N, column_bytes]` to their int8 values, in stored order."""

    def matrix(self, tensors: Tensors, depth: int) -> Array:
        return self.values(tensors, depth).astype(np.float32) * tensors["scales"][None]

    def packed_shape(self, layout: Layout) -> tuple[int, ...]:
        size = HEADER_BYTES + layout.stored_columns * (self.column_bytes(layout) + 8)
        return size // (4 * layout.panel_width), 4 * layout.panel_width

    def pack(self, tensors: Tensors, layout: Layout) -> Array:
        xp = namespace(*tensors.values())
        stored = {name: to_stored_columns(own, layout) for name, own in tensors.items()}
        # In NumPy, the temporaries of a few columns at a time stay in cache.
        in_blocks = xp is np and layout.panel_width != DEPTHWISE
        width = _COLUMNS_AT_ONCE if in_blocks else layout.stored_columns

        def pack(first: int) -> tuple[Array, Array, Array]:
            block = {name: own[..., first : first + width] for name, own in stored.items()}
            panels, values = self._panels(block, layout)
            by_group = _sums_by_sign(values)
            by_column = [own.sum(0, dtype=np.int32) for own in by_group]
            largest = [xp.maximum(a.max(), b.max()) for a, b in (by_group, by_column)]
            bounds = xp.stack([own.astype(np.int32) for own in largest])
            return panels.ravel(), by_column[0] - by_column[1], bounds

        firsts = range(0, layout.stored_columns, width)
        if len(firsts) > 1 and layout.depth * layout.stored_columns >= _WORTH_THREADS:
            with concurrent.futures.ThreadPoolExecutor(min(own_threads(), _MOST_THREADS)) as pool:
                blocks = list(pool.map(pack, firsts))
        else:
            blocks = list(map(pack, firsts))
        panels, sums, bounds = zip(*blocks, strict=True)
        first, last = (
            xp.asarray(fields, np.int32)
            for fields in ([self.magic, *layout], [0, *self.last_fields])
        )
        header = pad_axis(
            xp.concatenate([first, xp.stack(bounds).max(0), last]), 0, HEADER_BYTES // 4
        )
        sections = [
            own.ravel().view(self.dtype) for own in (header, *panels, stored["scales"], *sums)
        ]
        return xp.concatenate(sections).reshape(self.packed_shape(layout))

    def header_matches(self, packed: Array, layout: Layout) -> Array:
        # From scalars: custom_vmap fails on an array constant inside a mapped cond.
        expected = namespace(packed).stack([np.int32(field) for field in (self.magic, *layout)])
        return (packed.ravel()[: 4 * len(expected)].view(np.int32) == expected).all()

    def _columns(self, packed: Array, layout: Layout) -> Array:
        """Returns the bytes of the panels, as `[stored columns, column_bytes]`."""
        size = self.column_bytes(layout)
        panels = packed.ravel()[HEADER_BYTES:][: layout.stored_columns * size]
        if layout.panel_width == DEPTHWISE:
            return panels.reshape(size, -1).T
        lanes = panels.reshape(-1, size // 4, layout.panel_width, 4)
        return lanes.swapaxes(1, 2).reshape(layout.stored_columns, size)

    def stored_values(self, packed: Array, layout: Layout) -> Array:
        """Returns the int8 values as `[stored columns, stored depth]`."""
        return self._decoded(self._columns(packed, layout), layout)

    def packed_values(self, packed: Array, layout: Layout) -> Array:
        """Returns the int8 `[K, N]` matrix that a packed array holds."""
        columns = self.stored_values(packed, layout)
        if layout.panel_width != DEPTHWISE:
            columns = swap_depth_order(columns, columns.shape[1])[:, : layout.depth]
        return from_stored_columns(columns.T, layout)

    def _scales_at(self, layout: Layout) -> int:
        return self.packed_bytes(layout) - 8 * layout.stored_columns

    def scales_and_sums(self, packed: Array, layout: Layout) -> tuple[Array, Array]:
        both = packed.ravel()[self._scales_at(layout) : self.packed_bytes(layout)]
        scales, sums = both.reshape(2, -1)
        return (
            from_stored_columns(scales.view(np.float32), layout),
            from_stored_columns(sums.view(np.int32), layout),
        )

    def profile_key(self, packed: np.ndarray, layout: Layout) -> bytes:
        return packed.ravel()[self._scales_at(layout) :][:64].tobytes()

    def take_columns(self, packed: Array, layout: Layout, ids: Array) -> Array:
        """Returns float32 columns `[len(ids), K]` as `jnp.take` would, unpacking no others."""
        # An id out of range gives NaN.
        scales = jnp.take(self.scales_and_sums(packed, layout)[0], ids)
        ids = jnp.clip(jnp.where(ids < 0, ids + layout.units, ids), 0, layout.units - 1)
        width, rows = layout.panel_width, self.column_bytes(layout) // 4
        first_rows = HEADER_BYTES // (4 * width) + ids // width * rows
        lanes = jax.vmap(lambda *start: jax.lax.dynamic_slice(packed, start, (rows, 4)))(
            first_rows, ids % width * 4
        )
        stored = self._decoded(lanes.reshape(ids.shape[0], 4 * rows), layout)
        values = swap_depth_order(stored, stored.shape[1])[:, : layout.depth]
        return values.astype(np.float32) * scales[:, None]
