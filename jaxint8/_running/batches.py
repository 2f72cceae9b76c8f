"""Reads batches in any accepted form, and turns them into the arguments of a call."""

import contextlib
import copy
import hashlib
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxint8._models.api import Arguments
from jaxint8._numerics.arrays import is_traced

_PLAIN = (bool, int, float, complex, str, bytes)
_MOST_ELEMENTS = 2**50


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _is_torch(leaf: Any) -> bool:
    return hasattr(leaf, "detach") and hasattr(leaf, "numpy")


def is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float)


def _as_leaf(leaf: Any) -> Any:
    """Copies a batch's leaf, since a loader may refill its buffer and a user may donate theirs."""
    if _is_torch(leaf):
        leaf = leaf.detach().cpu()
        if str(leaf.dtype) == "torch.bfloat16":
            return leaf.float().numpy().astype(jnp.bfloat16)
        leaf = leaf.numpy()
    if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.size >= _MOST_ELEMENTS:
        raise ValueError(
            f"A batch has the shape {leaf.shape}, which is too large for any machine. Pass the "
            "shapes that the model will run on."
        )
    if isinstance(leaf, jax.Array):
        return jnp.array(leaf)
    if hasattr(leaf, "__array__"):
        array = np.asarray(leaf)
        if array.dtype.kind in "OUSMm":
            raise TypeError(f"A batch holds an array of {array.dtype}. JAX takes only numbers.")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    # An object that JAX cannot look into may hold arrays too.
    with contextlib.suppress(Exception):
        return copy.deepcopy(leaf) if _contents(leaf) is not None else leaf
    return leaf


def _contents(leaf: Any) -> bytes | None:
    try:
        return hashlib.blake2b(pickle.dumps(leaf)).digest()
    except Exception:
        return None


class _Identity:
    """A cache key by identity. It keeps its object alive, so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        # An object that cannot be copied may have changed since, but a function is taken on trust.
        return isinstance(other, _Identity) and other.value is self.value and callable(self.value)


def _static_key(leaf: Any) -> Any:
    return repr(leaf) if type(leaf) in _PLAIN else _contents(leaf) or _Identity(leaf)


def _placement(array: Any) -> Any:
    """Returns the sharding that a compiled program would insist on, or None."""
    is_placed = isinstance(array, jax.Array) and not is_traced(array) and array.committed
    return array.sharding if is_placed else None


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    """Returns an array's shape and dtype, and any explicit sharding, which is part of its type."""
    sharding = getattr(array, "sharding", None)
    is_typed = isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding if is_typed else None)


def _taken(array: Any, indices: np.ndarray, axis: int) -> Any:
    """Takes some examples, sharded as the array is if its devices can share them evenly."""
    if not isinstance(sharding := _placement(array), NamedSharding):
        return array.take(indices, axis)
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    part: Any = np.asarray(jax.random.key_data(array) if is_key else array).take(indices, axis)
    if len(indices) % (array.shape[axis] // sharding.shard_shape(array.shape)[axis]):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    if is_key:
        part = jax.random.wrap_key_data(part, impl=jax.random.key_impl(array))
    return jax.device_put(part, sharding)


class Batch(NamedTuple):
    """The arguments of one call. Arrays are traced, and the rest, like `train=False`, is static."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: Iterable[Any], kwargs: Mapping[str, Any]) -> "Batch":
        return jax.tree.map(_as_leaf, cls(tuple(args), dict(kwargs)))

    def arrays(self) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(self) if is_array(leaf)]

    def with_arrays(self, arrays: Iterable[Any]) -> "Batch":
        given = iter(arrays)
        return jax.tree.map(lambda leaf: next(given) if is_array(leaf) else leaf, self)

    def abstract(self) -> "Batch":
        return self.with_arrays(map(_shape_of, self.arrays()))

    @property
    def has_values(self) -> bool:
        return not any(isinstance(array, jax.ShapeDtypeStruct) for array in self.arrays())

    def shapes(self) -> Any:
        """Returns a key that is equal for batches that differ only in their values."""
        leaves, structure = jax.tree.flatten(self)
        return structure, *((x.shape, x.dtype) if is_array(x) else type(x) for x in leaves)

    def signature(self) -> Any:
        """Returns a key that is equal for batches that can share a compiled program."""
        return self.shapes(), *(
            (getattr(x, "weak_type", False), _placement(x)) if is_array(x) else _static_key(x)
            for x in jax.tree.leaves(self)
        )

    def examples(self, axis: int = 0) -> int:
        """Returns the length of the axis in the first array that has it."""
        return next((a.shape[axis] for a in self.arrays() if a.ndim > axis), 1)

    def cut(self, pieces: int, axis: int) -> list["Batch"]:
        """Deals out the examples of every array that has as many as the first."""
        size = self.examples(axis)

        def share(array: Any, first: int) -> Any:
            if array.shape[axis : axis + 1] != (size,):
                return array
            return _taken(array, np.arange(first, size, pieces), axis)

        return [self.with_arrays(share(a, i) for a in self.arrays()) for i in range(pieces)]

    def numeric_arrays(self) -> list[np.ndarray]:
        return [np.asarray(a) for a in self.arrays() if jnp.issubdtype(a.dtype, jnp.number)]

    def fingerprint(self) -> bytes:
        """Hashes the contents, so that sampling does not depend on the order of the batches."""
        digest = hashlib.blake2b()
        for leaf in jax.tree.leaves(self):
            if not is_array(leaf):
                digest.update(repr(_static_key(leaf)).encode())
            elif not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                digest.update(repr(leaf.shape).encode() + np.asarray(leaf).tobytes())
        return digest.digest()

    def describe(self) -> str:
        def show(value: Any) -> str:
            shapes = jax.tree.map(
                lambda x: f"{x.dtype}{list(x.shape)}" if is_array(x) else x, value
            )
            return str(shapes)[:200]

        keywords = [f"{name}={show(value)}" for name, value in self.kwargs.items()]
        return ", ".join([*map(show, self.args[:8]), *keywords])


def _is_one_batch(data: Any) -> bool:
    if is_array(data) or _is_torch(data) or isinstance(data, Mapping) or hasattr(data, "_fields"):
        return True
    return not isinstance(data, Iterable) and any(map(is_array, jax.tree.leaves(data)))


def with_values(batches: Iterable[Batch]) -> Iterator[Batch]:
    for index, batch in enumerate(batches):
        if not batch.has_values:
            raise ValueError(
                f"The batch at index {index} holds a jax.ShapeDtypeStruct, where values are "
                "needed. Only quantize works from shapes, and then every batch must be shapes."
            )
        yield batch


def _first_that_fits(calls: Sequence[Arguments], fits: Callable[[Batch], bool]) -> int:
    for number, call in enumerate(calls[:-1]):
        with contextlib.suppress(TypeError):  # Labels may be strings.
            if fits(Batch.of(*call)):
                return number
    return -1


def read_batches(
    data: Any,
    max_batches: int | None,
    fits: Callable[[Batch], bool],
    readings: Callable[[Any], Sequence[Arguments]] = lambda batch: (),
) -> Iterator[Batch]:
    """Reads `data` once, and no further than `max_batches`. `readings` is `Api.readings`."""
    if max_batches is not None and (
        not isinstance(max_batches, int | np.integer) or max_batches < 1
    ):
        raise ValueError(f"max_batches must be a positive integer or None, but is {max_batches!r}.")
    if _is_one_batch(data):
        data = [data]
    try:
        batches = iter(None if isinstance(data, str | bytes) else data)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"data must be an array or an iterable of batches, but is {type(data).__name__}."
        ) from None
    empty = True
    whole: dict[type, bool] = {}  # A named tuple is one argument, if the model takes it so.
    chosen: dict[Any, int] = {}
    for batch in itertools.islice(batches, max_batches and min(max_batches, sys.maxsize)):
        empty = False
        if calls := readings(batch):
            if (structure := jax.tree.structure(batch)) not in chosen:
                chosen[structure] = _first_that_fits(calls, fits)
            yield Batch.of(*calls[chosen[structure]])
            continue
        if isinstance(batch, Mapping):
            yield Batch.of((), batch)
            continue
        spread = isinstance(batch, tuple | list)
        if spread and hasattr(batch, "_fields"):
            if type(batch) not in whole:
                whole[type(batch)] = not fits(Batch.of(batch, {})) and fits(Batch.of([batch], {}))
            spread = not whole[type(batch)]
        yield Batch.of(batch if spread else (batch,), {})
    if empty:
        raise ValueError("data has no batches. Pass at least one. A generator may be exhausted.")
