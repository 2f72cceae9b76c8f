"""What stands in the parameters in place of a weight that was quantized."""

import functools
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core import Scope
from flax.core.meta import AxisMetadata

from jaxint8._graph.strided import Strided
from jaxint8._layers.kind import LayerSpec, Path, path_name
from jaxint8._layers.layer import HOOK, State, part_of, product_in
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.lazy import LazyArray
from jaxint8._ops.product import unsmoothed_matrix
from jaxint8._runtime.warning import warn


class Part(NamedTuple):
    """One product of a layer."""

    spec: LayerSpec
    number: int

    @property
    def blocks(self) -> tuple[Strided, ...]:
        return self.spec.sources[self.number].blocks

    def matrix(self, state: State) -> Array:
        """In float32, `[*stack, K, N]`."""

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


@functools.lru_cache(maxsize=256)
def _unused(size: int, parts: Sequence[Part]) -> np.ndarray:
    """The indices of the elements that no product holds."""
    blocks = [block for part in parts for block in part.blocks]
    if any(block.distinct == size for block in blocks):
        return np.zeros(0, np.int32)
    unused = np.ones(size, bool)
    for block in blocks:
        unused[block.indices(np)] = False
    return np.flatnonzero(unused).astype(np.int32)


@struct.dataclass(eq=False, repr=False)
class QuantizedWeight(LazyArray):
    """A pytree of the packed matrices that were made of one array. Its contents are private.

    Code that takes it for the array gets the unpacked values, with a warning.
    """

    states: tuple[State, ...]  # For each part.
    rest: Array | None  # The elements that no part holds.
    path: Path = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    parts: tuple[Part, ...] = struct.field(pytree_node=False, default=())

    def with_layers(
        self, specs: Iterable[LayerSpec], states: Mapping[str, State]
    ) -> "QuantizedWeight":
        parts = _parts(self.path, specs)
        own = tuple(part_of(spec, states[spec.name], number) for spec, number in parts)
        return QuantizedParam(own, self.rest, self.path, self.shape, self.dtype, parts)

    def unpacked(self) -> jax.Array:
        flat = jnp.zeros(self.size, self.dtype)
        if self.rest is not None:
            flat = flat.at[_unused(self.size, self.parts)].set(self.rest.astype(self.dtype))
        for part, state in zip(self.parts, self.states, strict=True):
            indices = jnp.concatenate([block.indices(jnp) for block in part.blocks], -1)
            flat = flat.at[indices].set(part.matrix(state).astype(self.dtype))
        return flat.reshape(self.shape)

    def warn_of_unpacking(self, how: str) -> None:
        if not any(HOOK in state for state in self.states):
            name = path_name(self.path)
            warn(
                f"'{name}' is in INT8 and is read {how}, so it is unpacked on every call, which is "
                f"slow. To keep it in float, quantize with Rule({name!r}, skip=True)."
            )

    def __jax_array__(self) -> jax.Array:
        self.warn_of_unpacking("outside the quantized model's calls")
        return self.unpacked()

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.dtype}{list(self.shape)})"


@struct.dataclass(eq=False, repr=False)
class QuantizedParam(QuantizedWeight, AxisMetadata[Any]):
    """A quantized weight that a float linen model can read too, which it does by unboxing it."""

    def unbox(self) -> Any:
        # `Module.param` needs the array's shape. Other callers only want to be rid of the boxes.
        if any(frame.f_code is Scope.param.__code__ for frame, _ in traceback.walk_stack(None)):
            return self.__jax_array__()
        return QuantizedWeight(
            self.states, self.rest, self.path, self.shape, self.dtype, self.parts
        )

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


def with_layers(path: Path, leaf: Any, specs: Sequence[LayerSpec], states: Any) -> Any:
    """The leaf as it is, unless some of these layers are made of it."""
    if not (parts := _parts(path, specs)):
        return leaf
    if not is_quantized(leaf):
        unused = _unused(leaf.size, parts)
        rest = leaf.ravel()[unused] if unused.size else None
        leaf = QuantizedWeight((), rest, path, leaf.shape, jnp.result_type(leaf))
    return leaf.with_layers(specs, states)
