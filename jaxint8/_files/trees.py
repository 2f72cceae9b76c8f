"""Nested containers of arrays as JSON, with the arrays set aside as named tensors."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._weights.quantized import QuantizedWeight

_BOXES = {"partitioned": nn.Partitioned, "logically_partitioned": nn.LogicallyPartitioned}


def encode(tree: Any, name: str, tensors: dict[str, np.ndarray]) -> Any:
    """Raises TypeError for anything that would need pickle."""
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    if isinstance(tree, jax.ShapeDtypeStruct):
        is_key = jnp.issubdtype(tree.dtype, jax.dtypes.prng_key)
        return {"shape": list(tree.shape), "dtype": "key" if is_key else tree.dtype.name}
    if isinstance(tree, jax.Array) and jnp.issubdtype(tree.dtype, jax.dtypes.prng_key):
        data = encode(jax.random.key_data(tree), name, tensors)
        return {"key": data, "generator": str(jax.random.key_impl(tree))}
    if isinstance(tree, jax.Array | np.ndarray | np.generic):
        while name in tensors:  # A key with a slash in it can repeat a nested path.
            name += "'"
        tensors[name] = np.asarray(tree)
        return {"tensor": name}
    if isinstance(tree, QuantizedWeight):  # Its layers are saved with the others.
        like = encode(jax.ShapeDtypeStruct(tree.shape, tree.dtype), name, tensors)
        return {"quantized": tree.path, "like": like, "rest": encode(tree.rest, name, tensors)}
    if isinstance(tree, Mapping) and all(isinstance(key, str | int) for key in tree):
        return {"dict": [[k, encode(v, f"{name}/{k}", tensors)] for k, v in tree.items()]}
    if type(tree) in (list, tuple):
        items = [encode(item, f"{name}/{i}", tensors) for i, item in enumerate(tree)]
        return {type(tree).__name__: items}
    for tag, box in _BOXES.items():
        if type(tree) is box:
            return {tag: encode(tree.value, name, tensors), "names": encode(tree.names, "", {})}
    raise TypeError(
        f"Cannot save '{name}', a {type(tree).__name__}: files hold arrays, numbers and strings in "
        "dictionaries, lists and tuples."
    )


def decode(node: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    match node:
        case {"tensor": name}:
            return tensors[name]
        case {"shape": shape, "dtype": dtype}:
            dtype = jax.random.key(0).dtype if dtype == "key" else jnp.dtype(dtype)
            return jax.ShapeDtypeStruct(tuple(shape), dtype)
        case {"key": data, "generator": generator}:
            return jax.random.wrap_key_data(decode(data, tensors), impl=generator)
        case {"quantized": path, "like": like, "rest": rest}:
            like = decode(like, tensors)
            return QuantizedWeight((), decode(rest, tensors), tuple(path), like.shape, like.dtype)
        case {"dict": items}:
            return {key: decode(value, tensors) for key, value in items}
        case {"list": items}:
            return [decode(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(decode(item, tensors) for item in items)
        case {"names": names}:
            (tag,) = node.keys() - {"names"}
            return _BOXES[tag](decode(node[tag], tensors), decode(names, {}))
    return node
