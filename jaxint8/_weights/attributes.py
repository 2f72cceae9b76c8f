"""Finds and replaces an NNX module's plain array attributes, such as `WeightNorm`'s scales.

No variable wraps a quantized weight or a `ShapeDtypeStruct` there, so `nnx.state` misses it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from jaxint8._layers.kind import Path
from jaxint8._weights.quantized import is_quantized


def _is_leaf(value: Any) -> bool:
    return is_quantized(value) or isinstance(value, nnx.Pytree | nnx.Variable)


def _attributes(model: nnx.Module, is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """Yields each wanted leaf as `(path, leaf, the object that holds it, attribute name)`."""
    nodes = list(nnx.iter_graph(model))
    owners = {path[:at] for path, own in nodes if is_wanted(own) for at in range(len(path))}
    for path, node in nodes:
        if path in owners and isinstance(node, nnx.Pytree):
            for name, value in list(vars(node).items()):
                for keys, leaf in jax.tree.leaves_with_path(value, _is_leaf):
                    inner = (jax.tree_util.keystr((key,), simple=True) for key in keys)
                    if is_wanted(leaf):
                        yield (*map(str, path), name, *inner), leaf, node, name


def attributes_in(model: nnx.Module, is_wanted: Callable[[Any], bool]) -> dict[Path, Any]:
    return {path: leaf for path, leaf, *_ in _attributes(model, is_wanted)}


def with_attributes(
    model: nnx.Module, is_wanted: Callable[[Any], bool], new: Mapping[Path, Any]
) -> nnx.Module:
    """Returns a copy that shares the model's variables, with the `new` attribute values set."""
    if not new:
        return model
    model = nnx.clone(model, variables=False)
    for path, leaf, node, name in list(_attributes(model, is_wanted)):
        leaves, structure = jax.tree.flatten(vars(node)[name], _is_leaf)
        changed = [new.get(path, own) if own is leaf else own for own in leaves]
        nnx.Pytree.__setattr__(node, name, nnx.data(jax.tree.unflatten(structure, changed)))
    return model
