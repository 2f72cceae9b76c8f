"""Encodes nested containers of arrays as JSON, with the arrays set aside as named tensors."""

import contextlib
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._files import classes
from jaxint8._files.schema import (
    ANYTHING,
    SHAPE,
    TEXT,
    Is,
    Malformed,
    Nullable,
    check,
    require,
    shown,
)
from jaxint8._ops.typed import MeshAxes, mesh_axes_of, struct
from jaxint8._weights.quantized import QuantizedWeight

_BOXES = {"partitioned": nn.Partitioned, "logically_partitioned": nn.LogicallyPartitioned}
_MOST_DEPTH = 100  # Well within Python's limit on recursion.


def _is_numeric(name: str) -> bool:
    dtype = getattr(getattr(jnp, name, None), "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.name == name


def _are_distinct(items: list[Any]) -> bool:
    return len(set(items)) == len(items)


def _has_distinct_keys(items: Any) -> bool:
    keys = [key for key, _ in items]
    sortable = all(type(key) is str for key in keys) or all(isinstance(key, int) for key in keys)
    return sortable and _are_distinct(keys)


FLOAT_DTYPE = Is(
    "a floating-point dtype",
    lambda name: _is_numeric(name) and jnp.issubdtype(name, jnp.floating),
    TEXT,
)
_ITEMS = Is("pairs with distinct keys of one type", _has_distinct_keys, [(ANYTHING, ANYTHING)])
_CLASS = (TEXT, TEXT)
_NUMERIC = Is("a dtype of numbers", _is_numeric, TEXT)
_DTYPE = Is("a dtype", lambda name: name == "key" or _is_numeric(name), TEXT)
_MESH_AXES = Is("distinct names", lambda axes: _are_distinct(jax.tree.leaves(axes)), [[TEXT]])
# Each form of a node, which is known by its keys.
_FORMS: list[dict[str, Any]] = [
    {"tensor": TEXT},
    {"dict": _ITEMS},
    {"list": [ANYTHING]},
    {"tuple": [ANYTHING]},
    {"shape": SHAPE, "dtype": _DTYPE},
    {"shape": SHAPE, "dtype": _DTYPE, "mesh_axes": _MESH_AXES},
    {"key": {"tensor": TEXT}, "generator": TEXT},
    {"quantized": [TEXT], "like": {"shape": SHAPE, "dtype": _NUMERIC}, "rest": ANYTHING},
    *({tag: ANYTHING, "names": Nullable({})} for tag in _BOXES),
    *({form: {"dict": ANYTHING}, "class": _CLASS} for form in classes.FORMS),
]
_NODES = {frozenset(form): form for form in _FORMS}


def _encode_custom(tree: Any, name: str, tensors: dict[str, np.ndarray]) -> Any:
    """Encodes a pytree of a custom class, or returns None unless its static data is plain."""
    if not (registered := classes.registered_parts(tree)):
        return None
    data, children = registered
    form, parts = classes.named_parts(tree) or ("pytree", {"data": data, "children": children})
    own = dict(tensors)
    encoded = encode(parts, name, own)
    arrays = sum(isinstance(x, jax.Array | np.ndarray | np.generic) for x in jax.tree.leaves(tree))
    if len(own) != len(tensors) + arrays:
        return None
    tensors |= own
    return {form: encoded, "class": [type(tree).__module__, type(tree).__qualname__]}


def _type(array: Any, dtype: str) -> dict[str, Any]:
    axes = list(map(list, mesh_axes_of(array)))
    return {"shape": list(array.shape), "dtype": dtype} | ({"mesh_axes": axes} if axes else {})


def _mesh_axes(node: Mapping[str, Any]) -> MeshAxes:
    axes = tuple(map(tuple, node.get("mesh_axes", ())))
    require(len(axes) in (0, len(node["shape"])), "mesh_axes must have an entry for each axis")
    return axes


def encode(tree: Any, name: str, tensors: dict[str, np.ndarray]) -> Any:
    """Encodes a tree as JSON, and adds its arrays to `tensors`.

    Raises TypeError for anything that would need pickle.
    """
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    if isinstance(tree, jax.ShapeDtypeStruct):
        is_key = jnp.issubdtype(tree.dtype, jax.dtypes.prng_key)
        return _type(tree, "key" if is_key else tree.dtype.name)
    if isinstance(tree, jax.Array) and jnp.issubdtype(tree.dtype, jax.dtypes.prng_key):
        data = encode(jax.random.key_data(tree), name, tensors)
        return {"key": data, "generator": str(jax.random.key_impl(tree))}
    if isinstance(tree, jax.Array | np.ndarray | np.generic):
        while name in tensors:  # A key with a slash in it can repeat a nested path.
            name += "'"
        tensors[name] = np.asarray(tree)
        return {"tensor": name}
    if isinstance(tree, QuantizedWeight):  # Its layers are saved with the others.
        like = _type(tree, tree.dtype.name)
        return {"quantized": tree.path, "like": like, "rest": encode(tree.rest, name, tensors)}
    if type(tree) in (list, tuple):
        items = [encode(item, f"{name}/{i}", tensors) for i, item in enumerate(tree)]
        return {type(tree).__name__: items}
    for tag, box in _BOXES.items():
        if type(tree) is box:
            return {tag: encode(tree.value, name, tensors), "names": encode(tree.names, "", {})}
    is_mapping = isinstance(tree, Mapping) and all(isinstance(key, str | int) for key in tree)
    # A mapping whose class cannot be held, such as a defaultdict, becomes a dict.
    with contextlib.suppress(*[TypeError] * is_mapping):
        if not (is_mapping and type(tree) is dict) and (own := _encode_custom(tree, name, tensors)):
            return own
    if is_mapping:
        return {"dict": [[k, encode(v, f"{name}/{k}", tensors)] for k, v in tree.items()]}
    raise TypeError(
        f"Cannot save '{name}', a {type(tree).__name__}: files hold pytrees of arrays, numbers and "
        "strings, whose static fields are as plain. Close over other objects, in a function."
    )


def _key(data: Any, generator: str, name: str) -> jax.Array:
    try:
        return jax.random.wrap_key_data(data, impl=generator)
    except (TypeError, ValueError) as error:
        raise Malformed(f"'{name}' is no key of {shown(generator)}: {error}") from error


def decode(
    node: Any, tensors: Mapping[str, np.ndarray], name: str = "", stand_ins: bool = False
) -> Any:
    """Rebuilds a tree that `encode` wrote, checking every node. It may raise `UnknownClass`."""
    builder = classes.Builder(stand_ins)

    def tree(node: Any, name: str, depth: int) -> Any:
        def inner(child: Any, *key: Any) -> Any:
            return tree(child, "/".join(map(str, (name, *key))), depth + 1)

        if node is None or isinstance(node, bool | int | float | str):
            return node
        require(depth < _MOST_DEPTH, f"'{name[:60]}' is nested more than {_MOST_DEPTH} deep")
        if not (isinstance(node, dict) and (schema := _NODES.get(frozenset(node)))):
            raise Malformed(f"'{name}' must be a tree, but is {shown(node)}")
        check(node, schema, name)
        match node:
            case {"tensor": own}:
                require(own in tensors, f"'{name}' needs a tensor '{own[:200]}', which is absent")
                is_in_place = name not in tensors or own.rstrip("'") == name.rstrip("'")
                require(is_in_place, f"'{name}' takes the tensor '{own}' in place of its own")
                return tensors[own]
            case {"dict": items}:
                return {key: inner(value, key) for key, value in items}
            case {"list": items}:
                return [inner(item, at) for at, item in enumerate(items)]
            case {"tuple": items}:
                return tuple(inner(item, at) for at, item in enumerate(items))
            case {"shape": shape, "dtype": dtype}:
                dtype = jax.random.key(0).dtype if dtype == "key" else jnp.dtype(dtype)
                return struct(tuple(shape), dtype, _mesh_axes(node))
            case {"key": data, "generator": generator}:
                return _key(inner(data), generator, name)
            case {"quantized": path, "like": like, "rest": rest}:
                own = inner(like)
                fields = inner(rest), tuple(path), own.shape, own.dtype
                return QuantizedWeight((), *fields, mesh_axes=_mesh_axes(like))
            case {"names": names}:
                (tag,) = node.keys() - {"names"}
                return _BOXES[tag](inner(node[tag]), inner(names, "names"))
        (form,) = node.keys() - {"class"}
        return builder.build(form, node["class"], inner(node[form]), name)

    return tree(node, name, 0)
