"""Defers a gather of matrices from a stack, as in `w[ids]`, until its use is known.

A matmul with them is a mixture of experts. Any other use reads them by an embedding look-up.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._graph.graph import Node
from jaxint8._graph.strided import Runs, Strided
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import show_indices
from jaxint8._ops.sharding import on_current_mesh
from jaxint8._weights.reference import Reference, is_reference


class Choice(NamedTuple):
    """The matrix that each id picks and, if the gather fills, whether the id was in range."""

    numbers: Array
    is_inside: Array | None


@dataclasses.dataclass(frozen=True, eq=False)
class Gathered:
    """The result of a gather, as the leaf of a reference.

    A view of it has the strides of the weight inside each matrix. A step from one id to the next
    is a `span`, which is longer than any step inside the weight.

    Attributes:
        inputs: The gather's own operands, kept for any use but a matmul.
        axes: The axes of the weight that the ids index.
    """

    node: Node
    inputs: tuple[Any, ...]
    weight: Reference
    indices: Array
    axes: tuple[int, ...]

    @property
    def span(self) -> int:
        return 2 * math.prod(self.weight.leaf.shape) + 1

    @property
    def stack(self) -> tuple[Runs, ...]:
        return tuple(self.weight.view.axes[axis] for axis in self.axes)

    @property
    def fill(self) -> float:
        return float(self.node.params["fill_value"])

    def choice(self) -> Choice:
        """Returns the matrix that each id picks, clamping the indices as XLA does."""
        # A gather with an `out_sharding` was traced on another mesh than the product.
        params, indices = self.node.params, jnp.asarray(on_current_mesh(self.indices))
        indices = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
        shape, numbers = self.node.inputs[0].shape, params["dimension_numbers"]
        starts, inside = {}, jnp.ones(indices.shape[:-1], bool)
        for column, axis in enumerate(numbers.start_index_map):
            given, highest = indices[..., column], shape[axis] - params["slice_sizes"][axis]
            show_indices(given, highest + 1, wraps=False)
            starts[axis] = jnp.clip(given, 0, highest)
            inside &= starts[axis] == given
        mapped = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        for axis, along in zip(*mapped, strict=True):
            starts[axis] = jax.lax.broadcasted_iota(np.int32, inside.shape, along)
        flat = starts[self.axes[0]].astype(np.int32)
        for axis in self.axes[1:]:
            flat = flat * shape[axis] + starts[axis].astype(np.int32)
        return Choice(flat, inside if params["mode"].name == "FILL_OR_DROP" else None)


def is_gathered(operand: Any) -> bool:
    return is_reference(operand) and isinstance(operand.leaf, Gathered)


def _known_starts(node: Node) -> dict[int, int]:
    """Returns, by axis, the indices that are one constant for every id, as in `w[ids, 0]`."""
    axes, indices = node.params["dimension_numbers"].start_index_map, node.inputs[1]
    joined = indices.source.made_by("concatenate")
    by_column = joined and joined.outputs[0].shape[-1] == len(joined.inputs) == len(axes)
    if not (joined and by_column and joined.params["dimension"] == len(joined.inputs[0].shape) - 1):
        return {}
    pairs = zip(axes, joined.inputs, strict=True)
    return {axis: int(own.scalar) for axis, own in pairs if own.scalar is not None}


def gathered(node: Node, weight: Reference, operand: Reference, indices: Array) -> Reference:
    """Returns a reference to the result of a gather of matrices. Other gathers raise `NoMatch`.

    `weight` is the node's `operand`, or the fold that stands for it.
    """
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    view, known, axes = weight.view, _known_starts(node), []
    require(node.outputs[0].size != 0)
    for axis, (size, whole) in enumerate(zip(sizes, view.shape, strict=True)):
        is_indexed = axis in (*numbers.start_index_map, *numbers.operand_batching_dims)
        if is_indexed and axis not in known and size != whole and not view.repeats_along(axis):
            require(size == 1)
            axes.append(axis)
        else:
            view = view.sliced(axis, min(max(known.get(axis, 0), 0), whole - size), size)
    require(axes and sum(size != 1 for size in sizes) > 1)
    leaf = Gathered(node, (operand, indices), weight.seeing(view), indices, tuple(axes))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    inner = (() if at in axes else own for at, own in enumerate(view.axes) if at not in dropped)
    outer = (
        tuple((size, stride * leaf.span) for size, stride in own)
        for own in Strided.whole(jnp.shape(indices)[:-1]).axes
    )
    places = range(len(node.outputs[0].shape))
    found = tuple(next(inner if at in numbers.offset_dims else outer) for at in places)
    return Reference(leaf, Strided(view.offset, found))
