"""Reads and writes the stamp in packed weights' header, and the arrays bundled at their end."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array, pad_axis, round_up
from jaxint8._numerics.formats.integer import HEADER_BYTES, IntegerFormat
from jaxint8._numerics.layout import Layout

_STAMP_AT = 28


def stamp_of(packed: Array) -> Array:
    """Returns the header's stamp byte for each slice of a stack, which is 0 if never stamped."""
    return packed[..., _STAMP_AT // packed.shape[-1], _STAMP_AT % packed.shape[-1]].astype(np.int8)


def with_stamp(packed: Array, stamp: Array) -> jax.Array:
    place = divmod(_STAMP_AT, packed.shape[-1])
    return jnp.asarray(packed).at[place].set(stamp.astype(packed.dtype))


class Bundles(NamedTuple):
    """The arrays that may be appended to one packed matrix, whose smoothing has `channels`."""

    format: IntegerFormat
    layout: Layout
    channels: int

    def _sizes(self) -> dict[str, int]:
        """Returns the bytes that each array takes, in stored order.

        No two sets have the same total, so a packed array's size tells which it has.
        """
        smoothing, bias = round_up(8 * self.channels, HEADER_BYTES), 4 * self.layout.stored_columns
        smoothing += HEADER_BYTES * (smoothing == bias)
        usual, taken = HEADER_BYTES, (smoothing, bias, smoothing + bias, abs(smoothing - bias))
        while usual in taken:
            usual += HEADER_BYTES
        return {"smoothing": smoothing, "bias": bias, "usual_range": usual}

    def stamped(self, packed: Array, stamp: int, bundle: Mapping[str, Array]) -> np.ndarray:
        """Returns a copy of the packed weights, with this stamp and these arrays bundled."""
        sections = [np.asarray(packed).ravel()[: self.format.packed_bytes(self.layout)]]
        for name, size in self._sizes().items():
            if name in bundle:
                sections.append(pad_axis(np.ravel(bundle[name]).view(packed.dtype), 0, size))
        flat = np.concatenate(sections)
        flat[_STAMP_AT] = stamp
        return flat.reshape(-1, packed.shape[-1])

    def names(self, shape: tuple[int, ...]) -> tuple[str, ...]:
        """Returns the names bundled in a packed array or stack of this shape, if any fit it."""
        bundles: dict[int, tuple[str, ...]] = {0: ()}
        for name, size in self._sizes().items():
            bundles |= {total + size: (*names, name) for total, names in bundles.items()}
        return bundles.get(shape[-2] * shape[-1] - self.format.packed_bytes(self.layout), ())

    def read(self, packed: Array) -> dict[str, Array]:
        found, stack, row = {}, packed.shape[:-2], self.format.packed_shape(self.layout)[0]
        shapes = {
            "smoothing": (2, self.channels),
            "bias": (self.layout.units,),
            "usual_range": (4,),
        }
        for name in self.names(packed.shape):
            shape, rows = shapes[name], self._sizes()[name] // packed.shape[-1]
            floats = packed[..., row : row + rows, :].reshape(*stack, -1).view(np.float32)
            found[name], row = floats[..., : np.prod(shape)].reshape(*stack, *shape), row + rows
        return found
