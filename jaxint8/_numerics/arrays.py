"""Lets one formula serve traced arrays and host arrays."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# A NumPy array or a JAX array.
Array: TypeAlias = Any


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def namespace(*arrays: Array) -> Any:
    """NumPy if all the arrays are NumPy's: it needs no compilation for each new shape."""
    return np if all(isinstance(a, np.ndarray | np.generic) for a in arrays) else jnp


def is_float(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pad_axis(array: Array, axis: int, size: int) -> Array:
    """Pads one axis with zeros, up to `size`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return namespace(array).pad(array, widths) if size != array.shape[axis] else array
