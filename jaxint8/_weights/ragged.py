"""Recognises `ragged_dot` as stacked layers, with one slice for each group of rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.transposes import transposed
from jaxint8._graph.graph import Node
from jaxint8._graph.views import require
from jaxint8._layers.dense.kind import DENSE, multiply_by_experts
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import State
from jaxint8._numerics.arrays import Array
from jaxint8._ops.sharding import unsharded
from jaxint8._weights.calls import LayerCall, Operand, Values
from jaxint8._weights.gathered import is_gathered
from jaxint8._weights.reference import is_reference


def _groups(sizes: Array, rows: Any) -> Array:
    """Turns `[..., G]` group sizes into each row's group, `[..., rows]`, or a negative for none.

    A negative size can put a row in several groups. It then gets a number beyond the last.
    """
    count, ends = sizes.shape[-1], jnp.cumsum(sizes, -1, sizes.dtype)[..., None]
    places = jax.lax.broadcasted_iota(sizes.dtype, (*sizes.shape, rows), sizes.ndim)
    holds = (ends - sizes[..., None] <= places) & (places < ends)
    marks = jax.lax.broadcasted_iota(np.int32, holds.shape, sizes.ndim - 1) + count
    return jnp.where(holds, marks, 0).sum(-2, dtype=np.int32) - count


def ragged_product(node: Node, inputs: Sequence[Any], values: Values) -> LayerCall:
    """Reads a `ragged_dot_general` as a layer's call, if it has weights for each group of rows."""
    numbers, weight, out = node.params["ragged_dot_dimension_numbers"], inputs[1], node.outputs[0]
    require(is_reference(weight) and not is_gathered(weight) and numbers.rhs_group_dimensions)
    require(node.params.get("group_offset") is None)
    (group,), (ragged,) = numbers.rhs_group_dimensions, numbers.lhs_ragged_dimensions
    view = weight.view
    contracted, batch = (dict(zip(b, a, strict=True)) for a, b in numbers.dot_dimension_numbers)
    inner, stack = sorted(contracted), [axis for axis in batch if not view.repeats_along(axis)]
    features = [axis for axis in range(len(view.axes)) if axis not in (*inner, *batch, group)]
    matrix = Operand.of(weight, view.regrouped(*([at] for at in (*stack, group)), inner, features))
    x, sizes = values(inputs[0]), values(inputs[2])

    def compute(spec: LayerSpec, state: State) -> list[Array]:
        front, back = list(batch.values()), [contracted[axis] for axis in inner]
        lead = front + [axis for axis in range(x.ndim) if axis not in front + back]
        rows = transposed(unsharded(x, back), lead + back)
        shape, at, count = rows.shape[: len(lead)], lead.index(ragged), view.shape[group]
        ids = _groups(unsharded(sizes, [-1]), shape[at])
        ids = jax.lax.broadcast_in_dim(ids, shape, range(at + 1 - ids.ndim, at + 1))
        within, step = ids, count
        for axis in reversed(stack):
            ids += step * jax.lax.broadcasted_iota(np.int32, shape, list(batch).index(axis))
            step *= view.shape[axis]
        if stack:
            ids = jnp.where(within < 0, -1, jnp.where(within < count, ids, step))
        rows = rows.reshape(*shape, matrix.shape[0])
        y = multiply_by_experts(spec, state, rows, ids, len(stack) + 1, is_sorted=True)
        return [y.reshape(out.shape).astype(out.dtype)]

    return LayerCall.plain(DENSE, matrix, compute)._replace(has_experts=True)
