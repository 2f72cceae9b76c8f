"""Builds the fused attention node: assigns roles to the axes, and describes the operands."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.attention_handler import AttentionCall, Fields
from jaxint8._fusion.attention_operands import Axes, Distance, Tensor, bare, is_cache
from jaxint8._fusion.cache_copies import copies_to_read
from jaxint8._fusion.masks import Relation, Truth
from jaxint8._fusion.positions import Positions, positions_of
from jaxint8._graph.casts import FLOATS
from jaxint8._graph.graph import Node
from jaxint8._graph.views import AxisLayout, NoMatch, View, atoms, require
from jaxint8._ops.sharding import is_split
from jaxint8._program.program import float_bits

_QUERY, _KEY, _DEPTH, _VALUE, _FIRST_BATCH = range(5)
_BIAS, _BIAS_AFTER_MASK, _MASK, _COMPARISON, _QUERY_TERM = range(5)
_NEVER = 2**31 - 1
_ROUNDED_FROM = 5  # Its place in the settings.


class Bias(NamedTuple):
    view: View
    factor: float
    after_mask: bool


@dataclasses.dataclass(frozen=True)
class Attention:
    """How the scores are computed. It mirrors `Scoring` and `QueryNumbers` in jobs/attention.h.

    The factors multiply the scale, the cap and the result. They and the sink may differ from one
    head or query to the next.
    """

    product: Node
    query: View
    key: View
    key_axes: AxisLayout
    depth_axes: AxisLayout
    scale: float
    cap: float = 0.0
    biases: tuple[Bias, ...] = ()
    conditions: tuple[Truth | Relation, ...] = ()
    fill: float | None = None
    fill_adds: bool = False
    rounded_from: int | None = None
    zeroes_masked: bool = False
    score_factors: tuple[View, ...] = ()
    cap_factors: tuple[View, ...] = ()
    sink: View | None = None
    result_factors: tuple[View, ...] = ()

    @property
    def query_terms(self) -> list[tuple[int, View]]:
        sinks = [self.sink] if self.sink else []
        kinds = self.score_factors, self.cap_factors, sinks, self.result_factors
        return [(kind, view) for kind, views in enumerate(kinds) for view in views]


def _roles(a: Attention, value: View, value_axes: AxisLayout, out: View) -> Axes:
    others = [axis for axis in out.axes if axis not in atoms(value_axes)]
    own = [axis for axis in others if axis not in a.key.axes + value.axes]
    # Any other axis that the keys lack, such as a group of heads, is a batch axis.
    own.sort(key=lambda axis: -axis.size if isinstance(axis.size, int) else -math.inf)
    batch = [[axis] for axis in others if axis not in own[:1]]
    axes = Axes([own[:1], a.key_axes, a.depth_axes, value_axes, *batch])
    # Devices divide the first axis among themselves, so it must be a batch axis.
    first = axes.numbers(out.axes)[:1]
    if is_split() and first == axes.numbers(a.query.axes)[:1] and first >= [_FIRST_BATCH]:
        (axes.lead,) = first
    return axes


def _sides(relation: Relation, axes: Axes) -> Iterator[tuple[int, Positions, Positions]]:
    """Yields ways to write the relation as `(relations, query side, key side)`, fastest first."""
    for own in (relation, relation.mirrored()):
        left, right = positions_of(own.left), positions_of(own.right)
        yield own.relations, left, right
        # As in `position - arange(slots) < window`.
        of_key = left.along(axes.runs[_KEY])
        if of_key.counts and not (right.stored or right.counts):
            rest = left.plus(of_key.times(-1)).plus(right.times(-1))
            if of_key.counts[-1][1] < 0:
                yield own.relations, rest, of_key.times(-1)
            yield own.mirrored().relations, rest.times(-1), of_key
    for own in (relation, relation.mirrored()):
        yield own.relations, Positions(own.left), Positions(own.right)


def _condition(condition: Truth | Relation, axes: Axes) -> Fields:
    if isinstance(condition, Relation):
        for relations, left, right in _sides(condition, axes):
            with contextlib.suppress(NoMatch):
                require(_KEY not in axes.numbers(left.axes))
                require(_QUERY not in axes.numbers(right.axes))
                return [_COMPARISON, relations, *left.fields(axes), *right.fields(axes)]
        condition = condition.whole
    view, wanted = condition
    return [_MASK, int(wanted), axes.typed(view, np.bool_, lambda x: jnp.asarray(x, bool))]


def _as_float32(view: View, axes: Axes) -> Tensor:
    return axes.typed(view, np.float32, lambda x: jnp.asarray(x, np.float32))


def _terms(a: Attention, axes: Axes) -> Iterator[int | Distance | Tensor]:
    for view, factor, after_mask in a.biases:
        yield _BIAS_AFTER_MASK if after_mask else _BIAS
        yield from (float_bits(factor), _as_float32(view, axes))
    for condition in a.conditions:
        yield from _condition(condition, axes)
    for kind, view in a.query_terms:
        require(not {_KEY, _DEPTH, _VALUE} & set(axes.numbers(view.axes)))
        is_float = view.value.dtype in FLOATS
        yield from (_QUERY_TERM, kind, axes.floats(view) if is_float else _as_float32(view, axes))


def set_rounding(node: Node, rounded_from: int | None) -> None:
    """Sets the number of keys from which an attention multiplies in bfloat16.

    None restores the number that it was fused with.
    """
    call = node.params["call"]
    if rounded_from is not None:
        settings = list(call.settings)
        settings[_ROUNDED_FROM] = rounded_from
        call = dataclasses.replace(call, settings=settings)
    node.run = call.node(node.params).run


def attention_node(
    a: Attention, value: View, value_axes: AxisLayout, out: View, backend: str
) -> Node:
    # Reading an operand may split an axis, which must happen before the roles are given out.
    sides = [side for own in a.conditions if isinstance(own, Relation) for side in own[:2]]
    compared = [axis for side in sides for axis in positions_of(side).axes]
    a, value = dataclasses.replace(a, query=bare(a.query), key=bare(a.key)), bare(value)
    axes = _roles(a, value, value_axes, out)
    operands = [*map(axes.floats, (a.query, a.key, value)), *_terms(a, axes)]
    tensors = [own for own in operands if isinstance(own, Tensor)]
    # An axis that no operand varies along would only repeat the work.
    read = {run.axis for own in tensors for run in own.runs}
    read |= set(axes.numbers(compared)) - {_KEY}
    require(all(number in read or not run for number, run in enumerate(axes.runs)))

    settings = [*map(float_bits, (a.scale, a.cap, a.fill or 0)), a.fill_adds, a.zeroes_masked]
    settings.append(_NEVER if a.rounded_from is None else a.rounded_from)
    settings.append(is_cache(a.key.value) and is_cache(value.value))
    sizes = axes.shape(range(len(axes.runs)))
    work = sizes[_QUERY] * sizes[_KEY] * (sizes[_DEPTH] + sizes[_VALUE])
    params = {
        "multiply_adds": work * math.prod(sizes[_FIRST_BATCH:]),
        "keys": sizes[_KEY],
        "copies": [own for view in (a.key, value) for own in copies_to_read(view, axes)],
    }
    return AttentionCall(axes, settings, operands, out, backend).node(params)
