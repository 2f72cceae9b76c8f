"""A quantized layer in a file: plain int8 and scales, whatever the CPU packs them as."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxint8._layers import stacks
from jaxint8._layers.kind import Arrangement, LayerSpec, kind_named
from jaxint8._layers.layer import State, checked_products, to_state
from jaxint8._ops.product import COMPANIONS, Product, companions_of, with_companions
from jaxint8._ops.weights import float_weights, is_int8, pack, to_matrix, unpack


def encode_spec(spec: LayerSpec) -> dict[str, Any]:
    at = spec.arrangement
    return {
        "path": spec.path,
        "kind": spec.kind.name,
        "shapes": spec.shapes,
        "stack": spec.stack,
        "dtype": spec.dtype,
        "arrangement": at and [at.shape, at.contracted, at.features],
    }


def decode_spec(fields: Mapping[str, Any]) -> LayerSpec:
    arrangement = fields["arrangement"]
    return LayerSpec(
        tuple(fields["path"]),
        kind_named(fields["kind"]),
        tuple((int(depth), int(columns)) for depth, columns in fields["shapes"]),
        tuple(fields["stack"]),
        jax.numpy.dtype(fields["dtype"]).name,
        arrangement and Arrangement(*map(tuple, arrangement)),
    )


def portable(spec: LayerSpec, state: State) -> dict[str, dict[str, Any]]:
    """The arrays of each product, by the name of its input."""

    def arrays(product: Product) -> dict[str, Any]:
        found: dict[str, Any]
        if is_int8(product.weights):
            found = dict(zip(("values", "scales"), unpack(product.weights), strict=True))
        else:
            found = {"kernel": to_matrix(product.weights)}
        return found | companions_of(product)

    by_slice = [
        dict(zip(spec.kind.inputs, map(arrays, products), strict=True))
        for products in stacks.slices(checked_products(spec, state), spec.stack)
    ]
    return stacks.stacked(by_slice, spec.stack)


def packed(spec: LayerSpec, stored: Mapping[str, Mapping[str, np.ndarray]]) -> State:
    """The inverse of `portable`, for the CPU at hand."""

    def product(arrays: Mapping[str, np.ndarray], shape: tuple[int, int]) -> Product:
        expected = {"values": shape, "kernel": shape, "scales": shape[1:]}
        expected |= {name: companion.shape(*shape) for name, companion in COMPANIONS.items()}
        for name, array in arrays.items():
            if array.shape != expected[name]:
                raise ValueError(f"'{name}' of layer '{spec.name}' has shape {array.shape}")
        if "kernel" in arrays:
            weights = float_weights(arrays["kernel"], spec.kind.gates)
        else:
            weights = pack(arrays["values"], arrays["scales"], gates=spec.kind.gates)
        return with_companions(weights, arrays)

    products = tuple(
        stacks.stacked_product(
            [product(one, shape) for one in stacks.slices(stored[name], spec.stack)], spec.stack
        )
        for name, shape in zip(spec.kind.inputs, spec.shapes, strict=True)
    )
    return to_state(spec.kind, products)
