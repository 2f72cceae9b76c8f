"""Recognises a matmul, a convolution or a look-up on a weight as the call of a layer."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.transposes import transposed
from jaxint8._graph.graph import Node
from jaxint8._graph.views import require
from jaxint8._layers.conv.kind import CONV, slide
from jaxint8._layers.dense.kind import DENSE, EMBED, multiply, multiply_by_experts, table_rows
from jaxint8._layers.kind import ConvKernel, LayerSpec
from jaxint8._layers.layer import Layer, State
from jaxint8._numerics.arrays import Array, is_float
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.window import MOST_AXES, window_of
from jaxint8._ops.operation import show_indices
from jaxint8._ops.sharding import unsharded
from jaxint8._weights.calls import LayerCall, Operand, Values
from jaxint8._weights.experts import gathered_product
from jaxint8._weights.gathered import is_gathered
from jaxint8._weights.ragged import ragged_product
from jaxint8._weights.reference import Reference, is_reference


def _by_slice(spec: LayerSpec, state: State, x: Array, axes: int) -> Array:
    """Applies stacked layers to `x`, whose first `axes` axes are those of the stack."""
    if not axes:
        return multiply(Layer.frozen(spec, state), x)
    slices = jnp.arange(math.prod(x.shape[:axes]), dtype=np.int32).reshape(x.shape[:axes])
    ids = jax.lax.broadcast_in_dim(slices, x.shape[:-1], range(axes))
    return multiply_by_experts(spec, state, x, ids, axes)


def _product(node: Node, inputs: Sequence[Any], values: Values) -> LayerCall:
    if any(map(is_gathered, inputs)):
        return gathered_product(node, inputs, values)
    sizes = [own.view.distinct if is_reference(own) else 0 for own in inputs]
    side = int(sizes[1] >= sizes[0])  # Of two weights, the smaller is the input.
    view, out = inputs[side].view, node.outputs[0]
    contracted, batch = (
        dict(zip(axes[side], axes[1 - side], strict=True))
        for axes in node.params["dimension_numbers"]
    )
    inner, stack = sorted(contracted), [axis for axis in batch if not view.repeats_along(axis)]
    outer = stack + [axis for axis in batch if axis not in stack]
    features = [axis for axis in range(len(view.axes)) if axis not in (*inner, *batch)]
    matrix = Operand.of(inputs[side], view.regrouped(*([axis] for axis in stack), inner, features))
    x = values(inputs[1 - side])

    def compute(spec: LayerSpec, state: State) -> list[Array]:
        front, back = [batch[axis] for axis in outer], [contracted[axis] for axis in inner]
        free = [axis for axis in range(x.ndim) if axis not in front + back]
        rows = transposed(unsharded(x, front[: len(stack)] + back), front + free + back)
        lead = rows.shape[: x.ndim - len(back)]
        y = _by_slice(spec, state, rows.reshape(*lead, matrix.shape[0]), len(stack))
        y = y.reshape(*lead, *(view.shape[axis] for axis in features)).astype(out.dtype)
        sides = [*range(len(lead), y.ndim)], [*range(len(front), len(lead))]
        return [transposed(y, [*map(outer.index, batch), *sides[side], *sides[1 - side]])]

    return LayerCall.plain(DENSE, matrix, compute)


def _convolution(node: Node, inputs: Sequence[Any], values: Values) -> LayerCall:
    params, (images, weight) = node.params, inputs
    given, (features, channels, *taps), result = params["dimension_numbers"]
    require(is_reference(weight) and params["batch_group_count"] == 1)
    require(1 <= len(taps) <= MOST_AXES)
    matrix = Operand.of(weight, weight.view.regrouped([*taps, channels], [features]))
    shape, x = weight.view.shape, values(images)
    sizes = tuple(shape[axis] for axis in taps)
    filters = Filters(sizes, shape[channels], shape[features], int(params["feature_group_count"]))

    def compute(spec: LayerSpec, state: State) -> list[Array]:
        pixels = transposed(x, [given[0], *given[2:], given[1]])
        steps = (params[n] for n in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
        y = slide(Layer.frozen(spec, state), pixels, window_of(pixels.shape[1:-1], sizes, *steps))
        order = np.argsort([result[0], *result[2:], result[1]]).tolist()
        return [transposed(y.astype(node.outputs[0].dtype), order)]

    return LayerCall(CONV, (matrix,), ConvKernel(filters), compute)


def _table(weight: Reference, axis: int) -> Operand:
    """Views the weight as an embedding table, with an entry for each index of `axis`."""
    others = [own for own in range(len(weight.view.axes)) if own != axis]
    return Operand.of(weight, weight.view.regrouped(others, [axis]))


def _look_up(node: Node, inputs: Sequence[Any], values: Values) -> LayerCall:
    (weight, indices), params, out = inputs, node.params, node.outputs[0]
    numbers, sizes, view = params["dimension_numbers"], params["slice_sizes"], weight.view
    cut = [axis for axis, size in enumerate(sizes) if size != view.shape[axis]]
    require(len(cut) == 1 and sizes[cut[0]] == 1 and cut[0] in numbers.start_index_map)
    fills = params["mode"].name == "FILL_OR_DROP"
    require(not numbers.operand_batching_dims and not (fills and len(numbers.start_index_map) > 1))
    matrix = _table(weight, cut[0])

    def compute(spec: LayerSpec, state: State) -> list[Array]:
        ids = jnp.asarray(indices)[..., numbers.start_index_map.index(cut[0])]
        ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
        show_indices(ids, matrix.shape[1], wraps=False)
        inside = jnp.clip(ids, 0, matrix.shape[1] - 1)
        rows = table_rows(Layer.frozen(spec, state), inside)
        if fills:
            rows = jnp.where((inside == ids)[..., None], rows, params["fill_value"])
        rows = rows.reshape(*ids.shape, *(out.shape[axis] for axis in numbers.offset_dims))
        moved = jnp.moveaxis(rows, range(ids.ndim, rows.ndim), numbers.offset_dims)
        return [moved.astype(out.dtype)]

    return LayerCall.plain(EMBED, matrix, compute)


def rows_in(node: Node, inputs: Sequence[Any]) -> LayerCall:
    """Reads a slice along one axis, such as `table[token]` or `table[:length]`, as a look-up."""
    require(len(node.moves) == 1 and len(node.moves[0].cuts) == 1)
    (axis, start, count, step), out = node.moves[0].cuts[0], node.outputs[0]
    matrix = _table(inputs[0], axis)

    def compute(spec: LayerSpec, state: State) -> list[Array]:
        ids = jnp.arange(matrix.shape[1], dtype=np.int32)
        if node.name == "slice":
            ids = start + step * ids[:count]
        else:  # It clamps the start as the original does, and checkify sees it.
            ids = jax.lax.dynamic_slice(
                ids, [inputs[1 + axis]], [count], allow_negative_indices=False
            )
        rows = table_rows(Layer.frozen(spec, state), ids)
        rows = rows.reshape(count, *out.shape[:axis], *out.shape[axis + 1 :])
        return [jnp.moveaxis(rows, 0, axis).astype(out.dtype)]

    return LayerCall.plain(EMBED, matrix, compute)


READERS = {
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "gather": _look_up,
    "ragged_dot_general": ragged_product,
}


def use_in(node: Node, inputs: Sequence[Any], values: Values) -> LayerCall:
    """Reads a node of one of the `READERS`. Raises `NoMatch` if it is no layer's call."""
    # A sum left unreduced across devices cannot be rebuilt from the finished sum.
    require(is_float(node.outputs[0]) and not node.outputs[0].aval.sharding.spec.unreduced)
    return READERS[node.name](node, inputs, values)
