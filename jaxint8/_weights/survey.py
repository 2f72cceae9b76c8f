"""The survey: traces a function, and finds the layers that it makes of its arrays."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxint8._graph.graph import Node
from jaxint8._graph.views import require
from jaxint8._layers.dense.kind import DENSE, EMBED
from jaxint8._layers.kind import Fold, LayerSpec, Path, Source
from jaxint8._numerics.arrays import Array, is_float, is_traced
from jaxint8._ops.typed import mesh_axes_of, struct
from jaxint8._weights.calls import LayerCall
from jaxint8._weights.folding import Folder
from jaxint8._weights.gathered import Gathered, is_gathered
from jaxint8._weights.interpreter import Interpreter
from jaxint8._weights.reference import Reference, is_reference

_EXPERTS = "each row reads only the expert that it chose"
_WHOLE_SEQUENCE = "the whole sequence is one call"
_STEP_BY_STEP = "one call for each step of a scan that was not recognised as an LSTM or GRU"
# A function of arrays by path. It returns its results, and the new values of the variables it sets.
Function = Callable[[dict[Path, Array]], tuple[Any, Mapping[Path, Array]]]


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Leaf:
    """A placeholder in one survey, for an array or for the `fold` that the array at `path` holds.

    Attributes:
        path: None for an array that the function closes over.
        is_weight: Whether layers may be made of it.
        folds: The folds that it is an ingredient of.
        is_needed: Whether its values have been asked for.
    """

    path: Path | None
    shape: tuple[int, ...]
    dtype: Any
    is_weight: bool = True
    folds: tuple[Fold, ...] = ()
    fold: Fold | None = None
    is_needed: bool = False
    has_values = True

    def unpacked(self) -> Array:
        self.is_needed = True
        return jnp.zeros(self.shape, self.dtype)

    def folded(self, fold: Fold, shape: tuple[int, ...], dtype: Any) -> "Leaf":
        return Leaf(self.path, shape, dtype, fold=fold)


class Found(NamedTuple):
    """The result of a survey.

    `notes` has the report's note for each layer. `readers` names the operation, other than a layer,
    that reads an array or one of its folds.
    """

    layers: list[LayerSpec]
    notes: dict[Path, str]
    readers: dict[tuple[Path, Fold | None], str]
    closed_over: list[str]
    needed: set[Path]  # The arrays whose own values are used.
    experts: set[Path]  # The layers in which each row chooses a slice of the stack.


def could_be_weights(leaf: Any) -> bool:
    is_matrix = len(leaf.shape) > 1 and 0 not in leaf.shape
    return is_matrix and is_float(leaf) and not isinstance(leaf, jax.Ref)


class Surveyor(Interpreter):
    def __init__(self, folder: Folder | None = None, sees_constants: bool = False) -> None:
        super().__init__(folder)
        self._sees_constants, self._constants = sees_constants, dict[int, Leaf]()
        self.layers: dict[LayerSpec, str | None] = {}  # The specs have no paths yet.
        self.experts: set[LayerSpec] = set()
        self._gathered: dict[tuple[Path, Fold | None], str] = {}  # What reads gathered matrices.
        self.look_ups: dict[Source, LayerSpec] = {}
        self.readers: dict[tuple[Path, Fold | None], str] = {}
        self.closed_over: dict[int, Leaf] = {}

    def enters(self, inputs: Sequence[Any]) -> bool:
        return self._sees_constants or super().enters(inputs)

    def _followed(self, operand: Any, constant: Any) -> Any:
        if not hasattr(constant, "shape") or is_traced(constant) or not could_be_weights(constant):
            return operand
        leaf = Leaf(None, constant.shape, jnp.result_type(constant))
        return Reference.to(self._constants.setdefault(id(constant), leaf))

    def step(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._sees_constants and not any(map(_is_parameter, inputs)):
            inputs = list(map(self._followed, inputs, (value.constant for value in node.inputs)))
        return super().step(node, inputs)

    def note_read(self, weight: Reference, reader: str) -> None:
        self.readers.setdefault((weight.leaf.path, weight.leaf.fold), reader)

    def note_gathered(self, matrices: Gathered, reader: str) -> None:
        leaf = matrices.weight.leaf
        self._gathered.setdefault((leaf.path, leaf.fold), reader)

    def apply(self, use: LayerCall, node: Node) -> Sequence[Array]:
        leaves = [matrix.weight.leaf for matrix in use.matrices]
        require(all(isinstance(leaf, Leaf) and leaf.is_weight for leaf in leaves))
        pairs = zip(leaves, use.matrices, strict=True)
        sources = tuple(Source(leaf.path, own.blocks, leaf.fold) for leaf, own in pairs)
        shapes, stack = tuple(own.shape for own in use.matrices), sources[0].blocks[0].shape
        dtype = jnp.result_type(*(leaf.dtype for leaf in leaves)).name
        spec = LayerSpec((), use.kind, shapes, stack[:-2], dtype, use.arrangement, sources)
        if use.kind is EMBED:
            self.look_ups[sources[0]] = spec
        elif constants := {id(leaf): leaf for leaf in leaves if leaf.path is None}:
            self.closed_over |= constants
            require(len(leaves) == 1)
        else:
            repeats = self.scans > len(spec.stack)
            note = _WHOLE_SEQUENCE if len(leaves) > 1 else _STEP_BY_STEP if repeats else None
            self.layers.setdefault(spec, note)
            self.experts |= {spec} if use.has_experts else set()
        return [jnp.zeros(value.shape, value.dtype) for value in node.outputs]

    def found(self, needed: set[Path]) -> Found:
        # A table becomes a layer if look-ups along one axis are all that is done with it.
        uses = collections.Counter(own.array for spec in self.layers for own in spec.sources)
        uses.update([*self.readers, *(source.array for source in self.look_ups)])
        tables = {
            at: spec
            for at, spec in self.look_ups.items()
            if uses[at.array] == 1 and at.path is not None
        }
        specs = [*self.layers, *tables.values()]
        used = [source.path for spec in specs for source in spec.sources]
        layers, notes, unserved = [], {}, self.look_ups.keys() - tables.keys()
        experts = set[Path]()
        for spec, path in zip(specs, _paths(specs, used), strict=True):
            if spec in self.experts:
                experts.add(path)
            if note := _EXPERTS if path in experts else self.layers.get(spec):
                notes[path] = note
            elif spec.kind is EMBED and (reader := self._gathered.get(spec.sources[0].array)):
                notes[path] = f"each call unpacks the matrices that {reader} reads from it"
            if spec.kind is DENSE and spec.sources[0] in unserved:
                unserved.remove(spec.sources[0])
                spec = dataclasses.replace(spec, kind=EMBED)
            layers.append(dataclasses.replace(spec, path=path))
        readers = {source.array: "a look-up" for source in unserved} | self.readers
        for array in readers.keys() & self._gathered.keys():
            readers[array] = f"{self._gathered[array]} after a gather"
        closed_over = [f"{own.dtype}{list(own.shape)}" for own in self.closed_over.values()]
        return Found(layers, notes, readers, closed_over, needed, experts)


def _is_parameter(operand: Any) -> bool:
    if is_gathered(operand):
        return _is_parameter(operand.leaf.weight)
    return isinstance(operand, Reference) and operand.leaf.path is not None


def _paths(specs: Sequence[LayerSpec], leaves: Sequence[Path]) -> list[Path]:
    """Names each layer by its weight's path, with a number added if several layers share it.

    A recurrent cell takes the path of its weights' parent, if that holds no other layer's weights.
    """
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


class Traced:
    """The program of one call, whose inputs are some arrays. Make and use it under a trace.

    Attributes:
        results: The shapes and dtypes of what the call returns.
        written: The variables that it sets.
    """

    def __init__(self, function: Function, arrays: Mapping[Path, Any]) -> None:
        self._types = {
            path: struct(own.shape, jax.dtypes.canonicalize_dtype(own.dtype), mesh_axes_of(own))
            for path, own in arrays.items()
        }

        def call(*given: Array) -> list[Array]:
            results, writes = function(dict(zip(arrays, given, strict=True)))
            self.written = list(writes)
            return [*writes.values(), *jax.tree.leaves(results)]

        self._program = jax.make_jaxpr(call)(*self._types.values())
        self.results = [
            (own.shape, own.dtype) for own in self._program.out_avals[len(self.written) :]
        ]

    def leaf(self, path: Path, **fields: Any) -> Leaf:
        return Leaf(path, self._types[path].shape, self._types[path].dtype, **fields)

    def run(self, surveyor: Surveyor, leaves: Mapping[Path, Leaf]) -> dict[Path, Any]:
        """Runs the surveyor on these leaves, and returns the new values of changed variables."""
        inputs = [
            Reference.to(leaves[path]) if path in leaves else jnp.zeros_like(own)
            for path, own in self._types.items()
        ]
        outputs, changes = surveyor.run(self._program, inputs), {}
        for path, output in zip(self.written, outputs, strict=False):
            own = surveyor.settled(output)
            is_back = is_reference(own) and getattr(own.leaf, "path", None) == path
            if not (is_back and own.is_in_order):
                surveyor.values(output, "the results")
            if not (is_back and own.is_in_order and own is output):
                changes[path] = own
        for output in outputs[len(self.written) :]:
            surveyor.values(output, "the results")
        return changes

    def survey(
        self,
        weights: Sequence[Path],
        folds: Sequence[Fold] = (),
        folder: Callable[[], Folder] = Folder,
        sees_constants: bool = False,
    ) -> Found:
        """Finds the layers that are made of these weights and these folds."""
        leaves = {path: self.leaf(path) for path in weights}
        for fold in folds:
            for path in fold.paths:
                leaves.setdefault(path, self.leaf(path, is_weight=False)).folds += (fold,)
        surveyor = Surveyor(folder() if folds else None, sees_constants)
        self.run(surveyor, leaves)
        return surveyor.found({path for path, leaf in leaves.items() if leaf.is_needed})
