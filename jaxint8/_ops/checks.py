"""Argument checks that several operations share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array, is_float, is_traced


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, jax.Array | np.ndarray):
        return value
    try:
        return jnp.asarray(value)
    except OverflowError as error:
        raise ValueError(f"{name} holds a number that is too large for an array.") from error
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, but is {type(value).__name__}.") from error


def float_array(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    array = as_array(name, value)
    if not is_float(array):
        raise TypeError(f"{name} must be floating point, but is {array.dtype}. Cast it first.")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has {array.shape}.")
    return array


def float32(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Checks an optional float operand's shape, and returns it as float32."""
    return None if value is None else jnp.asarray(float_array(name, value, shape), np.float32)


def int32(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, but is {array.dtype}. Cast it first.")
    if array.shape != shape:
        raise ValueError(f"{name} must have the batch's shape {shape}, but has {array.shape}.")
    if not np.can_cast(array.dtype, np.int32):  # Wrapping around could make a wild index valid.
        least = max(jnp.iinfo(array.dtype).min, -(2**31))
        array = array.clip(array.dtype.type(least), array.dtype.type(2**31 - 1))
    return jnp.asarray(array, np.int32)


def value_range(name: str, value: Any) -> Array | None:
    """Checks a `(low, high)` pair and returns it as float32, in NumPy unless it is traced."""
    if value is None:
        return None
    traced = is_traced(*jax.tree.leaves(value))
    try:
        bounds = (jnp if traced else np).asarray(value, np.float32)
    except OverflowError as error:
        raise ValueError(f"{name} must be finite, but is too large for float32.") from error
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a (low, high) pair, but is {value!r}.") from error
    if bounds.shape != (2,):
        raise ValueError(f"{name} must be a (low, high) pair, but has shape {bounds.shape}.")
    if not traced and not (np.isfinite(bounds).all() and bounds[0] <= bounds[1]):
        raise ValueError(f"{name} must be finite with low <= high, but is {bounds.tolist()}.")
    return bounds


def result_dtype(x: Any) -> np.dtype:
    """Returns the dtype of `x` if that is half precision, and otherwise float32."""
    dtype = getattr(x, "dtype", np.float32)
    return np.dtype(dtype if dtype in (jnp.bfloat16, jnp.float16) else np.float32)
