"""Takes a call's arguments into a trace and its results out, as if there had been no trace."""

import enum
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet
from typing import Any

import jax
import numpy as np
from flax import nnx

Rebuild = Callable[[Iterator[Any]], Any]


class Untraceable(Exception):
    """Why a call must run as it is."""


def _is_nnx(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Pytree | nnx.Variable)


def _may_hide_arrays(leaf: Any) -> bool:
    """Whether traced arrays could be put in it, or left in it, without our seeing."""
    if isinstance(leaf, jax.Array | np.ndarray | enum.Enum | int | float | type):
        return False
    containers = MutableMapping | MutableSequence | MutableSet | Iterator
    return hasattr(leaf, "__dict__") or callable(leaf) or isinstance(leaf, containers)


def _is_fixed(leaf: Any) -> bool:
    """A call is trusted not to change a function or a frozen configuration that it is given."""
    return callable(leaf) or getattr(getattr(leaf, "__dataclass_params__", None), "frozen", False)


def flatten(tree: Any) -> tuple[list[Any], Rebuild]:
    """As a pytree, but dictionaries keep their order and NNX objects are leaves."""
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


def _variables(objects: Any) -> list[nnx.Variable]:
    return [node for _, node in nnx.iter_graph(objects) if isinstance(node, nnx.Variable)]


class Copies:
    """Arguments that the function may change. Make them inside the trace."""

    def __init__(self, arguments: Any) -> None:
        leaves, rebuild = flatten(arguments)
        check_plain(
            [leaf for leaf in leaves if not (_is_nnx(leaf) or _is_fixed(leaf))], "arguments"
        )
        self._originals = list(filter(_is_nnx, leaves))
        self._split = nnx.split(self._originals)
        self.objects = nnx.merge(*self._split, copy=True)
        copies = iter(self.objects)
        self._leaves = [next(copies) if _is_nnx(leaf) else leaf for leaf in leaves]
        self.arguments = rebuild(iter(self._leaves))

    def updates(self) -> tuple[list[nnx.Variable], list[Any]]:
        """The original variables that the call changed, and their new values."""
        leaves = flatten(self.arguments)[0]
        if list(map(id, leaves)) != list(map(id, self._leaves)):
            raise Untraceable("it changes a container among its arguments")
        graph, state = nnx.split(self.objects)
        old, new = map(jax.tree.leaves, (self._split[1], state))
        if (graph, jax.tree.structure(state)) != (
            self._split[0],
            jax.tree.structure(self._split[1]),
        ):
            raise Untraceable("it changes the attributes of a module")
        changed = {id(after) for before, after in zip(old, new, strict=True) if after is not before}
        if not changed:
            return [], []
        pairs = [
            (original, copy.get_raw_value())
            for original, copy in zip(
                *map(_variables, (self._originals, self.objects)), strict=True
            )
            if list(map(id, jax.tree.leaves(original))) != list(map(id, jax.tree.leaves(copy)))
        ]
        if not changed <= set(map(id, jax.tree.leaves([value for _, value in pairs]))):
            raise Untraceable("it changes an array of a module that is not in a variable")
        return [original for original, _ in pairs], [value for _, value in pairs]
