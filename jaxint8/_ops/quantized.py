"""Quantized activations."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics import activations
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._ops import checks


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "scale", "zero_point"],
    meta_fields=[],
    drop_fields=["_source"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Quantized activations: a pytree that represents `scale * (values - zero_point)`.

    Attributes:
        values: uint8 or int8 `[..., K]`.
        scale: float32 `[..., 1]`. NaN for a row that held a NaN or an infinity.
        zero_point: int32 `[..., 1]`.
    """

    values: Array
    scale: Array | float
    zero_point: Array | int
    # The traced floats that this was made from, which receive the straight-through gradient.
    _source: Array | None = dataclasses.field(default=None, repr=False)


def codes_of(x: Quantized) -> activations.Codes[jax.Array]:
    """Checks the fields of `x`, and broadcasts its scale and zero point to one for each row."""
    values = checks.as_array("values", x.values)
    if values.dtype not in (np.uint8, np.int8):
        raise TypeError(f"Quantized values must be uint8 or int8, but are {values.dtype}.")
    scale, zero_point = (
        checks.as_array("scale", x.scale),
        checks.as_array("zero_point", x.zero_point),
    )
    if not jnp.issubdtype(zero_point.dtype, jnp.integer):
        raise TypeError(f"The zero_point must be integers, but is {zero_point.dtype}.")
    shape = (*values.shape[:-1], 1)
    for name, field in (("scale", scale), ("zero_point", zero_point)):
        sizes = zip(reversed(field.shape), reversed(shape), strict=False)
        if field.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"The {name} must be one number or one for each row, {shape}, but has shape "
                f"{field.shape}."
            )
    return activations.Codes(
        jnp.asarray(values),
        jnp.broadcast_to(jnp.asarray(scale, np.float32), shape),
        jnp.broadcast_to(jnp.asarray(zero_point, np.int32), shape),
    )


def straight_through(rounded: Array, source: Array, step: Array) -> jax.Array:
    """Returns `rounded`, with the gradient of `source` wherever that was not clipped."""
    rounded = jax.lax.stop_gradient(rounded)
    kept = jnp.abs(jax.lax.stop_gradient(source) - rounded) <= step
    return jnp.add(rounded, jnp.where(kept, source - jax.lax.stop_gradient(source), 0))


_CONVERTERS = {"uint8": jax.jit(activations.to_uint8), "int8": jax.jit(activations.to_int8)}


def quantize(x: Any, input_range: Any = None, *, dtype: Any = "auto") -> Quantized:
    """Quantizes `[..., K]` floats. Input that is already quantized passes through.

    Args:
        x: The floats.
        input_range: A static `(low, high)`, which may be traced. None quantizes dynamically,
            with a range for each row (per token).
        dtype: "int8" is symmetric, and "uint8" has a zero point. "auto" gives int8 for a known
            range with negatives and otherwise uint8, which also holds any range found at run time.

    >>> quantize(np.array([0.0, 1.0, 2.55]), (0, 2.55)).values
    Array([  0, 100, 255], dtype=uint8)
    """
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in ("auto", *_CONVERTERS):
        raise ValueError(f"dtype must be 'auto', 'int8' or 'uint8', but is {dtype!r}.")
    bounds = checks.value_range("input_range", input_range)
    if isinstance(x, Quantized):
        return x
    x = checks.as_array("x", x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., K] with K > 0, but has {x.shape}.")
    if x.dtype in (np.uint8, np.int8):
        return Quantized(*codes_of(Quantized(x, 1, 0)))
    x = jnp.asarray(checks.float_array("x", x), np.float32)
    if name == "auto":
        name = "int8" if isinstance(bounds, np.ndarray) and bounds[0] < 0 else "uint8"
    values, scale, zero_point = _CONVERTERS[name](*jax.lax.stop_gradient((x, bounds)))
    return Quantized(values, scale, zero_point, _source=x if is_traced(x) else None)


def dequantize(x: Quantized) -> jax.Array:
    """Converts the result of `ops.quantize` back to float32."""
    if not isinstance(x, Quantized):
        raise TypeError(f"x must come from ops.quantize, but is {type(x).__name__}.")
    codes = codes_of(x)
    floats = activations.to_float(codes)
    return floats if x._source is None else straight_through(floats, x._source, codes.scale)
