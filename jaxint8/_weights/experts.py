"""Reads a product with gathered matrices, or a ragged one, as the call of a stack of layers.

The layer is the one that a batched product with all the experts would make, so both share it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.transposes import transposed
from jaxint8._graph.graph import Node
from jaxint8._graph.strided import Runs, Strided
from jaxint8._graph.views import require
from jaxint8._layers.dense.kind import DENSE, leading_axes, multiply_by_experts
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import State
from jaxint8._numerics.arrays import Array
from jaxint8._ops.sharding import unsharded
from jaxint8._weights.calls import LayerCall, Operand, Values
from jaxint8._weights.gathered import Gathered, is_gathered
from jaxint8._weights.reference import Reference, is_reference

_SMALLEST_SIDE = 8


def _call(matrix: Operand, compute: Any) -> LayerCall:
    arrangement = leading_axes(matrix.shape[:1], matrix.shape[1:])
    return LayerCall(DENSE, (matrix,), arrangement, compute, has_experts=True)


class _Part(NamedTuple):
    """An axis of a product, or a part of one that a reshape merged.

    Attributes:
        role: "batch", "summed", or "left" or "right" for an axis that only that operand has.
        step: Among the ids. It is 0 if they do not vary along it.
        stride: Inside an expert's weights, likewise.
    """

    role: str
    size: Any
    step: Any = 0
    stride: int = 0


def _parts(runs: Runs, role: str, span: int) -> list[_Part]:
    return [
        _Part(role, size, stride // span) if stride % span == 0 else _Part(role, size, 0, stride)
        for size, stride in runs
    ]


def _arranged(array: Array, own: Sequence[int], wanted: Sequence[int]) -> Array:
    """Its axes are the parts with the numbers `own`. Those that it lacks get a size of one."""
    array = transposed(array, [own.index(at) for at in wanted if at in own])
    return jnp.expand_dims(array, [axis for axis, at in enumerate(wanted) if at not in own])


def _ids_in(flat: Array, first: int, parts: Sequence[_Part], rows: Sequence[int]) -> Array:
    """What is known of each id, for each row."""
    own = [at for at in rows if parts[at].step != 0]
    if math.prod(parts[at].size for at in own) == flat.size and first == 0:
        own.sort(key=functools.cmp_to_key(lambda a, b: 1 if parts[a].step < parts[b].step else -1))
        return _arranged(flat.reshape([parts[at].size for at in own]), own, rows)
    view = Strided(first, tuple(((parts[at].size, parts[at].step),) for at in own))
    return _arranged(unsharded(flat, range(flat.ndim)).ravel()[view.indices(jnp)], own, rows)


def gathered_product(node: Node, inputs: Sequence[Any], values: Values) -> LayerCall:
    side, out = int(is_gathered(inputs[1])), node.outputs[0]
    # Beside a weight, gathered values are the input.
    require(is_gathered(inputs[1 - side]) or not is_reference(inputs[1 - side]))
    chosen: Reference = inputs[side]
    leaf: Gathered = chosen.leaf
    require(not chosen.picks)
    parts: list[_Part] = []
    of_x, of_weights = dict[int, range](), dict[int, range]()

    def add(new: Sequence[_Part]) -> range:
        parts.extend(new)
        return range(len(parts) - len(new), len(parts))

    # The parts are numbered as the result has them, after those that are summed.
    for role, axes in zip(("summed", "batch"), node.params["dimension_numbers"], strict=True):
        pairs = list(zip(axes[side], axes[1 - side], strict=True))
        for own, other in sorted(pairs) if role == "summed" else pairs:
            of_weights[own] = of_x[other] = add(_parts(chosen.view.axes[own], role, leaf.span))
    for at, role in enumerate(("left", "right")):
        for axis, size in enumerate(node.inputs[at].shape):
            if at == side and axis not in of_weights:
                add(_parts(chosen.view.axes[axis], role, leaf.span))
            elif at != side and axis not in of_x:
                of_x[axis] = add([_Part(role, size)])

    def strided(*roles: str) -> list[int]:
        return [at for at, own in enumerate(parts) if own.stride and own.role in roles]

    heads, inner, features = strided("batch"), strided("summed"), strided("left", "right")
    rows = [at for at in range(len(parts)) if at not in inner + features]
    in_x = [at for axis in sorted(of_x) for at in of_x[axis]]
    rows.sort(key=lambda at: (parts[at].role == "summed", at not in in_x))
    first, offset = divmod(chosen.view.offset, leaf.span)
    runs = [((own.size, own.stride),) for own in parts]
    groups = *([at] for at in heads), inner, features
    view = Strided(offset, tuple(runs)).regrouped(*groups)
    view = Strided(offset, (*leaf.stack, *view.axes))
    matrix = Operand.of(leaf.weight, view)
    # Many tiny matrices take less space as the entries of a table.
    count = math.prod(view.shape[:-2])
    require(min(matrix.shape) >= _SMALLEST_SIDE and count <= math.prod(matrix.shape))
    x = values(inputs[1 - side])

    def compute(spec: LayerSpec, state: State) -> list[Array]:
        state = jax.lax.stop_gradient(state) if chosen.stops_gradient else state
        numbers, is_inside = leaf.choice()
        ids = _ids_in(numbers, first, parts, rows)
        for at in heads:
            places = _arranged(jnp.arange(parts[at].size, dtype=np.int32), [at], rows)
            ids = ids * parts[at].size + places
        cut = [axis for axis, at in of_x.items() if len(at) != 1 or at[0] in inner]
        given = unsharded(x, cut).reshape([parts[at].size for at in in_x])
        given = _arranged(given, in_x, rows + inner)
        given = given.reshape(*given.shape[: len(rows)], matrix.shape[0])
        batch = [parts[at].size for at in rows]
        if is_inside is not None:
            is_inside = _ids_in(is_inside, first, parts, rows)
            ids = jnp.where(is_inside, ids, count if math.isnan(leaf.fill) else -1)
        ids, each = jnp.broadcast_to(ids, batch), jnp.broadcast_to(given, (*batch, matrix.shape[0]))
        y = multiply_by_experts(spec, state, each, ids, len(view.axes) - 2)
        if is_inside is not None and not math.isnan(leaf.fill):
            filled = (given.astype(np.float32) * leaf.fill).sum(-1, keepdims=True)
            y = jnp.where(is_inside[..., None], y, filled)
        kept = [at for at in rows if parts[at].role != "summed"]
        y = y.sum(range(len(kept), len(rows))) if kept != rows else y
        y = y.reshape(*batch[: len(kept)], *(parts[at].size for at in features)).astype(out.dtype)
        return [_arranged(y, kept + features, sorted(kept + features)).reshape(out.shape)]

    return _call(matrix, compute)


def _groups(sizes: Array, rows: Any) -> Array:
    """From `[..., G]` sizes, each row's group as `[..., rows]`. Negative for a row that is in none.

    A negative size can put a row in several groups. It then gets a number beyond the last.
    """
    count, ends = sizes.shape[-1], jax.lax.cumsum(sizes, sizes.ndim - 1)[..., None]
    places = jax.lax.broadcasted_iota(sizes.dtype, (*sizes.shape, rows), sizes.ndim)
    holds = (ends - sizes[..., None] <= places) & (places < ends)
    marks = jax.lax.broadcasted_iota(np.int32, holds.shape, sizes.ndim - 1) + count
    return jnp.where(holds, marks, 0).sum(-2, dtype=np.int32) - count


def ragged_product(node: Node, inputs: Sequence[Any], values: Values) -> LayerCall:
    """Only that whose rows are ragged has weights for each group."""
    numbers, weight, out = node.params["ragged_dot_dimension_numbers"], inputs[1], node.outputs[0]
    require(is_reference(weight) and not is_gathered(weight) and numbers.rhs_group_dimensions)
    require(node.params.get("group_offset") is None)
    (group,), (ragged,), view = (
        numbers.rhs_group_dimensions,
        numbers.lhs_ragged_dimensions,
        weight.view,
    )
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
        y = multiply_by_experts(spec, state, rows, ids, len(stack) + 1)
        return [y.reshape(out.shape).astype(out.dtype)]

    return _call(matrix, compute)
