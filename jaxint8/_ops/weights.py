"""Packed weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics import layout as layouts
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._numerics.headroom import quantize_columns
from jaxint8._numerics.layout import Layout
from jaxint8._ops import checks
from jaxint8._runtime.backend import panel_width


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["packed"],
    meta_fields=["shape", "gates"],
    drop_fields=["_source"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """A `[K, N]` matrix packed for this CPU: a pytree of one array, whose contents are private."""

    packed: Array
    shape: tuple[int, int]
    gates: int = 1
    # The traced kernel that this was made from, which receives the straight-through gradient.
    _source: Array | None = dataclasses.field(default=None, repr=False)


def is_int8(weights: Weights) -> bool:
    return bool(weights.packed.dtype == np.int8)


def layout_of(weights: Weights, name: str = "weights") -> Layout:
    """The layout that the packed array's shape names, checked against the matrix's shape."""
    if not isinstance(weights, Weights):
        raise TypeError(
            f"{name} must come from ops.quantize_weights or ops.pack, but is "
            f"{type(weights).__name__}."
        )
    packed, (depth, columns) = weights.packed, weights.shape
    layout = Layout(depth, columns // weights.gates, weights.gates, packed.shape[-1] // 4)
    if is_int8(weights):
        if layout.panel_width in layouts.PANEL_WIDTHS and packed.shape == layout.int8_shape:
            return layout
    elif packed.dtype == np.float32 and packed.shape == layout.float_shape:
        return layout
    raise ValueError(
        f"{name} hold {packed.dtype}{list(packed.shape)}, which is not a packed "
        f"{list(weights.shape)} matrix. Packed arrays must not be cast or reshaped, and stacked "
        "ones need jax.vmap or a scan."
    )


def _new_layout(name: str, matrix: Array, gates: int) -> Layout:
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must be a non-empty [K, N] matrix, but has shape {matrix.shape}.")
    depth, columns = matrix.shape
    if type(gates) is not int or gates not in (1, 3, 4) or columns % gates:
        raise ValueError(
            f"gates must be 1, 3 (GRU) or 4 (LSTM) and divide N = {columns}, but is {gates!r}."
        )
    return Layout(depth, columns // gates, gates, panel_width())


def _check_finite(name: str, array: Array) -> None:
    if not is_traced(array) and not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity. Check the checkpoint that it came from.")


def _as_float32(array: Array) -> Array:
    return array.astype(np.float32) if is_traced(array) else np.asarray(array, np.float32)


def _on_device(array: Array) -> jax.Array:
    # Concrete weights stay concrete inside a trace, so they are packed once and can be kept.
    with jax.ensure_compile_time_eval():
        return jnp.asarray(array)


def pack(values: Any, scales: Any, *, gates: int = 1) -> Weights:
    """Packs any int8 `[K, N]` values and their float32 `[N]` scales, exactly.

    Values without headroom take a slower exact route on CPUs without VNNI.
    """
    values = checks.as_array("values", values)
    if values.dtype != np.int8:
        raise TypeError(
            f"values must be int8, but is {values.dtype}. Use ops.quantize_weights for floats."
        )
    layout = _new_layout("values", values, gates)
    if layout.depth > layouts.MOST_DEPTH:
        raise ValueError(
            f"K = {layout.depth} could overflow int32: the limit is {layouts.MOST_DEPTH}. Split "
            "the product along K and add the parts."
        )
    scales = _as_float32(checks.float_array("scales", scales, values.shape[1:]))
    _check_finite("scales", scales)
    if is_traced(values, scales):
        packed = layouts.pack_int8(jnp.asarray(values), jnp.asarray(scales), layout)
    else:
        packed = _on_device(layouts.pack_int8(np.asarray(values), scales, layout))
    return Weights(packed, values.shape, gates)


def quantize_weights(kernel: Any, *, gates: int = 1) -> Weights:
    """Quantizes a float `[K, N]` kernel, with a scale for each column, and packs it.

    Call it once, outside `jit`. For `lstm` pass `gates=4`, and for `gru` `gates=3`. Inside a
    differentiated function, the kernel gets a straight-through gradient.

    >>> quantize_weights(np.ones((64, 32), np.float32)).shape
    (64, 32)
    """
    kernel = _as_float32(checks.float_array("kernel", kernel))
    _new_layout("kernel", kernel, gates)
    _check_finite("kernel", kernel)
    if not is_traced(kernel):
        return pack(*quantize_columns(kernel), gates=gates)
    weights = pack(*quantize_columns(jax.lax.stop_gradient(kernel)), gates=gates)
    return dataclasses.replace(weights, _source=kernel)


def unpack(weights: Weights) -> tuple[jax.Array, jax.Array]:
    """The int8 `[K, N]` values and float32 `[N]` scales."""
    layout = layout_of(weights)
    if is_traced(weights.packed):
        return layouts.unpack_int8(weights.packed, layout)
    packed = np.asarray(weights.packed)
    if not layouts.header_matches(packed, layout):
        raise ValueError(
            f"These are not the packed weights of a {list(weights.shape)} matrix. They were "
            "altered, or belong to another layer."
        )
    values, scales = layouts.unpack_int8(packed, layout)
    return _on_device(values), _on_device(scales)


def float_weights(kernel: Array, gates: int) -> Weights:
    """Packs a kernel that stays in float, so that it can share a fused call with INT8 ones."""
    layout = _new_layout("kernel", kernel, gates)
    return Weights(_on_device(layouts.pack_float(_as_float32(kernel), layout)), kernel.shape, gates)


def to_matrix(weights: Weights) -> Array:
    """The float32 `[K, N]` matrix that the weights stand for."""
    if not is_int8(weights):
        return layouts.unpack_float(weights.packed, layout_of(weights))
    values, scales = unpack(weights)
    return values.astype(np.float32) * scales[None]
