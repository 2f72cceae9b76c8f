"""Takes pytrees of custom classes apart, and puts them together again without pickle.

A file names the class. Loading looks among the classes that exist, and never imports a module.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxint8._files.schema import Malformed

FORMS = ("namedtuple", "dataclass", "pytree")


class UnknownClass(ValueError):
    """A file holds an instance of a class that this process has not defined."""


def named_parts(tree: Any) -> tuple[str, dict[str, Any]] | None:
    """Returns the form and fields of a named tuple, or of a dataclass with no other state."""
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return "namedtuple", dict(zip(tree._fields, tree, strict=True))
    if dataclasses.is_dataclass(tree):
        names = _field_names(type(tree))
        if getattr(tree, "__dict__", {}).keys() <= set(names):
            return "dataclass", {name: getattr(tree, name) for name in names}
    return None


def registered_parts(tree: Any) -> tuple[Any, list[Any]] | None:
    """Returns the static data and children of a pytree node, or None for a leaf."""
    structure: Any
    children, structure = jax.tree.flatten(tree, lambda node: node is not tree)
    return (node := structure.node_data()) and (node[1], children)


def _field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else []


def _classes() -> Iterator[type]:
    """Yields every class, newest first among siblings, as a notebook may redefine one."""
    pending, seen = [object], set()
    while pending:
        if id(cls := pending.pop()) not in seen:
            seen.add(id(cls))
            yield cls
            pending += type.__subclasses__(cls)


def _find(module: str, name: str, fields: Sequence[str] | None = None) -> Any:
    """Finds a class by its name and fields.

    The module only breaks ties, since a script's classes are in `__main__` when it runs.
    """
    named = [cls for cls in _classes() if cls.__qualname__ == name]
    fitting = [cls for cls in named if fields is None or _field_names(cls) == fields]
    if not fitting:
        raise UnknownClass(f"{module}.{name}")
    return min(fitting, key=lambda cls: cls.__module__ != module)


class Builder:
    """Rebuilds instances of saved classes. With `stand_ins`, it makes up unknown named tuples."""

    def __init__(self, stand_ins: bool) -> None:
        self._stand_ins, self._class = stand_ins, functools.cache(self._class_of)

    def _class_of(self, form: str, module: str, name: str, *fields: str) -> Any:
        try:
            return _find(module, name, None if form == "pytree" else list(fields))
        except UnknownClass:
            if not (self._stand_ins and form == "namedtuple"):
                raise
        return collections.namedtuple(name.rpartition(".")[2], fields, rename=True)

    def _built(self, form: str, named: Sequence[str], parts: Mapping[str, Any]) -> Any:
        if form == "pytree":
            leaves = [jax.tree.structure(0)] * len(parts["children"])
            structure = jax.tree_util.PyTreeDef.from_node_data_and_children(
                jax.tree_util.default_registry, (self._class(form, *named), parts["data"]), leaves
            )
            return structure.unflatten(parts["children"])
        cls = self._class(form, *named, *parts)
        if form == "namedtuple":
            return tuple.__new__(cls, parts.values())
        instance = object.__new__(cls)  # Its constructor may take other arguments, as Equinox's do.
        for key, value in parts.items():
            object.__setattr__(instance, key, value)
        return instance

    def build(self, form: str, named: Sequence[str], parts: Mapping[str, Any], where: str) -> Any:
        try:
            instance = self._built(form, named, parts)
            is_node = registered_parts(instance)
        except UnknownClass:
            raise
        except Exception as error:  # The class's own code runs here.
            raise Malformed(f"'{where}' does not make a {named[1]}: {error!r}") from error
        if not is_node:
            raise Malformed(f"'{where}' is a {named[1]}, which is not a pytree")
        return instance
