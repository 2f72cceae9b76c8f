"""The custom call for an attention that a rule has read. See xla_ffi/handlers/attention.cc."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.caches import Stored, is_cache, stored
from jaxint8._fusion.masks import Relation, Truth, varying_axes
from jaxint8._fusion.replacement import typed_as
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.identities import is_unsharded
from jaxint8._graph.views import Axis, AxisLayout, NoMatch, View, arranged, atoms, require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.custom_call import Result, Shared, custom_call
from jaxint8._ops.sharding import has_several_cpus
from jaxint8._program.program import float_bits

_BIAS, _BIAS_AFTER_MASK, _MASK, _COMPARISON = range(4)
_MOST_AXES = 12
_NEVER = 2**31 - 1


class Bias(NamedTuple):
    view: View
    factor: float
    after_mask: bool


@dataclasses.dataclass(frozen=True)
class Attention:
    """The scores, as `Scoring` in xla_ffi/kernels/kernels.h describes them."""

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


class _HandlerInput(NamedTuple):
    view: View
    axes: list[Axis]  # Those that the handler is given.
    convert: Callable[[Array], Array] = lambda array: array.astype(np.float32)
    heading: Sequence[int] = ()  # Comes before its axes in the description.


class _Roles:
    """The handler's axes. Each stands for a run of the graph's: query, key, depth, value, batch."""

    def __init__(self, a: Attention, value: View, value_axes: AxisLayout, out: View) -> None:
        others = [axis for axis in out.axes if axis not in atoms(value_axes)]
        own = [axis for axis in others if axis not in a.key.axes + value.axes]
        # Any other axis that the keys lack, such as a group of heads, is a batch axis.
        query = (
            [max(own, key=lambda axis: axis.size if isinstance(axis.size, int) else math.inf)]
            if own
            else []
        )
        self.runs = [query, atoms(a.key_axes), atoms(a.depth_axes), atoms(value_axes)]
        self.runs += [[axis] for axis in others if axis not in query]
        require(len(self.runs) < _MOST_AXES)

    def numbers(self, axes: AxisLayout) -> list[int]:
        """In the order of their first appearance, so that most arrays need no copy."""
        found = (next(n for n, run in enumerate(self.runs) if axis in run) for axis in axes)
        return list(dict.fromkeys(found))

    def layout(self, numbers: Sequence[int]) -> list[Axis]:
        return atoms(*(self.runs[number] for number in numbers))

    def shape(self, numbers: Sequence[int]) -> list[Any]:
        return [math.prod(axis.size for axis in self.runs[number]) for number in numbers]


def _condition(condition: Truth | Relation, roles: _Roles) -> Iterator[_HandlerInput]:
    if isinstance(condition, Relation):
        for own in (condition, condition.mirrored()):
            left, right = varying_axes(own.left), varying_axes(own.right)
            if set(left).isdisjoint(roles.runs[1]) and set(right).isdisjoint(roles.runs[0]):
                yield _HandlerInput(own.left, left, _as_int32, (_COMPARISON, own.relations))
                yield _HandlerInput(own.right, right, _as_int32)
                return
        condition = condition.whole
    view, wanted = condition
    yield _HandlerInput(view, view.axes, lambda x: x.astype(bool) if wanted else x == 0, (_MASK,))


def _as_int32(array: Array) -> Array:
    return array.astype(np.int32)


def _counted_now(value: Value) -> Value:
    """XLA would count out the keys' positions in a step of its own, for every layer."""
    if value.made_by("iota") and len(value.shape) == 1 and isinstance(value.size, int):
        return Value(value.aval, constant=np.arange(value.size, dtype=value.dtype))
    return value


def _operands(a: Attention, value: View, roles: _Roles) -> list[_HandlerInput]:
    operands = [_HandlerInput(view, view.axes) for view in (a.query, a.key, value)]
    for view, factor, after_mask in a.biases:
        heading = (_BIAS_AFTER_MASK if after_mask else _BIAS, float_bits(factor))
        operands.append(_HandlerInput(view, view.axes, heading=heading))
    return operands + [one for condition in a.conditions for one in _condition(condition, roles)]


def _in_place(
    operands: Sequence[_HandlerInput], axes: Any, roles: _Roles, lead: int
) -> dict[int, Stored]:
    """By their numbers, those of the keys and values that are caches and can be read so."""
    found = {}
    for at in (1, 2):
        # The description would not fit a device's share of the batch.
        if is_cache(operands[at].view) and not (lead in axes[at] and has_several_cpus()):
            with contextlib.suppress(NoMatch):
                found[at] = stored(operands[at].view, [roles.runs[number] for number in axes[at]])
    return found


def attention_node(
    a: Attention, value: View, value_axes: AxisLayout, out: View, backend: str
) -> Node:
    # Reading a comparison may split an axis, which must happen before the roles are given out.
    for condition in a.conditions:
        if isinstance(condition, Relation):
            varying_axes(condition.left), varying_axes(condition.right)
    roles = _Roles(a, value, value_axes, out)
    operands, out_axes = _operands(a, value, roles), roles.numbers(out.axes)
    require(all(is_unsharded(operand.view.value) for operand in operands))
    axes = [roles.numbers(operand.axes) for operand in operands]
    # An axis that no operand varies along would only repeat the work.
    require(
        set(range(len(roles.runs))) - {n for own in axes for n in own}
        <= {number for number, run in enumerate(roles.runs) if not run}
    )

    # Devices divide the first axis among themselves, so it must be a batch axis wherever it occurs.
    lead = out_axes[0] if out_axes else 0
    if lead < 4 or axes[0][:1] != [lead] or any(lead in own[1:] for own in axes):
        lead = len(roles.runs)
        roles.runs.append([])
        axes[0], out_axes = [lead, *axes[0]], [lead, *out_axes]

    description = [*map(float_bits, (a.scale, a.cap, a.fill or 0)), a.fill_adds]
    rounded_from = _NEVER if a.rounded_from is None else a.rounded_from
    description += [rounded_from, is_cache(a.key) and is_cache(value)]
    in_place, inputs = _in_place(operands, axes, roles, lead), []
    for at, (operand, own) in enumerate(zip(operands, axes, strict=True)):
        if cache := in_place.get(at):
            description += cache.description(own)
            inputs += [cache.array, *(start.value for start in cache.starts)]
        else:
            description += [*((0,) if at in (1, 2) else operand.heading), *own]
            inputs.append(_counted_now(operand.view.value))
        description += out_axes if at == 2 else []

    def run(*arrays: Array) -> list[Array]:
        given, pending = list[Array | Shared](), iter(arrays)
        for at, (operand, own) in enumerate(zip(operands, axes, strict=True)):
            array = next(pending)
            if cache := in_place.get(at):
                starts = [jnp.asarray(next(pending)) for _ in cache.starts]
                given += [Shared(array), *([Shared(cache.offset(starts))] if starts else [])]
                continue
            array = arranged(array, operand.view.layout, roles.layout(own))
            array = operand.convert(array).reshape(roles.shape(own))
            given.append(array if own[:1] == [lead] else Shared(array))
        (result,) = custom_call(
            "attention",
            given,
            [Result(tuple(roles.shape(out_axes[1:])))],
            backend,
            row_axes=len(axes[0]) - 1,
            description=np.array(description, np.int32),
        )
        return [typed_as(out.value, arranged(result, roles.layout(out_axes), out.layout))]

    sizes = roles.shape(range(len(roles.runs)))
    work = sizes[0] * sizes[1] * (sizes[2] + sizes[3]) * math.prod(sizes[4:])
    params = {"multiply_adds": work, "keys": sizes[1], "description": description}
    return Node("attention", inputs, run, params, fused={"attention": 1})
