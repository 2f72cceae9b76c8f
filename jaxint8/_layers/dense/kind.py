"""Dense layers, general contractions and tied embeddings, all as one matrix product."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.kind import Arrangement, Kind, LayerSpec, Matrix, Params
from jaxint8._layers.layer import Layer, Seen, State, T
from jaxint8._numerics.arrays import Array
from jaxint8._ops.dense import apply_dense, as_matrix
from jaxint8._ops.experts import apply_experts
from jaxint8._ops.heads import apply_log_prob, apply_top_k
from jaxint8._ops.look_up import apply_look_up
from jaxint8._ops.operation import Products
from jaxint8._ops.product import Product, unsmoothed_matrix, with_float_weights
from jaxint8._ops.sharding import unsharded
from jaxint8._ops.weights import is_integer


def _matrices(params: Params, arrangement: Arrangement) -> tuple[Matrix[Array]]:
    kernel, bias = params.get("kernel", params.get("embedding")), params.get("bias")
    depth = math.prod(arrangement.shape[axis] for axis in arrangement.contracted)
    matrix = kernel.transpose(arrangement.contracted + arrangement.features).reshape(depth, -1)
    return (Matrix(matrix, None if bias is None else bias.ravel()),)


DENSE = Kind("dense", ("input",), 1, ("kernel", "bias"), _matrices)
EMBED = Kind("embed", ("input",), 1, ("embedding",), _matrices, looks_up_weights=True)


class Contraction(NamedTuple):
    """How one call multiplies: which axes of x it contracts, and the order of the output's axes."""

    x_axes: tuple[int, ...]
    arrangement: Arrangement
    output_order: tuple[int, ...] | None = None


def leading_axes(contracted: Sequence[int], features: Sequence[int]) -> Arrangement:
    """Returns the arrangement of a kernel with these sizes, whose contracted axes come first."""
    axes = tuple(range(len(contracted) + len(features)))
    return Arrangement((*contracted, *features), axes[: len(contracted)], axes[len(contracted) :])


def table(entries: int, features: int) -> Arrangement:
    return Arrangement((entries, features), (1,), (0,))


def as_tuple(sizes: Any) -> tuple[int, ...]:
    return tuple(map(int, np.atleast_1d(sizes)))


def general(x: Array, axis: Any, features: Any) -> Contraction:
    """Returns the contraction that Flax's `DenseGeneral` does, which sorts `axis`."""
    if not all(-jnp.ndim(x) <= a < jnp.ndim(x) for a in as_tuple(axis)):
        raise ValueError(f"The input has shape {jnp.shape(x)}, and so no axis {axis}.")
    axes = tuple(sorted(a % x.ndim for a in as_tuple(axis)))
    return Contraction(axes, leading_axes([x.shape[a] for a in axes], as_tuple(features)))


def _run(layer: Layer, x: Array, compute: Callable[[Array, Product], T]) -> T:
    x = layer.float_input(x)

    def run(products: Products) -> T:
        if not (layer.only_looked_up and is_integer(products[0].weights)):
            return compute(x, products[0])
        layer.warn_of_unpacking("used in a matmul that calibration did not see")
        return compute(x, with_float_weights(products[0]))

    return layer.run(run, lambda _: Seen(((as_matrix(x), None),), math.prod(x.shape[:-1])))


def multiply(layer: Layer, x: Array) -> jax.Array:
    """Applies a dense layer to `[..., K]`, and returns float32 `[..., N]`."""
    return _run(layer, x, apply_dense)


def _with_one_axis(state: State, axes: int) -> State:
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:]), state)


def slice_at(index: Array, stack: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)


def multiply_by_slice(spec: LayerSpec, state: State, x: Array, index: Array, axes: int) -> Array:
    """Applies one of the stacked layers. `index` is flat over the state's first `axes` axes."""
    state = jax.tree.map(functools.partial(slice_at, index), _with_one_axis(state, axes))
    return multiply(Layer.frozen(spec, state), x)


def multiply_by_experts(
    spec: LayerSpec, state: State, x: Array, ids: Array, axes: int, is_sorted: bool = False
) -> Array:
    """Applies to each row the stacked layer that its id names.

    `ids` are flat over the state's first `axes` axes. `apply_experts` says what ids out of range
    do.
    """
    layer = Layer.frozen(spec, _with_one_axis(state, axes), has_experts=True)
    x = layer.float_input(x)
    return layer.run(
        lambda products: apply_experts(x, ids, products[0]),
        lambda _: Seen(((as_matrix(x), None),), ids.size, experts=ids, is_sorted=is_sorted),
    )


def contract(layer: Layer, x: Array, contraction: Contraction, dtype: Any) -> jax.Array:
    x_axes, arrangement, output_order = contraction
    sizes = tuple(x.shape[axis] for axis in x_axes)
    assert isinstance(layer.arrangement, Arrangement)
    expected = tuple(layer.arrangement.shape[axis] for axis in layer.arrangement.contracted)
    if sizes != expected or arrangement != layer.arrangement:
        raise ValueError(
            f"{layer.title} contracts axes of sizes {expected} with axes "
            f"{layer.arrangement.contracted} of its kernel, but this call contracts {sizes} of an "
            f"input of shape {x.shape} with axes {arrangement.contracted}."
        )
    moved = jnp.moveaxis(unsharded(x, x_axes), x_axes, range(-len(x_axes), 0))
    batch = moved.shape[: -len(x_axes)]
    y = multiply(layer, moved.reshape(*batch, math.prod(sizes)))
    y = y.reshape((*batch, *(arrangement.shape[axis] for axis in arrangement.features)))
    y = y if output_order is None else y.transpose(output_order)
    return y.astype(layer.output_dtype(dtype, x))


def log_prob(module: Any, layer: Layer, inputs: Array, targets: Array) -> jax.Array:
    result = _run(layer, inputs, lambda x, product: apply_log_prob(x, product, targets))
    return result.astype(layer.output_dtype(module.dtype, inputs))


def top_k(module: Any, layer: Layer, inputs: Array, k: int) -> tuple[jax.Array, jax.Array]:
    values, indices = _run(layer, inputs, lambda x, product: apply_top_k(x, product, k))
    return values.astype(layer.output_dtype(module.dtype, inputs)), indices


def attend(module: Any, layer: Layer, query: Array) -> jax.Array:
    arrangement = table(module.num_embeddings, module.features)
    return contract(layer, query, Contraction((query.ndim - 1,), arrangement), module.dtype)


def table_rows(layer: Layer, ids: Array) -> jax.Array:
    """Looks up embeddings in the packed weights that `attend` uses, so they are stored once."""
    return layer.run(lambda products: apply_look_up(ids, products[0]), lambda _: Seen((), ids.size))


def whole_table(layer: Layer) -> jax.Array:
    """Dequantizes the whole embedding table, for code that reads the parameter directly."""
    layer.warn_of_unpacking("read as an array")
    return layer.run(lambda products: jnp.asarray(unsmoothed_matrix(products[0]).T, layer.dtype))


def look_up(module: Any, layer: Layer, inputs: Array) -> jax.Array:
    if not jnp.issubdtype(inputs.dtype, jnp.integer):
        raise ValueError(f"An embedding needs integer ids, but got {inputs.dtype}.")
    rows = table_rows(layer, inputs if module.num_embeddings > 1 else jnp.zeros_like(inputs))
    return rows.astype(layer.output_dtype(module.dtype))
