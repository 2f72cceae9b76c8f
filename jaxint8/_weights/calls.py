"""Describes a node of a traced program as the call of a layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxint8._graph.strided import Strided
from jaxint8._graph.views import require
from jaxint8._layers.dense.kind import leading_axes
from jaxint8._layers.kind import Description, Kind, LayerSpec
from jaxint8._layers.layer import State
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.layout import MOST_DEPTH
from jaxint8._weights.reference import Reference

Values = Callable[[Any], Array]  # Computes an operand that may be a weight itself.


class Operand(NamedTuple):
    """The weights of one matmul, as blocks of columns like those of a `Source`."""

    weight: Reference
    blocks: tuple[Strided, ...]

    @classmethod
    def of(cls, weight: Reference, *views: Strided, least_depth: int = 2) -> "Operand":
        blocks = tuple(map(weight.stacked, views))
        require(all(stride for block in blocks for _, stride in block.runs))
        require(least_depth <= blocks[0].shape[-2] <= MOST_DEPTH and blocks[0].shape[-1] > 1)
        return cls(weight, blocks)

    @property
    def shape(self) -> tuple[int, int]:
        return self.blocks[0].shape[-2], sum(block.shape[-1] for block in self.blocks)


class LayerCall(NamedTuple):
    """A node that a quantized layer of this `kind`, made of these `matrices`, can replace.

    Attributes:
        compute: Returns the node's outputs, given the layer's state at the picked indices.
        has_experts: Whether each row chooses its own slice of the stacked weights.
    """

    kind: Kind
    matrices: tuple[Operand, ...]
    arrangement: Description
    compute: Callable[[LayerSpec, State], list[Array]]
    has_experts: bool = False

    @classmethod
    def plain(cls, kind: Kind, matrix: Operand, compute: Callable[..., list[Array]]) -> "LayerCall":
        return cls(kind, (matrix,), leading_axes(matrix.shape[:1], matrix.shape[1:]), compute)
