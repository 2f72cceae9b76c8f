"""The packed form of weights. xla_ffi/gemm/weights.h describes and reads it.

INT8 weights are one `[rows, 4 * panel_width]` array, so its shape names its layout, and a jitted
call pays for one argument. For the same reason a smoothing, a bias and a usual range may be
bundled at its end. Float weights are `[panels, K, 64]`.
"""

import concurrent.futures
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array, ArrayT, namespace, pad_axis, round_up
from jaxint8._numerics.headroom import GROUP
from jaxint8._runtime.threads import own_threads

PANEL_WIDTHS = (1, 8, 16, 64)
DEPTHWISE = 4  # In place of a panel's width: one `[K, N]` panel, with N padded to 16.
MOST_DEPTH = 65536  # 255 * 128 * depth must fit int32.
_MAGIC = 0x3138494A
_HEADER_BYTES = 256
_STAMP_AT = 28
_COLUMN_PADDING = 64
_GATE_UNITS = 16
_COLUMNS_AT_ONCE = 1024
_WORTH_THREADS, _MOST_THREADS = 1 << 20, 4


class Layout(NamedTuple):
    """Of a `[depth, gates * units]` matrix."""

    depth: int
    units: int
    gates: int
    panel_width: int

    @property
    def stored_depth(self) -> int:
        if self.panel_width == DEPTHWISE:
            return self.depth
        return round_up(self.depth, max(self.panel_width, 8))

    @property
    def gate_columns(self) -> int:
        return self.units if self.gates == 1 else round_up(self.units, _GATE_UNITS) * self.gates

    @property
    def stored_columns(self) -> int:
        return round_up(self.gate_columns, 16 if self.panel_width == DEPTHWISE else _COLUMN_PADDING)

    @property
    def int8_bytes(self) -> int:
        return _HEADER_BYTES + self.stored_columns * (self.stored_depth + 8)

    @property
    def int8_shape(self) -> tuple[int, int]:
        return self.int8_bytes // (4 * self.panel_width), 4 * self.panel_width

    @property
    def float_shape(self) -> tuple[int, int, int]:
        return self.stored_columns // _COLUMN_PADDING, self.depth, _COLUMN_PADDING


def _to_stored_columns(matrix: Array, layout: Layout) -> Array:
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


def swap_depth_order(rows: ArrayT, layout: Layout) -> ArrayT:
    """Between natural and stored order along the last axis. It is its own inverse."""
    lead = rows.shape[:-1]
    eights = pad_axis(rows, -1, layout.stored_depth).reshape(
        *lead, layout.stored_depth // 8, 2, 2, 2
    )
    return eights.swapaxes(-2, -3).reshape(*lead, layout.stored_depth)


def _sums_by_sign(values: Array) -> tuple[Array, Array]:
    """The sizes of the positive and of the negative total in each aligned group of rows."""
    groups = pad_axis(values, 0, round_up(len(values), GROUP)).reshape(-1, GROUP, values.shape[1])
    positive = (groups & ~(groups >> 7)).sum(1, dtype=np.int16)
    return positive, positive - groups.sum(1, dtype=np.int16)


def _to_panels(matrix: Array, layout: Layout) -> Array:
    """Four rows in stored order become one of words, as moving single bytes is far slower."""
    eights = pad_axis(matrix, 0, layout.stored_depth).view(np.uint8)
    eights = eights.reshape(layout.stored_depth // 8, 2, 2, 2, -1)
    pairs = eights[:, :, :, 1].astype(np.uint16) << 8 | eights[:, :, :, 0].astype(np.uint16)
    quads = pairs[:, 1].astype(np.uint32) << 16 | pairs[:, 0].astype(np.uint32)
    return quads.reshape(layout.stored_depth // 4, -1, layout.panel_width).swapaxes(0, 1)


def pack_int8(values: Array, scales: Array, layout: Layout) -> Array:
    xp = namespace(values, scales)
    stored, is_depthwise = _to_stored_columns(values, layout), layout.panel_width == DEPTHWISE
    # In NumPy, the temporaries of a few columns at a time stay in cache.
    width = _COLUMNS_AT_ONCE if xp is np and not is_depthwise else layout.stored_columns

    def pack(first: int) -> tuple[Array, Array, Array]:
        block = stored[:, first : first + width]
        by_group = _sums_by_sign(block)
        by_column = [own.sum(0, dtype=np.int32) for own in by_group]
        largest = (xp.maximum(a.max(), b.max()).astype(np.int32) for a, b in (by_group, by_column))
        panels = block if is_depthwise else _to_panels(block, layout).ravel()
        return panels, by_column[0] - by_column[1], xp.stack(list(largest))

    firsts = range(0, layout.stored_columns, width)
    if len(firsts) > 1 and stored.size >= _WORTH_THREADS:
        with concurrent.futures.ThreadPoolExecutor(min(own_threads(), _MOST_THREADS)) as pool:
            blocks = list(pool.map(pack, firsts))
    else:
        blocks = list(map(pack, firsts))
    panels, sums, bounds = zip(*blocks, strict=True)
    header = xp.concatenate([xp.asarray([_MAGIC, *layout], np.int32), xp.stack(bounds).max(0)])
    header, scales = pad_axis(header, 0, _HEADER_BYTES // 4), _to_stored_columns(scales, layout)
    sections = header, *panels, scales, *sums
    return xp.concatenate([s.ravel().view(np.int8) for s in sections]).reshape(layout.int8_shape)


def stored_columns(packed: ArrayT, layout: Layout) -> ArrayT:
    """The int8 values as `[stored columns, stored depth]`."""
    panels = packed.ravel()[_HEADER_BYTES:][: layout.stored_columns * layout.stored_depth]
    if layout.panel_width == DEPTHWISE:
        return panels.reshape(layout.depth, -1).T
    quads = panels.reshape(-1, layout.stored_depth // 4, layout.panel_width, 4)
    return quads.swapaxes(1, 2).reshape(layout.stored_columns, layout.stored_depth)


def _scales_at(layout: Layout) -> int:
    return layout.int8_bytes - 8 * layout.stored_columns


def scales_and_sums(packed: ArrayT, layout: Layout) -> tuple[ArrayT, ArrayT]:
    scales, sums = packed.ravel()[_scales_at(layout) : layout.int8_bytes].reshape(2, -1)
    return (
        from_stored_columns(scales.view(np.float32), layout),
        from_stored_columns(sums.view(np.int32), layout),
    )


def profile_key(packed: np.ndarray, layout: Layout) -> bytes:
    """As `ProfileKey` in xla_ffi/gemm/weights.h."""
    first = _scales_at(layout) if packed.dtype == np.int8 else 0
    return packed.ravel()[first:][:64].tobytes()[:64]


def unpack_int8(packed: ArrayT, layout: Layout) -> tuple[ArrayT, ArrayT]:
    columns = stored_columns(packed, layout)
    if layout.panel_width != DEPTHWISE:
        columns = swap_depth_order(columns, layout)[:, : layout.depth]
    return from_stored_columns(columns.T, layout), scales_and_sums(packed, layout)[0]


def header_matches(packed: Array, layout: Layout) -> Array:
    # From scalars: custom_vmap fails on an array constant inside a mapped cond.
    expected = namespace(packed).stack([np.int32(field) for field in (_MAGIC, *layout)])
    return (packed.ravel()[: 4 * len(expected)].view(np.int32) == expected).all()


def stamp_of(packed: Array) -> Array:
    """One byte of the header, for each slice of a stack. 0 unless `stamped` set it."""
    return packed[..., _STAMP_AT // packed.shape[-1], _STAMP_AT % packed.shape[-1]]


def with_stamp(packed: Array, stamp: Array) -> jax.Array:
    return jnp.asarray(packed).at[divmod(_STAMP_AT, packed.shape[-1])].set(stamp.astype(np.int8))


def _bundle_bytes(layout: Layout, channels: int) -> dict[str, int]:
    """In their order. No two sets have the same total, so an array's size tells which it has."""
    smoothing, bias = round_up(8 * channels, _HEADER_BYTES), 4 * layout.stored_columns
    smoothing += _HEADER_BYTES * (smoothing == bias)
    usual, taken = _HEADER_BYTES, (smoothing, bias, smoothing + bias, abs(smoothing - bias))
    while usual in taken:
        usual += _HEADER_BYTES
    return {"smoothing": smoothing, "bias": bias, "usual_range": usual}


def stamped(
    packed: Array, layout: Layout, channels: int, stamp: int, bundle: Mapping[str, Array]
) -> np.ndarray:
    """A copy, with these arrays bundled. A smoothing has entries for so many `channels`."""
    sections = [np.asarray(packed).ravel()[: layout.int8_bytes]]
    for name, size in _bundle_bytes(layout, channels).items():
        if name in bundle:
            sections.append(pad_axis(np.ravel(bundle[name]).view(np.int8), 0, size))
    flat = np.concatenate(sections)
    flat[_STAMP_AT] = stamp
    return flat.reshape(-1, packed.shape[-1])


def bundled_names(shape: tuple[int, ...], layout: Layout, channels: int) -> tuple[str, ...] | None:
    """Of a packed array of this shape, which may be a stack's. None if no bundle has its size."""
    bundles: dict[int, tuple[str, ...]] = {0: ()}
    for name, size in _bundle_bytes(layout, channels).items():
        bundles |= {total + size: (*names, name) for total, names in bundles.items()}
    return bundles.get(shape[-2] * shape[-1] - layout.int8_bytes)


def read_bundle(packed: Array, layout: Layout, channels: int) -> dict[str, Array]:
    found, stack, row = {}, packed.shape[:-2], layout.int8_shape[0]
    shapes = {"smoothing": (2, channels), "bias": (layout.units,), "usual_range": (4,)}
    for name in bundled_names(packed.shape, layout, channels) or ():
        shape, rows = shapes[name], _bundle_bytes(layout, channels)[name] // packed.shape[-1]
        floats = packed[..., row : row + rows, :].reshape(*stack, -1).view(np.float32)
        found[name], row = floats[..., : np.prod(shape)].reshape(*stack, *shape), row + rows
    return found


def pack_float(kernel: Array, layout: Layout) -> Array:
    columns = _to_stored_columns(kernel, layout)
    return columns.reshape(layout.depth, -1, _COLUMN_PADDING).swapaxes(0, 1)


def unpack_float(packed: Array, layout: Layout) -> Array:
    return from_stored_columns(packed.swapaxes(0, 1).reshape(layout.depth, -1), layout)


def take_columns(packed: Array, layout: Layout, ids: Array) -> Array:
    """Float32 columns `[len(ids), depth]`, indexed as `jnp.take` does, unpacking nothing else."""
    taken_scales = jnp.take(scales_and_sums(packed, layout)[0], ids)[:, None]  # NaN out of range.
    ids = jnp.clip(jnp.where(ids < 0, ids + layout.units, ids), 0, layout.units - 1)
    width, quads = layout.panel_width, layout.stored_depth // 4
    first_rows = _HEADER_BYTES // (4 * width) + ids // width * quads
    stored = jax.vmap(lambda *start: jax.lax.dynamic_slice(packed, start, (quads, 4)))(
        first_rows, ids % width * 4
    )
    values = swap_depth_order(stored.reshape(ids.shape[0], layout.stored_depth), layout)
    return values[:, : layout.depth].astype(np.float32) * taken_scales
