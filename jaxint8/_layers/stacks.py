"""Layers whose parameters are stacked, as in a scan over layers, handled one slice at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._layers.kind import LayerSpec, Matrix, Params
from jaxint8._ops.product import COMPANIONS, Product, companions_of, stamped, with_companions
from jaxint8._ops.weights import filters_of, quantized_inputs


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


def stacked_product(by_slice: Sequence[Product], stack: tuple[int, ...]) -> Product:
    """Gives every slice the companions that any of them has, and stamps them."""
    weights = by_slice[0].weights
    depth, columns = quantized_inputs(weights.shape, filters_of(weights)), weights.shape[1]
    used = {name for product in by_slice for name in companions_of(product)}
    neutral = {name: np.zeros(COMPANIONS[name].shape(depth, columns), np.float32) for name in used}
    if "smoothing" in used:
        neutral["smoothing"][1] = 1
    uniform = [with_companions(one.weights, neutral | companions_of(one)) for one in by_slice]
    return stacked(list(map(stamped, uniform)), stack)


def float_matrices(spec: LayerSpec, params: Params) -> list[tuple[Matrix, ...]]:
    """For each product, its float32 matrix in each slice."""
    params = jax.tree.map(lambda x: np.asarray(x, np.float32), params)
    by_slice = [spec.kind.matrices(one, spec.arrangement) for one in slices(params, spec.stack)]
    return list(zip(*by_slice, strict=True))
