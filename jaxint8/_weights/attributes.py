"""What stands in place of an NNX module's plain arrays, such as the scales of `WeightNorm`.

No variable holds a quantized weight or a bare shape there, so `nnx.state` does not show it.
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
    """For each wanted leaf: its path, itself, and the object and the attribute that hold it."""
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
    """A copy that shares the variables, with new values for some of its `attributes_in`."""
    if not new:
        return model
    model = nnx.clone(model, variables=False)
    for path, leaf, node, name in list(_attributes(model, is_wanted)):
        leaves, structure = jax.tree.flatten(vars(node)[name], _is_leaf)
        changed = [new.get(path, own) if own is leaf else own for own in leaves]
        nnx.Pytree.__setattr__(node, name, nnx.data(jax.tree.unflatten(structure, changed)))
    return model
