"""Finds the layers that a function makes of some arrays."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxint8._graph.graph import Node
from jaxint8._graph.views import require
from jaxint8._layers.dense.kind import DENSE, EMBED
from jaxint8._layers.kind import LayerSpec, Path, Source
from jaxint8._numerics.arrays import Array, is_float, is_traced
from jaxint8._weights.interpreter import Interpreter
from jaxint8._weights.reference import Reference
from jaxint8._weights.uses import LayerCall

_WHOLE_SEQUENCE = "the whole sequence is one call"
_STEP_BY_STEP = "one call for each step of a scan that was not recognised as an LSTM or GRU"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Leaf:
    path: Path | None  # None for an array that the function closes over.
    shape: tuple[int, ...]
    dtype: Any

    def unpacked(self) -> Array:
        return jnp.zeros(self.shape, self.dtype)


class Found(NamedTuple):
    """`notes` are by layer. `readers` says what else reads a leaf."""

    layers: list[LayerSpec]
    notes: dict[Path, str]
    readers: dict[Path, str]
    closed_over: list[str]


def could_be_weights(leaf: Any) -> bool:
    is_matrix = len(leaf.shape) > 1 and 0 not in leaf.shape
    return is_matrix and is_float(leaf) and not isinstance(leaf, jax.Ref)


class _Surveyor(Interpreter):
    def __init__(self, sees_constants: bool) -> None:
        super().__init__()
        self._sees_constants, self._constants = sees_constants, dict[int, _Leaf]()
        self.layers: dict[LayerSpec, str | None] = {}  # They have no paths yet.
        self.look_ups: dict[Source, LayerSpec] = {}
        self.readers: dict[Path, str] = {}
        self.closed_over: dict[int, _Leaf] = {}

    def enters(self, inputs: Sequence[Any]) -> bool:
        return self._sees_constants or super().enters(inputs)

    def _followed(self, operand: Any, constant: Any) -> Any:
        if not hasattr(constant, "shape") or is_traced(constant) or not could_be_weights(constant):
            return operand
        leaf = _Leaf(None, constant.shape, jnp.result_type(constant))
        return Reference.to(self._constants.setdefault(id(constant), leaf))

    def step(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._sees_constants and not any(map(_is_parameter, inputs)):
            inputs = list(map(self._followed, inputs, (value.constant for value in node.inputs)))
        return super().step(node, inputs)

    def note_read(self, weight: Reference, reader: str) -> None:
        self.readers.setdefault(weight.leaf.path, reader)

    def apply(self, use: LayerCall, node: Node) -> Sequence[Array]:
        leaves = [matrix.weight.leaf for matrix in use.matrices]
        sources = tuple(Source(own.weight.leaf.path, own.blocks) for own in use.matrices)
        shapes, stack = tuple(own.shape for own in use.matrices), sources[0].blocks[0].shape
        dtype = jnp.result_type(*(leaf.dtype for leaf in leaves)).name
        spec = LayerSpec((), use.kind, shapes, stack[:-2], dtype, use.arrangement, sources)
        if use.kind is EMBED:
            self.look_ups[sources[0]] = spec
        elif constants := {id(leaf): leaf for leaf in leaves if leaf.path is None}:
            self.closed_over |= constants
            require(len(leaves) == 1)
        else:
            repeats = self.scans > len(use.matrices[0].weight.picks)
            note = _WHOLE_SEQUENCE if len(leaves) > 1 else _STEP_BY_STEP if repeats else None
            self.layers.setdefault(spec, note)
        return [jnp.zeros(value.shape, value.dtype) for value in node.outputs]


def _is_parameter(operand: Any) -> bool:
    return isinstance(operand, Reference) and operand.leaf.path is not None


def _paths(specs: Sequence[LayerSpec], leaves: Sequence[Path]) -> list[Path]:
    """A layer has its weight's path, and a number if it shares that. A cell has its container's."""
    firsts = [spec.sources[0].path for spec in specs]
    counts, paths = collections.Counter(firsts), []
    for at, (spec, path) in enumerate(zip(specs, firsts, strict=True)):
        if counts[path] > 1:
            path = (*path, str(firsts[:at].count(path)))
        elif len(spec.sources) > 1 and len(path) > 1:
            neighbours = {leaf for leaf in leaves if leaf[: len(path) - 1] == path[:-1]}
            path = path[:-1] if neighbours == {source.path for source in spec.sources} else path
        paths.append(path)
    return paths


def find_layers(
    function: Callable[[dict[Path, Array]], Any], arrays: Mapping[Path, Any], sees_constants: bool
) -> Found:
    """Call it under a trace. `arrays` need only shapes and dtypes."""
    leaves = [_Leaf(path, array.shape, jnp.result_type(array)) for path, array in arrays.items()]
    program = jax.make_jaxpr(lambda *given: function(dict(zip(arrays, given, strict=True))))(
        *(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    )
    surveyor = _Surveyor(sees_constants)
    for result in surveyor.run(program, list(map(Reference.to, leaves))):
        surveyor.values(result, "the results")

    # A table becomes a layer if look-ups along one axis are all that is done with it.
    uses = collections.Counter(own.path for spec in surveyor.layers for own in spec.sources)
    uses.update([*surveyor.readers, *(source.path for source in surveyor.look_ups)])
    tables = {
        at: spec
        for at, spec in surveyor.look_ups.items()
        if uses[at.path] == 1 and at.path is not None
    }
    specs = [*surveyor.layers, *tables.values()]
    used = [source.path for spec in specs for source in spec.sources]
    layers, notes, unserved = [], {}, surveyor.look_ups.keys() - tables.keys()
    for spec, path in zip(specs, _paths(specs, used), strict=True):
        if note := surveyor.layers.get(spec):
            notes[path] = note
        if spec.kind is DENSE and spec.sources[0] in unserved:
            unserved.remove(spec.sources[0])
            spec = dataclasses.replace(spec, kind=EMBED)
        layers.append(dataclasses.replace(spec, path=path))
    readers = {source.path: "a look-up" for source in unserved} | surveyor.readers
    closed_over = [f"{own.dtype}{list(own.shape)}" for own in surveyor.closed_over.values()]
    return Found(layers, notes, readers, closed_over)
