"""One matrix product: its operands, and its arithmetic in `jax.lax`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics import activations
from jaxint8._numerics import layout as layouts
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._numerics.filters import geometry_of
from jaxint8._numerics.formats.bundles import stamp_of, with_stamp
from jaxint8._numerics.rotation import rotate_if_asked
from jaxint8._ops import checks
from jaxint8._ops.quantized import straight_through
from jaxint8._ops.slices import taken
from jaxint8._ops.weights import (
    Unpacked,
    Weights,
    bundled_names,
    bundles_of,
    filters_of,
    float_weights,
    integer_format_of,
    is_integer,
    layout_of,
    named_layout,
    repacked,
    to_matrix,
)
from jaxint8._runtime.backend import panel_width
from jaxint8._runtime.warning import warn

MOST_WEIGHTS_WIDENED = 1 << 24


class Product(NamedTuple):
    """The operands of `smooth(x) @ weights + bias`. With float weights, `x` is not quantized."""

    weights: Weights
    bias: Array | None = None
    input_range: Array | None = None  # None means a dynamic range for each row.
    smoothing: Array | None = None
    in_float: Array | None = None  # Nonzero in the slices of a stack whose input stays in float.
    usual_range: Array | None = None  # A convolution's static range, checked for each image.
    source: Array | None = None  # The float kernel that receives the weights' gradient.


class Companion(NamedTuple):
    """An optional float32 array that accompanies a product's weights, such as its bias."""

    field: str
    shape: Callable[[int, int], tuple[int, ...]]  # Takes the number of input channels and N.


# The keys are the names used in Flax variables and in files.
COMPANIONS = {
    "bias": Companion("bias", lambda depth, columns: (columns,)),
    "range": Companion("input_range", lambda depth, columns: (2,)),
    "smoothing": Companion("smoothing", lambda depth, columns: (2, depth)),
    "in_float": Companion("in_float", lambda depth, columns: ()),
    "usual_range": Companion("usual_range", lambda depth, columns: (4,)),
}
_READ_BY_HANDLERS = ("bias", "range", "smoothing")
# The bits of a stamp (see `stamped`) after the one for each of `_READ_BY_HANDLERS`. Convolutions do
# not accept `_FLOAT_SLICE`.
_STAMPED, _FLOAT_SLICE = 8, 16


def companions_of(product: Product) -> dict[str, Array]:
    """Returns the product's companion arrays by name, leaving out those that are None."""
    arrays = {name: getattr(product, companion.field) for name, companion in COMPANIONS.items()}
    return {name: array for name, array in arrays.items() if array is not None}


def with_companions(weights: Weights, arrays: Mapping[str, Array]) -> Product:
    return Product(weights, **{own.field: arrays.get(name) for name, own in COMPANIONS.items()})


def _stamp(product: Product) -> int:
    own = {*companions_of(product), *bundled_names(product.weights)}
    return _STAMPED + sum(1 << bit for bit, name in enumerate(_READ_BY_HANDLERS) if name in own)


def has_usual_range(product: Product) -> bool:
    return product.usual_range is not None or "usual_range" in bundled_names(product.weights)


def unbundled(product: Product) -> Product:
    """Returns the product with the companions in its packed array also set as separate fields."""
    weights = product.weights
    if not bundled_names(weights):
        return product
    packed = weights.packed if is_traced(weights.packed) else np.asarray(weights.packed)
    bundle = bundles_of(weights).read(packed)
    return with_companions(weights, companions_of(product) | bundle)._replace(source=product.source)


def stamped(product: Product, bundled: Collection[str] = ()) -> Product:
    """Records in the packed weights which companions they need. It takes one unstacked layer.

    Restoring a checkpoint into other variables can drop an array, or leave a stale one.
    The `bundled` companions move into the weights' array, since JAX's dispatch costs microseconds
    for each array.
    """
    if not is_integer(product.weights):
        return product
    stamp = _stamp(product) + (_FLOAT_SLICE if product.in_float else 0)
    bundle = {name: array for name, array in companions_of(product).items() if name in bundled}
    weights = product.weights
    layout_of(weights)
    packed = bundles_of(weights).stamped(weights.packed, stamp, bundle)
    return product._replace(
        weights=dataclasses.replace(weights, packed=packed), **dict.fromkeys(bundle)
    )


def has_its_companions(product: Product, packed: Array) -> Array:
    """Returns whether the product has the companions that the stamp in `packed` asks for.

    `packed` is its weights' array, in NumPy or traced. Weights without a stamp always pass.
    """
    found = stamp_of(packed)
    if product.in_float is not None:
        found = found & ~_FLOAT_SLICE
    return ((found == 0) | (found == _stamp(product))).all()


def unsmoothed_matrix(product: Product) -> Array:
    """Returns the float32 `[K, N]` matrix, with the smoothing's factors and rotation undone."""
    product = unbundled(product)
    matrix = to_matrix(product.weights)
    if product.smoothing is None:
        return matrix
    geometry = geometry_of(product.weights.shape, filters_of(product.weights))
    if not geometry.taps:
        matrix = rotate_if_asked(matrix, 0, product.smoothing)
    return matrix * geometry.by_weight(product.smoothing[1])


def with_float_weights(product: Product) -> Product:
    """Returns the product with its weights dequantized, so that its input is not quantized."""
    product = unbundled(jax.tree.map(taken, product))
    matrix, bias, filters = unsmoothed_matrix(product), product.bias, filters_of(product.weights)
    if product.smoothing is not None and not filters:
        bias = (0 if bias is None else bias) - product.smoothing[0] @ matrix
    return Product(float_weights(matrix, product.weights.gates, filters), bias)


class Rows(NamedTuple):
    """A matmul's input: `[*batch, K]` floats, or integers with a scale and zero point per row."""

    values: Array
    scale: Array | None = None
    zero_point: Array | None = None
    source: Array | None = None  # The floats that receive the gradient of quantized `values`.


def checked_product(
    weights: Weights,
    bias: Any,
    input_range: Any,
    gates: int = 1,
    prefix: str = "",
    slides: bool = False,
) -> Product:
    layout_of(weights, f"{prefix}weights")
    if slides != bool(filters_of(weights)):
        wanted = "a convolution's [*window, C / groups, N] kernel" if slides else "a [K, N] matrix"
        raise ValueError(f"This operation needs {prefix}weights that were packed from {wanted}.")
    if weights.gates != gates:
        raise ValueError(
            f"{prefix}weights were packed with gates={weights.gates}, but this operation needs "
            f"ops.quantize_weights(kernel, gates={gates})."
        )
    return Product(
        weights,
        checks.float32("hidden_bias" if prefix == "hidden_" else "bias", bias, weights.shape[1:]),
        checks.value_range(f"{prefix or 'input_'}range", input_range),
        source=weights._source,
    )


def check_depth(x: Array, weights: Weights, name: str = "x") -> None:
    if x.ndim == 0 or x.shape[-1] != weights.shape[0]:
        raise ValueError(
            f"{name} has shape {x.shape}, but the weights need {weights.shape[0]} features on its "
            "last axis."
        )


def is_foreign(weights: Weights) -> bool:
    if not is_integer(weights):
        return False
    own = named_layout(weights).panel_width
    return own != layouts.DEPTHWISE and panel_width() not in (1, own)


def native_operands(product: Product, repacks: bool = True) -> list[Array | None]:
    weights = product.weights
    if repacks and is_foreign(weights):
        product = unbundled(jax.tree.map(taken, product))
        weights = repacked(product.weights)
        if product.in_float is not None:
            stamp = jnp.where(product.in_float != 0, _stamp(product) + _FLOAT_SLICE, 0)
            weights = dataclasses.replace(weights, packed=with_stamp(weights.packed, stamp))
    return [weights.packed, *map(companions_of(product).get, _READ_BY_HANDLERS)]


def warn_if_foreign(product: Product) -> None:
    if is_foreign(product.weights):
        warn(
            "These weights were packed for another CPU or backend, so every call repacks them. "
            "Move models with jaxint8.save and jaxint8.load, and single weights with "
            "ops.pack(*ops.unpack(weights))."
        )


def integer_product(codes: Array, zero_point: Array | int, weights: Weights) -> jax.Array:
    """Returns the exact int32 `(codes - zero_point) @ values`, for the weights' integer values."""
    layout, format = layout_of(weights), integer_format_of(weights)
    if codes.dtype == np.uint8:  # Accelerators multiply signed by signed.
        codes, zero_point = (codes ^ np.uint8(128)).view(np.int8), zero_point - 128
    values = format.stored_values(weights.packed, layout)
    sums = jax.lax.dot_general(
        layouts.swap_depth_order(codes, values.shape[1]),
        values,
        (((1,), (1,)), ((), ())),
        preferred_element_type=np.int32,
    )
    column_sums = format.scales_and_sums(weights.packed, layout)[1]
    return layouts.from_stored_columns(sums, layout) - zero_point * column_sums[None]


def checked_scales(product: Product) -> jax.Array:
    """Returns the weights' scales, or NaN if the weights were restored into the wrong layer.

    The native handlers raise an error in that case.
    """
    packed, layout = product.weights.packed, layout_of(product.weights)
    format = integer_format_of(product.weights)
    fits = format.header_matches(packed, layout) & has_its_companions(product, packed)
    return jnp.where(fits, format.scales_and_sums(packed, layout)[0], np.nan)


def differentiable_matrix(product: Product) -> Array:
    matrix, source = to_matrix(product.weights), product.source
    return matrix if source is None else matrix + (source - jax.lax.stop_gradient(source))


def _pieces_to_widen(weights: Weights) -> list[Weights]:
    """Splits a large half-precision matrix by columns, so that it is never all in float32."""
    (depth, columns), stored = weights.shape, weights.packed
    width = max(MOST_WEIGHTS_WIDENED // depth, 1)
    if not isinstance(weights, Unpacked) or stored.dtype.itemsize >= 4 or columns <= width:
        return [weights]
    pieces: list[Weights] = []
    for first in range(0, columns, width):
        last, axis = min(first + width, columns), int(not weights.transposed)
        piece = jax.lax.slice_in_dim(stored, first, last, axis=axis)
        pieces.append(dataclasses.replace(weights, packed=piece, shape=(depth, last - first)))
    return pieces


def reference_product(rows: Rows, product: Product, differentiable: bool) -> jax.Array:
    """Computes the product in `jax.lax`. `differentiable` adds a straight-through gradient."""
    weights, product = product.weights, unbundled(product)
    if not is_integer(weights):
        finite = jnp.where(jnp.isfinite(rows.values), rows.values, np.nan)
        y = jnp.concatenate([finite @ to_matrix(own) for own in _pieces_to_widen(weights)], -1)
        return y if product.bias is None else y + product.bias[None]

    source: Array | None
    if rows.scale is None or rows.zero_point is None:
        source = activations.smooth(rows.values, jax.lax.stop_gradient(product.smoothing))
        codes = activations.to_uint8(*jax.lax.stop_gradient((source, product.input_range)))
    else:
        source = rows.source
        codes = activations.Codes(rows.values, rows.scale[:, None], rows.zero_point[:, None])
    sums = integer_product(codes.values, codes.zero_point, weights)
    y = sums.astype(np.float32) * checked_scales(product)[None] * codes.scale

    if differentiable:
        x = activations.to_float(codes)
        if source is not None:
            x = straight_through(x, source, codes.scale)
        surrogate = x @ differentiable_matrix(product)
        y = jax.lax.stop_gradient(y) + (surrogate - jax.lax.stop_gradient(surrogate))
    return y if product.bias is None else y + product.bias[None]
