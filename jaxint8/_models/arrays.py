"""The arrays of a model's variables: their paths, shapes, sizes and owners."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.kind import Path
from jaxint8._ops.typed import struct_of
from jaxint8._weights.quantized import is_quantized


def _distinct(tree: Any) -> dict[int, Any]:
    return {id(leaf): leaf for leaf in jax.tree.leaves(tree)}


def size_of(tree: Any) -> int:
    """Returns the bytes of a tree's arrays. An array that is shared counts once."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in _distinct(tree).values())


def float_leaves(tree: Any) -> list[np.ndarray]:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    # Indexing reads a Ref too.
    return [np.asarray(leaf[...]) for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]


def unshared(variables: Any, original: Any) -> Any:
    """Returns the variables on the device, sharing no buffer with `original`.

    The owner of `original` may donate or overwrite its buffers.
    """
    theirs = _distinct(original)

    def own(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        return jnp.array(leaf) if id(leaf) in theirs else jnp.asarray(leaf)

    copies = {key: own(leaf) for key, leaf in _distinct(variables).items()}
    return jax.tree.map(lambda leaf: copies[id(leaf)], variables)


def abstract(tree: Any) -> Any:
    return jax.tree.map(struct_of, tree, is_leaf=is_quantized)


def key_path(keys: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
