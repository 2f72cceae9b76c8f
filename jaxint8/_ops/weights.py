"""Packed weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics import layout as layouts
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._numerics.filters import Filters, geometry_of
from jaxint8._numerics.formats import FLOAT, INT8, format_named, integer_format
from jaxint8._numerics.formats.bundles import Bundles
from jaxint8._numerics.formats.integer import IntegerFormat
from jaxint8._numerics.formats.interface import Tensors, WeightFormat
from jaxint8._numerics.layout import Layout
from jaxint8._numerics.window import MOST_AXES
from jaxint8._ops import checks
from jaxint8._runtime.backend import panel_width


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["packed"],
    meta_fields=["shape", "gates", "_filters"],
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
    _filters: Filters | None = dataclasses.field(default=None, repr=False)  # Convolutions only.


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["packed"],
    meta_fields=["shape", "transposed"],
    drop_fields=["gates", "_source", "_filters"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Unpacked(Weights):
    """A float model's own `[K, N]` or `[N, K]` array, so that measuring needs no copy of it.

    XLA multiplies by it.
    """

    transposed: bool = False


def filters_of(weights: Weights) -> Filters | None:
    return weights._filters


def of_layer(packed: Array, shape: tuple[int, int], gates: int, filters: Filters | None) -> Weights:
    return Weights(packed, shape, gates, _filters=filters)


def _is_depthwise(filters: Filters | None) -> bool:
    return bool(filters and filters.is_depthwise)


def format_of(weights: Weights) -> WeightFormat:
    return integer_format(weights.packed.dtype) or FLOAT


def is_integer(weights: Weights) -> bool:
    return isinstance(format_of(weights), IntegerFormat)


def integer_format_of(weights: Weights) -> IntegerFormat:
    if found := integer_format(weights.packed.dtype):
        return found
    raise ValueError(f"These weights hold {weights.packed.dtype}, and no integers.")


def named_layout(weights: Weights) -> Layout:
    """Returns the layout that the packed shape implies. It checks nothing, so stacks work too."""
    (depth, columns), gates = weights.shape, weights.gates
    return Layout(depth, columns // gates, gates, weights.packed.shape[-1] // 4)


def bundles_of(weights: Weights) -> Bundles:
    channels = geometry_of(weights.shape, weights._filters).channels
    return Bundles(integer_format_of(weights), named_layout(weights), channels)


def bundled_names(weights: Weights) -> tuple[str, ...]:
    if not is_integer(weights) or len(weights.packed.shape) < 2:
        return ()
    return bundles_of(weights).names(weights.packed.shape)


def layout_of(weights: Weights, name: str = "weights") -> Layout:
    """Returns the layout of the packed array, after checking it against the matrix's shape."""
    if not isinstance(weights, Weights):
        raise TypeError(
            f"{name} must come from ops.quantize_weights or ops.pack, but is "
            f"{type(weights).__name__}."
        )
    packed, layout, format = weights.packed, named_layout(weights), format_of(weights)
    widths = (layouts.DEPTHWISE,) if _is_depthwise(weights._filters) else layouts.PANEL_WIDTHS
    has_panels = format is FLOAT or (layout.panel_width in widths and packed.ndim == 2)
    is_own = packed.dtype == format.dtype and format.serves(weights.gates, weights._filters)
    if (
        has_panels
        and is_own
        and (packed.shape == format.packed_shape(layout) or bundled_names(weights))
    ):
        return layout
    raise ValueError(
        f"{name} hold {packed.dtype}{list(packed.shape)}, which is not a packed "
        f"{list(weights.shape)} matrix. Packed arrays must not be cast or reshaped, and stacked "
        "ones need jax.vmap or a scan."
    )


def _new_layout(name: str, shape: tuple[int, ...], gates: int) -> Layout:
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"{name} must be a non-empty [K, N] matrix, but has shape {shape}.")
    depth, columns = shape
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


def _on_device(array: Array, is_ours: bool = False) -> jax.Array:
    """Returns a JAX array. `is_ours` says that no caller holds `array`, so it needs no copy."""
    # Concrete weights stay concrete inside a trace, so they are packed once and can be kept.
    with jax.ensure_compile_time_eval():
        return jax.device_put(array) if is_ours else jnp.asarray(array)


def _as_matrix(name: str, kernel: Array, gates: int, groups: int) -> tuple[Array, Filters | None]:
    if kernel.ndim <= 2 and groups == 1:
        return kernel, None
    if not 3 <= kernel.ndim <= MOST_AXES + 2 or gates != 1 or 0 in kernel.shape:
        raise ValueError(
            f"{name} must be a non-empty [K, N] matrix, or without gates a convolution's "
            f"[*window, C / groups, N] kernel of up to {MOST_AXES} spatial axes, but has shape "
            f"{kernel.shape}."
        )
    *taps, channels, features = kernel.shape
    if type(groups) is not int or groups < 1 or features % groups:
        raise ValueError(f"groups must be an int that divides N = {features}, but is {groups!r}.")
    return kernel.reshape(-1, features), Filters(tuple(taps), channels, features, groups)


def pack_tensors(
    format: IntegerFormat,
    tensors: Tensors,
    shape: tuple[int, ...],
    gates: int = 1,
    filters: Filters | None = None,
    by_column: bool = False,
) -> Weights:
    """Packs a format's tensors. `by_column` keeps columns contiguous, for look-ups only."""
    layout = _new_layout("values", shape, gates)
    if not format.serves(gates, filters):
        raise ValueError(
            f"{format.name} weights serve only dense products. Use weights='int8' for a "
            "convolution, an LSTM or a GRU."
        )
    if by_column or _is_depthwise(filters):
        layout = layout._replace(panel_width=1 if by_column else layouts.DEPTHWISE)
    if layout.depth > layouts.MOST_DEPTH:
        raise ValueError(
            f"K = {layout.depth} could overflow int32: the limit is {layouts.MOST_DEPTH}. Split "
            "the product along K and add the parts."
        )
    scales = _as_float32(checks.float_array("scales", tensors["scales"], shape[1:]))
    _check_finite("scales", scales)
    tensors = {**tensors, "scales": scales}
    if is_traced(*tensors.values()):
        packed = format.pack(jax.tree.map(jnp.asarray, tensors), layout)
    else:
        packed = _on_device(format.pack(jax.tree.map(np.asarray, tensors), layout), is_ours=True)
    return of_layer(packed, (layout.depth, shape[1]), gates, filters)


def pack_matrix(values: Array, scales: Any, gates: int, filters: Filters | None = None) -> Weights:
    return pack_tensors(INT8, {"values": values, "scales": scales}, values.shape, gates, filters)


def pack(values: Any, scales: Any, *, gates: int = 1, groups: int = 1) -> Weights:
    """Packs int8 `[K, N]` values, or a convolution's, with float32 `[N]` scales, losslessly.

    Any values are accepted. On CPUs without VNNI, those that could saturate int16 sums (they lack
    the headroom that `quantize_weights` leaves) take a slower route, which is still exact.
    """
    values = checks.as_array("values", values)
    if values.dtype != np.int8:
        raise TypeError(
            f"values must be int8, but is {values.dtype}. Use ops.quantize_weights for floats."
        )
    matrix, filters = _as_matrix("values", values, gates, groups)
    return pack_matrix(matrix, scales, gates, filters)


def quantize_matrix(
    kernel: Array, gates: int, filters: Filters | None = None, format: IntegerFormat = INT8
) -> Weights:
    kernel = _as_float32(kernel)
    _new_layout("kernel", kernel.shape, gates)
    _check_finite("kernel", kernel)
    source = kernel if is_traced(kernel) else None
    fixed = kernel if source is None else jax.lax.stop_gradient(kernel)
    tensors = format.quantize(fixed, headroom=not _is_depthwise(filters))
    weights = pack_tensors(format, tensors, kernel.shape, gates, filters)
    return dataclasses.replace(weights, _source=source)


def quantize_weights(
    kernel: Any, *, gates: int = 1, groups: int = 1, weights: str = "int8"
) -> Weights:
    """Quantizes a float `[K, N]` kernel, with a scale for each column, and packs it.

    Call it once, outside `jit`. For `lstm` pass `gates=4`, and for `gru` `gates=3`. For `conv` the
    kernel is `[*window, C / groups, N]`. Inside a differentiated function, the kernel gets a
    straight-through gradient. `weights="int4"` rounds a dense layer's kernel to four bits, with a
    scale and a zero point for each group of 32 inputs.

    >>> quantize_weights(np.ones((64, 32), np.float32)).shape
    (64, 32)
    """
    matrix, filters = _as_matrix("kernel", checks.float_array("kernel", kernel), gates, groups)
    return quantize_matrix(matrix, gates, filters, format_named(weights))


def _checked_array(weights: Weights) -> tuple[Array, Layout]:
    """Returns the validated packed array, in NumPy unless it is traced, and its layout."""
    layout = layout_of(weights)
    if is_traced(weights.packed):
        return weights.packed, layout
    packed = np.asarray(weights.packed)
    if is_integer(weights) and not integer_format_of(weights).header_matches(packed, layout):
        raise ValueError(
            f"These are not the packed weights of a {list(weights.shape)} matrix. They were "
            "altered, or belong to another layer."
        )
    return packed, layout


def tensors_of(weights: Weights) -> Tensors:
    """Unpacks the weights into their format's tensors. It is the inverse of `pack_tensors`."""
    return format_of(weights).unpack(*_checked_array(weights))


def repacked(weights: Weights) -> Weights:
    """Repacks the weights for this CPU, dropping their stamp and any bundled companions."""
    format, tensors = integer_format_of(weights), tensors_of(weights)
    return pack_tensors(format, tensors, weights.shape, weights.gates, weights._filters)


def unpack_matrix(weights: Weights) -> tuple[jax.Array, jax.Array]:
    (packed, layout), format = _checked_array(weights), integer_format_of(weights)
    values, scales = format.packed_values(packed, layout), format.scales_and_sums(packed, layout)[0]
    if is_traced(packed):
        return jnp.asarray(values), jnp.asarray(scales)
    return _on_device(values), _on_device(scales)


def unpack(weights: Weights) -> tuple[jax.Array, jax.Array]:
    """Returns the int8 values, in the kernel's shape, and the float32 `[N]` scales."""
    values, scales = unpack_matrix(weights)
    return values.reshape(weights._filters.shape) if weights._filters else values, scales


def float_weights(kernel: Array, gates: int, filters: Filters | None = None) -> Weights:
    """Packs a kernel that stays in float, so that it can share a fused call with INT8 ones."""
    layout = _new_layout("kernel", kernel.shape, gates)
    packed = _on_device(FLOAT.pack(FLOAT.quantize(_as_float32(kernel)), layout))
    return of_layer(packed, (layout.depth, kernel.shape[1]), gates, filters)


def to_matrix(weights: Weights) -> Array:
    """Returns the dequantized weights, as a float32 `[K, N]` matrix."""
    if isinstance(weights, Unpacked):
        return (weights.packed.T if weights.transposed else weights.packed).astype(np.float32)
    if not is_integer(weights):
        return FLOAT.matrix(FLOAT.unpack(weights.packed, layout_of(weights)), weights.shape[0])
    values, scales = unpack_matrix(weights)
    return values.astype(np.float32) * scales[None]
