"""Layers whose parameters are stacked, as in a scan over layers, handled one slice at a time."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._layers.kind import Arrangement, LayerSpec, Matrix, Params
from jaxint8._numerics.filters import geometry_of
from jaxint8._ops.operation import Products
from jaxint8._ops.product import COMPANIONS, Product, companions_of, stamped, with_companions
from jaxint8._ops.weights import Unpacked, filters_of, float_weights


def slices(tree: Any, stack: tuple[int, ...]) -> list[Any]:
    """Splits a stacked tree into one tree of NumPy arrays for each position in the stack."""
    tree = jax.tree.map(np.asarray, tree)
    return [jax.tree.map(lambda x, at=at: x[at], tree) for at in np.ndindex(stack)]


def stacked(trees: Sequence[Any], stack: tuple[int, ...]) -> Any:
    if not stack:
        return jax.device_put(trees[0])
    return jax.device_put(
        jax.tree.map(lambda *xs: np.stack(xs).reshape(*stack, *xs[0].shape), *trees)
    )


def stacked_product(
    by_slice: Sequence[Product], stack: tuple[int, ...], bundled: Collection[str] = ()
) -> Product:
    """Stacks products, first giving each a neutral value for any companion that another has."""
    weights = by_slice[0].weights
    depth, columns = geometry_of(weights.shape, filters_of(weights)).channels, weights.shape[1]
    used = {name for product in by_slice for name in companions_of(product)}
    neutral = {name: np.zeros(COMPANIONS[name].shape(depth, columns), np.float32) for name in used}
    if "smoothing" in used:
        neutral["smoothing"][1] = 1
    uniform = [with_companions(one.weights, neutral | companions_of(one)) for one in by_slice]
    return stacked([stamped(one, bundled) for one in uniform], stack)


def float_matrices(spec: LayerSpec, params: Params) -> list[tuple[Matrix[np.ndarray], ...]]:
    """Returns each product's matrix in each stacked layer.

    A plain dense layer's kernel keeps its dtype. Everything else is cast to float32.
    """
    kept = {n: own for n, own in params.items() if spec.is_plain and n in ("kernel", "embedding")}
    others = {name: own for name, own in params.items() if name not in kept}
    params = kept | jax.tree.map(lambda x: np.asarray(x, np.float32), others)
    by_slice = [spec.kind.matrices(one, spec.arrangement) for one in slices(params, spec.stack)]
    return list(zip(*by_slice, strict=True))


def float_product(spec: LayerSpec, matrices: Sequence[Matrix[np.ndarray]]) -> Product:
    by_slice = [
        Product(float_weights(kernel, spec.kind.gates, spec.filters), bias)
        for kernel, bias in matrices
    ]
    return stacked_product(by_slice, spec.stack)


def float_products(spec: LayerSpec, params: Params) -> Products:
    return tuple(float_product(spec, by_slice) for by_slice in float_matrices(spec, params))


def borrowed_products(spec: LayerSpec, params: Params) -> Products:
    """Returns float products for a calibration hook, sharing the parameters' memory if it can."""
    if not isinstance(spec.arrangement, Arrangement):
        return float_products(spec, params)
    (shape,), lead, (_, *axes) = spec.shapes, len(spec.stack), spec.arrangement
    kernel = np.asarray(params.get("kernel", params.get("embedding")))
    kernel = kernel.transpose(*range(lead), *(lead + axis for axis in sum(axes, ())))
    kernel, bias = kernel.reshape(*spec.stack, *shape), params.get("bias")
    transposed = not kernel.flags.c_contiguous
    stored = jax.device_put(kernel.swapaxes(-1, -2) if transposed else kernel)
    if bias is not None:
        bias = jax.device_put(np.asarray(bias, np.float32).reshape(*spec.stack, -1))
    return (Product(Unpacked(stored, shape, transposed=transposed), bias),)
