"""The interpreter that runs each use of a weight on the layer that was made for it."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxint8._graph.graph import Node
from jaxint8._graph.views import NoMatch, require
from jaxint8._layers.dense.kind import slice_at
from jaxint8._layers.layer import HOOK
from jaxint8._numerics.arrays import Array
from jaxint8._ops.sharding import on_current_mesh
from jaxint8._runtime.backend import active_backend
from jaxint8._weights.calls import LayerCall
from jaxint8._weights.crossing import Parcel, packed
from jaxint8._weights.deferred import is_deferred
from jaxint8._weights.folding import Folder
from jaxint8._weights.gathered import is_gathered
from jaxint8._weights.interpreter import NO_MATCH, Interpreter
from jaxint8._weights.quantized import FloatsGone, QuantizedWeight, is_quantized
from jaxint8._weights.reference import Detached, Reference, is_reference
from jaxint8._weights.uses import rows_in


def _is_too_small_for_a_layer(node: Node, weight: Reference) -> bool:
    """Whether the node's result is smaller than every matrix of the weight's layers."""
    leaf = weight.leaf
    sizes = (math.prod(block.shape[-2:]) for part, _ in leaf.layers for block in part.blocks)
    is_calibrating = any(HOOK in state for state in leaf.states)
    return not is_calibrating and node.outputs[0].size < min(sizes, default=0)


class InInt8(Interpreter):
    def __init__(self, weights: Sequence[QuantizedWeight]) -> None:
        super().__init__(Folder() if any(own.folds for own in weights) else None)

    def apply(self, use: LayerCall, node: Node) -> Sequence[Array]:
        require(all(is_quantized(own.weight.leaf) for own in use.matrices))
        held = [
            {
                spec: jax.lax.stop_gradient(state) if weight.stops_gradient else state
                for (spec, own), state in weight.leaf.layers
                if own == number and spec.sources[number].blocks == blocks
            }
            for number, (weight, blocks) in enumerate(use.matrices)
        ]
        for spec in held[0]:
            fits = (spec.arrangement, spec.kind.gates) == (use.arrangement, use.kind.gates)
            if fits and all(spec in own for own in held):
                state = {key: value for own in held for key, value in own[spec].items()}
                state = on_current_mesh(state)
                for _, index in use.matrices[0].weight.picks:
                    state = jax.tree.map(functools.partial(slice_at, index), state)
                return use.compute(spec, state)
        raise NoMatch

    def note_read(self, weight: Reference, reader: str) -> None:
        if weight.leaf.layers:
            weight.leaf.warn_of_unpacking(f"as values, by {reader}")

    def step(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        is_cut = node.name in ("slice", "dynamic_slice") and is_reference(inputs[0])
        with contextlib.suppress(*NO_MATCH):
            if (
                is_cut
                and is_quantized(inputs[0].leaf)
                and _is_too_small_for_a_layer(node, inputs[0])
            ):
                return self.in_place_of(node, rows_in(node, inputs))
        return super().step(node, inputs)


def _compiles(node: Node) -> bool:
    """Whether JAX compiles the node's replacement as a whole, even outside `jit`."""
    return node.name in ("jit", "scan", "while", "cond", "shard_map")


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _compiled(
    node: Detached, backend: str, given: Parcel, leaves: list[Any], donated: dict[int, Array]
) -> Parcel:
    inputs = [donated.get(at, own) for at, own in enumerate(given.opened(leaves))]
    parcel, held = packed(InInt8(leaves).step(node, inputs), leaves)
    require(len(held) == len(leaves))  # Work that is put off cannot leave a compiled call.
    return parcel


class Eagerly(InInt8):
    """The interpreter for a call outside `jit`. It compiles no more often than the float model.

    A rebuilt loop is new to JAX on every call, so it is compiled under the original as its key.
    """

    def step(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        if not (_compiles(node) and self.enters(inputs)):
            return super().step(node, inputs)
        operands = inputs if node.name == "jit" else list(map(self.settled, inputs))
        if not any(is_deferred(own) or is_gathered(own) for own in operands):
            # A fold may need a constant that is an operand here, and would be traced.
            with contextlib.suppress(FloatsGone, NoMatch):
                return self._as_one_call(node, operands)
        return super().step(node, inputs)

    def _as_one_call(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        donated = {
            at: inputs[at]
            for at, is_donated in enumerate(node.params.get("donated_invars", ()))
            # An operand that the call only returned has gained a second user, so it is not donated.
            if is_donated and not is_reference(inputs[at]) and len(node.inputs[at].users) == 1
        }
        given, leaves = packed([None if at in donated else own for at, own in enumerate(inputs)])
        return _compiled(Detached(node), active_backend(), given, leaves, donated).opened(leaves)
