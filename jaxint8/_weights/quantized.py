"""Defines the pytree node that replaces a quantized weight in a model's parameters."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core import Scope
from flax.core.meta import AxisMetadata

from jaxint8._graph.strided import Strided
from jaxint8._layers.kind import Fold, LayerSpec, Path, path_name
from jaxint8._layers.layer import HOOK, State, part_of, product_in
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.lazy import LazyArray
from jaxint8._ops.product import unsmoothed_matrix
from jaxint8._ops.sharding import unsharded
from jaxint8._ops.typed import MeshAxes, mesh_axes_of
from jaxint8._runtime.warning import warn


class FloatsGone(ValueError):
    """A call needs the values of a parameter that was folded into a quantized weight."""


class Part(NamedTuple):
    """Identifies one matmul of a layer, by the layer's spec and the matmul's number in it."""

    spec: LayerSpec
    number: int

    @property
    def blocks(self) -> tuple[Strided, ...]:
        return self.spec.sources[self.number].blocks

    @property
    def fold(self) -> Fold | None:
        return self.spec.sources[self.number].fold

    def matrix(self, state: State) -> Array:
        """Returns the dequantized matrix in float32, with shape `[*stack, K, N]`."""

        def one(own: State) -> Array:
            if HOOK in own:
                return own[HOOK].run(lambda all_: unsmoothed_matrix(all_[self.number]), None)
            return unsmoothed_matrix(product_in(self.spec, own, self.number))

        return functools.reduce(lambda mapped, _: jax.vmap(mapped), self.spec.stack, one)(state)


def _parts(path: Path, specs: Iterable[LayerSpec]) -> tuple[Part, ...]:
    return tuple(
        Part(spec, number)
        for spec in specs
        for number, source in enumerate(spec.sources)
        if source.path == path
    )


def _folds(path: Path, specs: Iterable[LayerSpec]) -> tuple[Fold, ...]:
    folds = (source.fold for spec in specs for source in spec.sources)
    return tuple(dict.fromkeys(fold for fold in folds if fold and path in fold.paths))


@functools.lru_cache(maxsize=256)
def uncovered(size: int, blocks: tuple[Strided, ...]) -> np.ndarray:
    """Returns the flat indices of an array's elements that lie in none of the blocks."""
    if any(block.distinct == size for block in blocks):
        return np.zeros(0, np.int32)
    unused = np.ones(size, bool)
    for block in blocks:
        unused[block.indices(np)] = False
    return np.flatnonzero(unused).astype(np.int32)


def _unused(size: int, parts: Sequence[Part]) -> np.ndarray:
    return uncovered(size, tuple(block for part in parts for block in part.blocks))


@struct.dataclass(eq=False, repr=False)
class QuantizedWeight(LazyArray):
    """A pytree of the packed matrices that were made of one array. Its contents are private.

    Code that uses it as an array gets the unpacked values, with a warning.

    Attributes:
        states: The packed arrays of each of `parts`.
        rest: The float elements that belong to no part. For an array that was folded into a
            computed weight, they are kept only if the model also reads them elsewhere.
        parts: The matmuls whose matrices were made of this array.
        folds: The computed weights that this array was folded into. The first array of a fold
            holds that fold's parts.
        mesh_axes: The array's explicit sharding. The packed matrices are whole on each device.
    """

    states: tuple[State, ...]
    rest: Array | None
    path: Path = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    parts: tuple[Part, ...] = struct.field(pytree_node=False, default=())
    folds: tuple[Fold, ...] = struct.field(pytree_node=False, default=())
    mesh_axes: MeshAxes = struct.field(pytree_node=False, default=())

    def with_layers(
        self, specs: Sequence[LayerSpec], states: Mapping[str, State]
    ) -> "QuantizedWeight":
        held = dict(zip(self.parts, self.states, strict=True))
        for part in _parts(self.path, specs):
            held[part] = part_of(part.spec, states[part.spec.name], part.number)
        folds = tuple(dict.fromkeys(self.folds + _folds(self.path, specs)))
        own = tuple(held.values()), self.rest, self.path, self.shape, self.dtype, tuple(held)
        return QuantizedParam(*own, folds, self.mesh_axes)

    @property
    def layers(self) -> list[tuple[Part, State]]:
        """The parts that are views of this array and not of a folded weight, with their states."""
        pairs = zip(self.parts, self.states, strict=True)
        return [(part, state) for part, state in pairs if part.fold not in self.folds]

    def folded(self, fold: Fold, shape: tuple[int, ...], dtype: np.dtype) -> "QuantizedWeight":
        """Returns the quantized weight that `fold` computed from this array and others."""
        own = [at for at, part in enumerate(self.parts) if part.fold == fold]
        states, parts = tuple(self.states[at] for at in own), tuple(self.parts[at] for at in own)
        return QuantizedWeight(states, None, self.path, shape, dtype, parts)

    @property
    def has_values(self) -> bool:
        parts = tuple(part for part, _ in self.layers)
        return self.rest is not None or (bool(parts) and not _unused(self.size, parts).size)

    def unpacked(self) -> jax.Array:
        if not self.has_values:
            name, weight = map(
                path_name, (self.path, (self.folds[0].paths[0] if self.folds else self.path))
            )
            raise FloatsGone(
                f"'{name}' was folded into a quantized weight, and its floats are gone. This call "
                "reads it in another way than calibration did, or with a parameter that has been "
                "replaced since. Put new parameters in the float model, and quantize that again. "
                f"To keep the floats, quantize with Rule({weight!r}, skip=True)."
            )
        # A fold does not follow its ingredients any more, so they must not be trained.
        rest = jax.lax.stop_gradient(self.rest) if self.folds else self.rest
        if not (parts := tuple(part for part, _ in self.layers)):
            return jnp.asarray(rest, self.dtype).reshape(self.shape)
        flat = jnp.zeros(self.size, self.dtype)
        if rest is not None:
            flat = flat.at[_unused(self.size, parts)].set(rest.astype(self.dtype))
        for part, state in self.layers:
            indices = jnp.concatenate([block.indices(jnp) for block in part.blocks], -1)
            flat = flat.at[indices].set(part.matrix(state).astype(self.dtype))
        return flat.reshape(self.shape)

    def warn_of_unpacking(self, how: str, remedy: str = "") -> None:
        if not any(HOOK in state for state in self.states):
            name = path_name(self.path)
            warn(
                f"'{name}' is quantized and is read {how}, so it is unpacked on every call, which "
                f"is slow. {remedy}To keep it in float, quantize with Rule({name!r}, skip=True)."
            )

    def __jax_array__(self) -> jax.Array:
        values = self.unpacked()
        if self.layers:
            self.warn_of_unpacking(
                "outside the quantized model's calls",
                "Pass these parameters to the model or function that was returned with them. ",
            )
        return values

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.dtype}{list(self.shape)})"


@struct.dataclass(eq=False, repr=False)
class QuantizedParam(QuantizedWeight, AxisMetadata[Any]):
    """A quantized weight that a float linen model can read too, which it does by unboxing it."""

    def unbox(self) -> Any:
        # `Module.param` needs the array's shape. Other callers only want to be rid of the boxes.
        if any(frame.f_code is Scope.param.__code__ for frame, _ in traceback.walk_stack(None)):
            return self.__jax_array__()
        return QuantizedWeight(*(getattr(self, own.name) for own in dataclasses.fields(self)))

    def replace_boxed(self, val: Any) -> Any:
        return val

    def add_axis(self, index: int, params: dict[Any, Any]) -> "QuantizedParam":
        return self

    remove_axis = add_axis


def is_quantized(leaf: Any) -> bool:
    return isinstance(leaf, QuantizedWeight)


def quantized_in(tree: Any) -> list[QuantizedWeight]:
    return list(filter(is_quantized, jax.tree.leaves(tree, is_quantized)))


def check_quantized(params: Any) -> None:
    if not quantized_in(params):
        raise ValueError(
            "These parameters have no quantized weights. Pass the ones that jaxint8.quantize or "
            "jaxint8.load returned with this model."
        )


def map_quantized(function: Callable[[QuantizedWeight], Any], tree: Any) -> Any:
    return jax.tree.map(lambda x: function(x) if is_quantized(x) else x, tree, is_leaf=is_quantized)


def _flat(array: Array) -> Array:
    return unsharded(array, range(array.ndim)).ravel()


def with_layers(
    path: Path, leaf: Any, specs: Sequence[LayerSpec], states: Any, needed: Container[Path]
) -> Any:
    """Returns a quantized weight for a leaf that some of these layers use, or else the leaf itself.

    The floats of a leaf that is folded are dropped, unless its path is in `needed`.
    """
    parts, folds = _parts(path, specs), _folds(path, specs)
    if not (parts or folds):
        return leaf
    if not is_quantized(leaf):
        if own := tuple(part for part in parts if not part.fold):
            unused = _unused(leaf.size, own)
            rest = _flat(leaf)[unused] if unused.size else None
        else:
            rest = _flat(leaf) if path in needed else None
        dtype, axes = jnp.result_type(leaf), mesh_axes_of(leaf)
        leaf = QuantizedWeight((), rest, path, leaf.shape, dtype, mesh_axes=axes)
    return leaf.with_layers(specs, states)
