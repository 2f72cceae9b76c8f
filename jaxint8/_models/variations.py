"""Changes the sizes and the Python numbers of a call's arguments, to see what depends on them."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from jaxint8._fusion.arguments import flatten
from jaxint8._numerics.arrays import is_traced

Axes = frozenset[tuple[int, int]]  # Each is the number of a leaf, and an axis of it.


def _tied_axes(leaves: Sequence[Any]) -> dict[Axes, int]:
    """Returns the sets of axes that may have to change together, each with its size."""
    groups: dict[Any, set[tuple[int, int]]] = {}
    for at, leaf in enumerate(leaves):
        for axis, size in enumerate(leaf.shape if is_traced(leaf) else ()):
            for key in ((size,), (size, axis)):
                groups.setdefault(key, set()).add((at, axis))
    return {frozenset(axes): key[0] for key, axes in groups.items()}


def _resized(leaves: Sequence[Any], axes: Axes, size: int) -> list[Any]:
    changed = list(leaves)
    for at in {at for at, _ in axes}:
        shape = [size if (at, axis) in axes else own for axis, own in enumerate(leaves[at].shape)]
        changed[at] = jnp.zeros_like(leaves[at], shape=shape)
    return changed


def _other_numbers(leaf: Any) -> list[Any]:
    if isinstance(leaf, bool):
        return [not leaf]
    if type(leaf) is int:
        return [leaf + 1, leaf - 1, 2 * leaf]
    return [leaf / 2 + 0.1875] if isinstance(leaf, float) else []


def variations(arguments: Any) -> Iterator[Iterator[Any]]:
    """Yields, for each size or number, some changed arguments. The model may refuse any of them."""
    leaves, rebuild = flatten(arguments)
    for axes, size in _tied_axes(leaves).items():
        sizes = dict.fromkeys(own for own in (2 * size, size // 2, size - 1) if own > 0)
        yield (rebuild(iter(_resized(leaves, axes, own))) for own in sizes)
    for at, leaf in enumerate(leaves):
        others = _other_numbers(leaf)
        yield (rebuild(iter([*leaves[:at], own, *leaves[at + 1 :]])) for own in others)
