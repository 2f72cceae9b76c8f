"""Copies a Keras model with other variables.

`copy.deepcopy` and `clone_model` rebuild a model from its config. That fails for many subclassed
models, loses layers that are shared, and allocates the float weights again.
"""

import collections
import enum
import functools
import types
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import keras
from keras.src.ops.function import make_node_key
from keras.src.utils.tracking import Tracker

from jaxint8._models.keras.variables import copied, is_quantized_variable

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (list, dict, set)


@functools.cache
def _is_from_keras(cls: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return not packages.isdisjoint(("keras", "keras_hub")) and not issubclass(cls, type | enum.Enum)


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _holds_a_part(value: Any) -> bool:
    leaves = keras.tree.flatten(value) if type(value) in (list, tuple, dict) else [value]
    owners = (leaf.__self__ if isinstance(leaf, types.MethodType) else leaf for leaf in leaves)
    return any(isinstance(owner, keras.Layer | keras.Variable) for owner in owners)


def _attributes(original: Any) -> dict[str, Any]:
    """Leaves out what leads to other models, and the programs compiled for the original."""
    attributes = dict(getattr(original, "__dict__", {}))
    if isinstance(original, keras.Operation):
        attributes["_outbound_nodes"] = []
    if isinstance(original, keras.Model):
        caches = [name for name in attributes if hasattr(type(original), f"make_{name}")]
        attributes |= dict.fromkeys(name for name in caches if name.endswith("_function"))
        attributes.pop("_jax_state", None)
    return attributes


def _renew_ids(copy: Any) -> None:
    """Keras knows some objects by their `id`, which a copy does not share."""
    if isinstance(copy, Tracker):
        copy.stored_ids = {name: set(map(id, store)) for name, (_, store) in copy.config.items()}
    elif isinstance(copy, keras.Function):
        nodes = (node for level in copy._nodes_by_depth.values() for node in level)
        keys = {make_node_key(n.operation, n.operation._inbound_nodes.index(n)) for n in nodes}
        vars(copy)["_nodes"] = keys


class _Copier:
    """Copies Keras's objects and whatever links them. Other objects, such as arrays, are shared.

    Objects are filled from a queue, since a functional model is too deep for recursion.
    """

    def __init__(self, variables: Mapping[int, Any]) -> None:
        self.copies = dict(variables)
        self._unfilled = collections.deque[tuple[Any, Any]]()
        self._filled: list[tuple[Any, Any]] = []  # It keeps every `id` in use.

    def copy(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, tuple):
            items = list(map(self.copy, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(type(value), items)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, functools.partial):
            args, keywords = self.copy(value.args), value.keywords.items()
            return type(value)(
                self.copy(value.func), *args, **{k: self.copy(v) for k, v in keywords}
            )
        if isinstance(value, keras.Optimizer):  # Its state is as large as the float weights.
            return None
        if (new := self._blank(value)) is None:
            return value
        self.copies[id(value)] = new
        self._unfilled.append((value, new))
        return new

    def _blank(self, value: Any) -> Any:
        cls: Any = type(value)
        if isinstance(value, collections.defaultdict):
            return collections.defaultdict(value.default_factory)
        if isinstance(value, _CONTAINERS):
            return cls.__new__(cls)
        if isinstance(value, types.CellType):
            return types.CellType() if _holds_a_part(_contents(value)) else None
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, keras.Variable):  # A metric's or a seed generator's, mostly.
            if is_quantized_variable(value):
                return None
            return copied(value, None if value._value is None else jnp.array(value._value))
        is_copied = _is_from_keras(cls) and hasattr(value, "__dict__")
        return object.__new__(cls) if is_copied else None

    def _function(self, old: types.FunctionType) -> Any:
        cells = old.__closure__ or ()
        if not _holds_a_part([own for cell in cells for own in _contents(cell)]):
            return None
        closure = tuple(map(self.copy, cells))
        new = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, closure)
        new.__kwdefaults__ = old.__kwdefaults__
        return functools.update_wrapper(new, old, updated=())

    def _fill(self, old: Any, new: Any) -> None:
        """Avoids the methods of Keras's containers and layers, which track what they are given."""
        if isinstance(old, keras.Variable):
            return
        if isinstance(old, types.CellType):
            new.cell_contents = self.copy(old.cell_contents)
        elif isinstance(old, list):
            list.extend(new, map(self.copy, old))
        elif isinstance(old, set):
            set.update(new, map(self.copy, old))
        elif isinstance(old, dict):
            base: Any = (
                collections.OrderedDict if isinstance(old, collections.OrderedDict) else dict
            )
            for key, value in old.items():
                base.__setitem__(new, self.copy(key), self.copy(value))
        if hasattr(new, "__dict__"):
            vars(new).clear()
            vars(new).update({name: self.copy(own) for name, own in _attributes(old).items()})

    def finish(self) -> None:
        while self._unfilled:
            self._filled.append(self._unfilled.popleft())
            self._fill(*self._filled[-1])
        for old, new in self._filled:
            _renew_ids(new)
            if isinstance(old, keras.Operation):
                nodes = (self.copies.get(id(node)) for node in old._outbound_nodes)
                new._outbound_nodes.extend(filter(None, nodes))


def copy_model(model: Any, variables: Mapping[int, Any]) -> Any:
    """Returns a copy in which these variables replace those with the given `id`s."""
    copier = _Copier(variables)
    copy = copier.copy(model)
    copier.finish()
    return copy
