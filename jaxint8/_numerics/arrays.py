"""Lets one formula serve traced arrays and host arrays."""

from typing import Any, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
# For a function that returns NumPy arrays for NumPy arguments, and JAX arrays for JAX ones.
ArrayT = TypeVar("ArrayT", jax.Array, np.ndarray, Array)


class Typed(Protocol):
    """Anything that has a dtype, such as an array or a `ShapeDtypeStruct`."""

    @property
    def dtype(self) -> np.dtype: ...


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def namespace(*arrays: Array) -> Any:
    """Returns `np` if all the arrays are NumPy's, which avoids compiling, and otherwise `jnp`."""
    return np if all(isinstance(a, np.ndarray | np.generic) for a in arrays) else jnp


def is_float(array: Typed) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pad_axis(array: ArrayT, axis: int, size: int) -> ArrayT:
    """Pads one axis with zeros, up to `size`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return namespace(array).pad(array, widths) if size != array.shape[axis] else array
