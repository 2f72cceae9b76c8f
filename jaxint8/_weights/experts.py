"""Recognises a matmul with gathered matrices, `x @ w[ids]`, as a mixture of experts.

It makes the same stacked layer as a batched matmul with all the experts, so both can share it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.transposes import transposed
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.strided import Runs, Strided
from jaxint8._graph.views import require
from jaxint8._layers.dense.kind import DENSE, multiply_by_experts, multiply_by_slice
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import State
from jaxint8._numerics.arrays import Array
from jaxint8._ops.sharding import unsharded
from jaxint8._weights.calls import LayerCall, Operand, Values
from jaxint8._weights.gathered import Gathered, is_gathered
from jaxint8._weights.reference import Reference, is_reference

_SMALLEST_SIDE = 8


class _Part(NamedTuple):
    """An axis of a product, or a part of one that a reshape merged.

    Attributes:
        role: "batch", "summed", or "free" for an axis that only that operand has.
        step: Its stride among the ids, or 0 if they do not vary along it.
        stride: Its stride inside an expert's weights, or 0 if they do not vary along it.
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
    """Transposes an array whose axes are the parts `own` to `wanted`. Missing parts get size 1."""
    array = transposed(array, [own.index(at) for at in wanted if at in own])
    return jnp.expand_dims(array, [axis for axis, at in enumerate(wanted) if at not in own])


class _Axes:
    """The parts of a product's axes, numbered with the summed ones first, then in result order.

    Attributes:
        of_x: For each axis of the input, its parts.
        heads, inner, features: The parts that the weights vary along as a batch, as K and as N.
        rows: All but K and N. The last ones may still have to be summed.
    """

    def __init__(self, node: Node, side: int, chosen: Reference) -> None:
        self.parts: list[_Part] = []
        self.first_id, self.offset = divmod(chosen.view.offset, span := chosen.leaf.span)
        of_x, shared = dict[int, range](), set[int]()
        for role, axes in zip(("summed", "batch"), node.params["dimension_numbers"], strict=True):
            pairs = list(zip(axes[side], axes[1 - side], strict=True))
            for own, other in sorted(pairs) if role == "summed" else pairs:
                of_x[other] = self._add(_parts(chosen.view.axes[own], role, span))
                shared.add(own)
        for at, operand in enumerate(node.inputs):
            for axis, size in enumerate(operand.shape):
                if at == side and axis not in shared:
                    self._add(_parts(chosen.view.axes[axis], "free", span))
                elif at != side and axis not in of_x:
                    of_x[axis] = self._add([_Part("free", size)])
        self.of_x = [of_x[axis] for axis in sorted(of_x)]
        self.heads, self.inner, self.features = (
            [at for at, own in enumerate(self.parts) if own.stride and own.role == role]
            for role in ("batch", "summed", "free")
        )
        self._in_x = [at for own in self.of_x for at in own]
        self.rows = [at for at in range(len(self.parts)) if at not in self.inner + self.features]
        self.rows.sort(key=lambda at: (self.parts[at].role == "summed", at not in self._in_x))

    def _add(self, parts: Sequence[_Part]) -> range:
        self.parts += parts
        return range(len(self.parts) - len(parts), len(self.parts))

    def sizes(self, numbers: Sequence[int]) -> list[Any]:
        return [self.parts[at].size for at in numbers]

    def matrices(self, stack: Sequence[Runs]) -> Strided:
        whole = Strided(self.offset, tuple(((own.size, own.stride),) for own in self.parts))
        view = whole.regrouped(*([at] for at in self.heads), self.inner, self.features)
        return Strided(self.offset, (*stack, *view.axes))

    def input(self, x: Array) -> Array:
        """Rearranges the input to `[*rows, K]`, with a size of 1 on the axes where it repeats."""
        cut = [axis for axis, own in enumerate(self.of_x) if len(own) != 1 or own[0] in self.inner]
        x = unsharded(x, cut).reshape(self.sizes(self._in_x))
        x = _arranged(x, self._in_x, self.rows + self.inner)
        return x.reshape(*x.shape[: len(self.rows)], math.prod(self.sizes(self.inner)))

    def by_row(self, by_id: Array) -> Array:
        """Rearranges an array with an element for each id to one that broadcasts to `[*rows]`."""
        steps = {at: self.parts[at].step for at in self.rows if self.parts[at].step != 0}
        if math.prod(self.sizes(list(steps))) == by_id.size and self.first_id == 0:
            order = sorted(steps, key=steps.__getitem__, reverse=True)
            return _arranged(by_id.reshape(self.sizes(order)), order, self.rows)
        view = Strided(self.first_id, tuple(((self.parts[at].size, steps[at]),) for at in steps))
        some = unsharded(by_id, range(by_id.ndim)).ravel()[view.indices(jnp)]
        return _arranged(some, list(steps), self.rows)

    def slices(self, numbers: Array) -> Array:
        """Returns each row's flat index into the stack, whose last axes are the heads."""
        ids = self.by_row(numbers)
        for at, size in zip(self.heads, self.sizes(self.heads), strict=True):
            ids = ids * size + _arranged(jnp.arange(size, dtype=np.int32), [at], self.rows)
        return ids

    def result(self, y: Array, out: Value) -> Array:
        """Turns `[*rows, N]` into the node's output, summing over any rows that are contracted."""
        kept = [at for at in self.rows if self.parts[at].role != "summed"]
        y = y.sum(range(len(kept), len(self.rows))) if kept != self.rows else y
        kept += self.features
        y = y.reshape(self.sizes(kept)).astype(out.dtype)
        return _arranged(y, kept, sorted(kept)).reshape(out.shape)


def gathered_product(node: Node, inputs: Sequence[Any], values: Values) -> LayerCall:
    side = int(is_gathered(inputs[1]))
    chosen, other = inputs[side], inputs[1 - side]
    # If the other operand is a weight too, the gathered values are the input, and not experts.
    require((is_gathered(other) or not is_reference(other)) and not chosen.picks)
    leaf: Gathered = chosen.leaf
    axes = _Axes(node, side, chosen)
    view = axes.matrices(leaf.stack)
    matrix, stack = Operand.of(leaf.weight, view), view.shape[:-2]
    # Many tiny matrices take less space as the entries of a table.
    require(min(matrix.shape) >= _SMALLEST_SIDE and math.prod(stack) <= math.prod(matrix.shape))
    # One matrix for all the rows, as of `take(w, layer)`, is a plain layer, which can be fused.
    is_one = math.prod(jnp.shape(leaf.indices)[:-1]) == 1 and not axes.heads
    x = values(other)

    def compute(spec: LayerSpec, state: State) -> list[Array]:
        state = jax.lax.stop_gradient(state) if chosen.stops_gradient else state
        (numbers, is_inside), given, batch = leaf.choice(), axes.input(x), axes.sizes(axes.rows)
        is_inside = None if is_inside is None else axes.by_row(is_inside)
        ids, fills_nan = axes.slices(numbers), is_inside is not None and math.isnan(leaf.fill)
        rows = jnp.broadcast_to(given, (*batch, matrix.shape[0]))
        if is_one:
            y = multiply_by_slice(spec, state, rows, numbers.reshape(()), len(stack))
            if is_inside is not None and fills_nan:
                y += jnp.where(is_inside.reshape(()), 0, np.float32("nan"))
        else:
            if is_inside is not None:
                ids = jnp.where(is_inside, ids, math.prod(stack) if fills_nan else -1)
            y = multiply_by_experts(spec, state, rows, jnp.broadcast_to(ids, batch), len(stack))
        if is_inside is not None and not fills_nan:
            filled = (given.astype(np.float32) * leaf.fill).sum(-1, keepdims=True)
            y = jnp.where(is_inside[..., None], y, filled)
        return [axes.result(y, node.outputs[0])]

    return LayerCall.plain(DENSE, matrix, compute)._replace(has_experts=not is_one)
