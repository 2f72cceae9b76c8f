"""Batches of any accepted form, as the arguments of a call."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _is_torch(leaf: Any) -> bool:
    return hasattr(leaf, "detach") and hasattr(leaf, "numpy")


def _as_leaf(leaf: Any) -> Any:
    if _is_torch(leaf):
        leaf = leaf.detach().cpu()
        if str(leaf.dtype) == "torch.bfloat16":
            return leaf.float().numpy().astype(jnp.bfloat16)
        leaf = leaf.numpy()
    if isinstance(leaf, jax.Array) or not hasattr(leaf, "__array__"):
        return leaf
    # A copy, since a loader may refill its buffer.
    array = np.asarray(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


class Batch(NamedTuple):
    """Arrays are traced, and everything else, such as `train=False`, is static."""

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
        return self.with_arrays(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in self.arrays())

    def signature(self) -> Any:
        """Equal for batches that can share a compiled program."""
        leaves, structure = jax.tree.flatten(self)
        return structure, *((x.shape, x.dtype) if is_array(x) else repr(x) for x in leaves)

    def numeric_arrays(self) -> list[np.ndarray]:
        return [np.asarray(a) for a in self.arrays() if jnp.issubdtype(a.dtype, jnp.number)]

    def fingerprint(self) -> int:
        return fingerprint(*self.numeric_arrays())

    def describe(self) -> str:
        def show(value: Any) -> str:
            shapes = jax.tree.map(
                lambda x: f"{x.dtype}{list(x.shape)}" if is_array(x) else x, value
            )
            return str(shapes)[:200]

        keywords = [f"{name}={show(value)}" for name, value in self.kwargs.items()]
        return ", ".join([*map(show, self.args[:8]), *keywords])


def fingerprint(*arrays: np.ndarray) -> int:
    """A seed made of contents, so that sampling does not depend on the order of the batches."""
    thinned = (a.ravel()[:: max(a.size // 4096, 1) | 1] for a in arrays)
    return zlib.crc32(b"".join(a.tobytes() for a in thinned))


def read_batches(data: Any, max_batches: int | None) -> Iterator[Batch]:
    """Reads `data` once, and no further than `max_batches`."""
    if max_batches is not None and (
        not isinstance(max_batches, int | np.integer) or max_batches < 1
    ):
        raise ValueError(f"max_batches must be a positive integer or None, but is {max_batches!r}.")
    if is_array(data) or _is_torch(data) or isinstance(data, Mapping):
        data = [data]
    try:
        batches = iter(None if isinstance(data, str | bytes) else data)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"data must be an array or an iterable of batches, but is {type(data).__name__}."
        ) from None
    empty = True
    for batch in itertools.islice(batches, max_batches):
        empty = False
        if isinstance(batch, Mapping):
            yield Batch.of((), batch)
        else:
            yield Batch.of(batch if isinstance(batch, tuple | list) else (batch,), {})
    if empty:
        raise ValueError("data has no batches. Pass at least one, and a generator that is unused.")


def misfit(index: int, batch: Batch, error: Exception) -> ValueError:
    return ValueError(
        f"The batch at index {index} ({batch.describe()}) does not fit the model's call: "
        f"{type(error).__name__}: {error}\nA batch is an array, a tuple or list of positional "
        "arguments, or a dict of keyword arguments. Leave labels out."
    )
