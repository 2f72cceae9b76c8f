"""A quantized layer in a file: plain int8 and scales, whatever the CPU packs them as."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._graph.strided import Runs, Strided
from jaxint8._layers import stacks
from jaxint8._layers.kind import Arrangement, ConvKernel, Description, LayerSpec, Source, kind_named
from jaxint8._layers.layer import State, checked_products, product_in, to_state
from jaxint8._numerics.filters import Filters
from jaxint8._ops.product import COMPANIONS, Product, companions_of, unbundled, with_companions
from jaxint8._ops.weights import (
    bundled_names,
    float_weights,
    is_int8,
    pack_matrix,
    quantized_inputs,
    to_matrix,
    unpack_matrix,
)


def _encode_description(at: Description) -> Any:
    if not isinstance(at, ConvKernel):
        return at and [at.shape, at.contracted, at.features]
    mask = at.mask and base64.b64encode(zlib.compress(at.mask)).decode()
    return {
        "shape": at.filters.shape,
        "groups": at.filters.groups,
        "flipped": at.flipped,
        "mask": mask,
    }


def _decode_description(fields: Any) -> Description:
    if not isinstance(fields, Mapping):
        return fields and Arrangement(*map(tuple, fields))
    *taps, channels, features = map(int, fields["shape"])
    mask = fields["mask"] and zlib.decompress(base64.b64decode(fields["mask"]))
    return ConvKernel(
        Filters(tuple(taps), channels, features, fields["groups"]), fields["flipped"], mask
    )


def encode_spec(spec: LayerSpec) -> dict[str, Any]:
    return {
        "path": spec.path,
        "kind": spec.kind.name,
        "shapes": spec.shapes,
        "stack": spec.stack,
        "dtype": spec.dtype,
        "arrangement": _encode_description(spec.arrangement),
    } | {key: value for key in ("sources", "only_looked_up") if (value := getattr(spec, key))}


def _decode_source(path: Any, blocks: Any) -> Source:
    def runs(axis: Any) -> Runs:
        return tuple((int(size), int(stride)) for size, stride in axis)

    views = (Strided(int(offset), tuple(map(runs, axes))) for offset, axes in blocks)
    return Source(tuple(path), tuple(views))


def decode_spec(fields: Mapping[str, Any]) -> LayerSpec:
    return LayerSpec(
        tuple(fields["path"]),
        kind_named(fields["kind"]),
        tuple((int(depth), int(columns)) for depth, columns in fields["shapes"]),
        tuple(fields["stack"]),
        jax.numpy.dtype(fields["dtype"]).name,
        _decode_description(fields["arrangement"]),
        tuple(_decode_source(*source) for source in fields.get("sources", ())),
        bool(fields.get("only_looked_up")),
    )


def portable(spec: LayerSpec, state: State) -> dict[str, dict[str, Any]]:
    """The arrays of each product, by the name of its input."""

    def arrays(product: Product) -> dict[str, Any]:
        found: dict[str, Any]
        if is_int8(product.weights):
            found = dict(zip(("values", "scales"), unpack_matrix(product.weights), strict=True))
        else:
            found = {"kernel": to_matrix(product.weights)}
        return found | companions_of(unbundled(product))

    by_slice = [
        dict(zip(spec.kind.inputs, map(arrays, products), strict=True))
        for products in stacks.slices(checked_products(spec, state), spec.stack)
    ]
    return stacks.stacked(by_slice, spec.stack)


def bundled_in(spec: LayerSpec, state: State) -> tuple[str, ...]:
    return bundled_names(product_in(spec, state, 0).weights)


def packed(
    spec: LayerSpec, stored: Mapping[str, Mapping[str, np.ndarray]], bundled: Sequence[str]
) -> State:
    """The inverse of `portable`, for the CPU at hand."""

    def product(arrays: Mapping[str, np.ndarray], shape: tuple[int, int]) -> Product:
        expected = {"values": shape, "kernel": shape, "scales": shape[1:]}
        sides = quantized_inputs(shape, spec.filters), shape[1]
        expected |= {name: companion.shape(*sides) for name, companion in COMPANIONS.items()}
        for name, array in arrays.items():
            if array.shape != expected[name] or (name == "values" and array.dtype != np.int8):
                raise ValueError(
                    f"'{name}' of '{spec.name}' has shape {array.shape} and dtype {array.dtype}"
                )
        if "kernel" in arrays:
            weights = float_weights(arrays["kernel"], spec.kind.gates, spec.filters)
        else:
            weights = pack_matrix(
                arrays["values"],
                arrays["scales"],
                spec.kind.gates,
                spec.filters,
                spec.only_looked_up,
            )
        return with_companions(weights, arrays)

    products = tuple(
        stacks.stacked_product(
            [product(one, shape) for one in stacks.slices(stored[name], spec.stack)],
            spec.stack,
            bundled,
        )
        for name, shape in zip(spec.kind.inputs, spec.shapes, strict=True)
    )
    return to_state(spec.kind, products)
