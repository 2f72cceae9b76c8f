"""Layers whose parameters are stacked, as in a scan over layers, handled one slice at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._layers.kind import LayerSpec, Matrix, Params


def slices(tree: Any, stack: tuple[int, ...]) -> list[Any]:
    """One tree of NumPy arrays for each position in the stack."""
    tree = jax.tree.map(np.asarray, tree)
    return [jax.tree.map(lambda x, at=at: x[at], tree) for at in np.ndindex(stack)]


def stacked(trees: Sequence[Any], stack: tuple[int, ...]) -> Any:
    if not stack:
        return jax.device_put(trees[0])
    return jax.device_put(
        jax.tree.map(lambda *xs: np.stack(xs).reshape(*stack, *xs[0].shape), *trees)
    )


def float_matrices(spec: LayerSpec, params: Params) -> list[tuple[Matrix, ...]]:
    """For each product, its float32 matrix in each slice."""
    params = jax.tree.map(lambda x: np.asarray(x, np.float32), params)
    by_slice = [spec.kind.matrices(one, spec.arrangement) for one in slices(params, spec.stack)]
    return list(zip(*by_slice, strict=True))
