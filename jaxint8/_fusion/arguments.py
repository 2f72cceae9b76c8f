"""Takes a call's arguments into a trace and its results out, as if there had been no trace."""

import enum
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet
from typing import Any

import jax
import numpy as np
from flax import nnx

Rebuild = Callable[[Iterator[Any]], Any]


class Untraceable(Exception):
    """A call cannot be traced as a whole, so it runs unfused. The message says why."""


def _is_nnx(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Pytree | nnx.Variable)


def _may_hide_arrays(leaf: Any) -> bool:
    """Whether the object could hold traced arrays that flattening would not show."""
    if isinstance(leaf, jax.Array | np.ndarray | enum.Enum | int | float | type):
        return False
    containers = MutableMapping | MutableSequence | MutableSet | Iterator
    return hasattr(leaf, "__dict__") or callable(leaf) or isinstance(leaf, containers)


def _is_fixed(leaf: Any) -> bool:
    """Whether it is a function or a frozen dataclass, which a call is trusted not to change."""
    return callable(leaf) or getattr(getattr(leaf, "__dataclass_params__", None), "frozen", False)


def flatten(tree: Any) -> tuple[list[Any], Rebuild]:
    """Flattens a pytree, but keeps the order of dictionaries and treats NNX objects as leaves."""
    if type(tree) not in (dict, list, tuple):
        leaves, structure = jax.tree.flatten(tree, _is_nnx)
        count = len(leaves)
        return leaves, lambda new: jax.tree.unflatten(structure, [next(new) for _ in range(count)])
    kind, keys = type(tree), list(tree) if type(tree) is dict else None
    parts = [flatten(child) for child in (tree if keys is None else tree.values())]
    builders = [builder for _, builder in parts]

    def rebuild(new: Iterator[Any]) -> Any:
        children = [builder(new) for builder in builders]
        return kind(children if keys is None else zip(keys, children, strict=True))

    return [leaf for leaves, _ in parts for leaf in leaves], rebuild


def check_plain(leaves: list[Any], role: str) -> None:
    for leaf in leaves:
        if _is_nnx(leaf) or _may_hide_arrays(leaf):
            raise Untraceable(f"its {role} hold a {type(leaf).__name__}, which is not plain data")


def check_arguments(arguments: Any) -> None:
    leaves = flatten(arguments)[0]
    check_plain([leaf for leaf in leaves if not (_is_nnx(leaf) or _is_fixed(leaf))], "arguments")


def _variables(objects: Any) -> list[nnx.Variable]:
    return [node for _, node in nnx.iter_graph(objects) if isinstance(node, nnx.Variable)]


def _identities(leaves: list[Any]) -> list[int]:
    return list(map(id, leaves))


def _was_changed(argument: Any, leaves: list[Any]) -> bool:
    try:
        return _identities(flatten(argument)[0]) != _identities(leaves)
    except ValueError:  # It was used up, as Equinox's `State` is, so nobody can read it again.
        return False


class Copies:
    """Copies of a call's `(args, kwargs)`, for the function to change. Make them in the trace.

    `edit` changes the state of their NNX objects, in the copies alone.
    """

    def __init__(self, arguments: Any, edit: Callable[[Any], Any] = lambda state: state) -> None:
        leaves, rebuild = flatten(arguments)
        self._originals = list(filter(_is_nnx, leaves))
        self._graph, state = nnx.split(self._originals)
        self._state = edit(state)
        # The variables are new, and share their Refs with the originals.
        self._objects = nnx.merge(self._graph, jax.tree.map(lambda x: x, self._state), copy=False)
        self._held = [(own, jax.tree.leaves(own)) for own in _variables(self._objects)]
        self.modules = {id(node): node for _, node in nnx.iter_graph(self._objects)}
        copies = iter(self._objects)
        self.arguments = rebuild(next(copies) if _is_nnx(leaf) else leaf for leaf in leaves)
        args, kwargs = self.arguments
        self._leaves = [(own, flatten(own)[0]) for own in (*args, *kwargs.values())]

    def updates(self) -> tuple[list[nnx.Variable], list[Any]]:
        """Returns the original variables that the call changed, and their new values."""
        if any(_was_changed(own, leaves) for own, leaves in self._leaves):
            raise Untraceable("it changes a container among its arguments")
        graph, state = nnx.split(self._objects)
        (old, before), (new, after) = map(jax.tree.flatten, (self._state, state))
        if (graph, after) != (self._graph, before):
            raise Untraceable("it changes the attributes of a module")
        changed = {id(now) for then, now in zip(old, new, strict=True) if now is not then}
        if not changed:
            return [], []
        variables = map(_variables, (self._originals, self._objects))
        pairs = [
            (original, copy.get_raw_value())
            for original, copy, (_, held) in zip(*variables, self._held, strict=True)
            if _identities(held) != _identities(jax.tree.leaves(copy))
        ]
        if not changed <= set(_identities(jax.tree.leaves([value for _, value in pairs]))):
            raise Untraceable("it changes an array of a module that is not in a variable")
        return [original for original, _ in pairs], [value for _, value in pairs]
