"""The custom call of an attention and its caches' updates. See xla_ffi/handlers/attention.cc."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.attention_operands import Axes, Distance, Tensor, dense_runs
from jaxint8._fusion.replacement import typed_as
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.views import View, arranged
from jaxint8._numerics.arrays import Array
from jaxint8._ops import sharding
from jaxint8._ops.slices import as_index
from jaxint8._runtime import extension
from jaxint8._runtime.backend import BACKEND_CODES

# A part of the description, as its numbers and the tensors among them.
Fields = Sequence[int | Distance | Tensor]


class Cache(NamedTuple):
    """A KV cache that the attention call updates.

    `before` is the array that the `writes` update in place. `versions` are the graph's values after
    each write, the last of which is the call's result.
    """

    before: Tensor
    versions: tuple[Value, ...]
    writes: Fields


@dataclasses.dataclass(frozen=True, repr=False)
class AttentionCall:
    axes: Axes
    settings: Sequence[int]
    operands: Fields  # The queries, keys and values, and then the terms.
    out: View
    backend: str
    caches: tuple[Cache, ...] = ()

    def __repr__(self) -> str:
        """Returns text that is equal for calls that differ only in their arrays."""
        numbers = [own for own in self.operands if not isinstance(own, Tensor)]
        return f"AttentionCall({self.settings}, {numbers}, {len(self.caches)} caches)"

    def _fields(self) -> Iterator[int | Distance | Tensor]:
        yield len(self.caches)
        yield from (field for cache in self.caches for field in cache.writes)
        yield from self.settings
        yield from Tensor(self.out.value, dense_runs(self.axes.numbers(self.out.axes))).description
        yield from self.operands

    def _encoded(self) -> tuple[list[int | Distance], list[Tensor]]:
        """Returns the description for the handler, and the operands in the order that it reads."""
        results = {own: n for n, cache in enumerate(self.caches, 1) for own in cache.versions}
        description, operands = list[int | Distance](), [cache.before for cache in self.caches]
        for field in self._fields():
            if not isinstance(field, Tensor):
                description.append(field)
                continue
            result = 0 if field.is_copy else results.get(field.array, 0)
            description += [result, *field.description]
            operands += [] if result else [field]
            operands += [_index(start.at.value, start.highest) for start in field.starts]
        return description, operands

    @property
    def inputs(self) -> list[Value]:
        """The call's inputs. Queries come first, as their size tells which are activations."""
        queries = next(own for own in self.operands if isinstance(own, Tensor))
        given = [own.array for own in self._encoded()[1]]
        return sorted(dict.fromkeys(given), key=lambda value: value is not queries.array)

    def _call(self, fields: list[int | Distance], first: Tensor, *arrays: Array) -> Sequence[Array]:
        """Calls the handler on one device's rows. `arrays[0]` holds the tensor `first`."""
        shape, share = self.axes.shape(self.axes.numbers(self.out.axes)), (1, 1)
        if self.axes.lead is not None:
            share = shape[0], arrays[0].shape[first.row_axis or 0]
            shape[0] = share[1]
        description = [
            number
            for own in fields
            for number in (own.numbers(*share) if isinstance(own, Distance) else [own])
        ]
        results = [jax.ShapeDtypeStruct(shape, self.out.value.dtype)]
        results += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[: len(self.caches)]]
        aliases = {at: at + 1 for at in range(len(self.caches))}
        call = jax.ffi.ffi_call(
            extension.target("attention"), results, input_output_aliases=aliases
        )
        attributes = {
            "backend": np.int32(BACKEND_CODES[self.backend]),
            "description": np.array(description, np.int32),
        }
        outputs = call(*sharding.vary_like(arrays, arrays), **attributes)
        return tuple(sharding.vary_like(outputs, arrays))

    def node(self, params: dict[str, Any]) -> Node:
        """Returns the call as a node, whose outputs are the result and then the caches."""
        (description, operands), inputs = self._encoded(), self.inputs

        def call(*arrays: Array) -> Sequence[Array]:
            return self._call(description, operands[0], *arrays)

        def run(*given: Array) -> list[Array]:
            known = dict(zip(inputs, given, strict=True))
            arrays = [(own.prepare or jnp.asarray)(known[own.array]) for own in operands]
            if self.axes.lead is None:
                result, *caches = call(*arrays)
            else:
                starts = [own.row_axis for own in operands]
                updated = (own or 0 for own in starts[: len(self.caches)])
                batches = sharding.Batches(starts, 1, [0, *updated])
                result, *caches = sharding.partitioned(call, arrays, batches)
            layout = self.axes.layout(self.axes.numbers(self.out.axes))
            result = typed_as(self.out.value, arranged(result, layout, self.out.layout))
            return [result, *map(typed_as, (cache.versions[-1] for cache in self.caches), caches)]

        return Node("attention", inputs, run, params | {"call": self}, fused={"attention": 1})


def _index(value: Value, highest: int) -> Tensor:
    return Tensor(value, (), prepare=lambda index: as_index(index, highest))
