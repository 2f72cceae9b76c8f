"""A layer's products in a file: plain int8 and scales, whatever the CPU packs them as."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxint8._files.schema import (
    ANYTHING,
    FINITE,
    NOT_NAN,
    ByName,
    Is,
    Schema,
    Tensor,
    check,
    one_of,
    require,
)
from jaxint8._layers import stacks
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import State, checked_products, product_in, to_state
from jaxint8._ops.product import COMPANIONS, Product, companions_of, unbundled, with_companions
from jaxint8._ops.weights import (
    bundled_names,
    float_weights,
    is_int8,
    pack_matrix,
    to_matrix,
    unpack_matrix,
)

BUNDLE = [one_of(("smoothing", "bias", "usual_range"))]


def _finite_and(wanted: str, test: Callable[[np.ndarray], np.ndarray]) -> Is:
    return Is(f"finite, {wanted}", lambda array: np.isfinite(array).all() and test(array).all())


_RANGES = _finite_and("with low <= high", lambda ends: ends[..., 0] <= ends[..., 1])
# What a product's tensors may hold, where that is not every finite number.
_VALUES = {
    "scales": _finite_and("and not negative", lambda scales: scales >= 0),
    "bias": NOT_NAN,  # An infinite bias masks an output.
    "range": _RANGES,
    "usual_range": Is("of 2 or 4 numbers", lambda own: own.shape[-1] in (2, 4), _RANGES),
    "smoothing": _finite_and("with positive factors", lambda rows: rows[..., 1, :] > 0),
}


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


def _product_schema(spec: LayerSpec, number: int, in_float: bool) -> Schema:
    def floats(name: str, shape: tuple[int | str, ...]) -> Tensor:
        return Tensor(np.float32, (*spec.stack, *shape), _VALUES.get(name, FINITE))

    shape, geometry = spec.shapes[number], spec.geometry(number)
    sides = geometry.channels, geometry.features
    companions = {name: floats(name, own.shape(*sides)) for name, own in COMPANIONS.items()}
    # A traced cell's own biases are added to this one.
    bias = {"bias?" if spec.is_module or spec.kind.gates == 1 else "bias": companions.pop("bias")}
    if in_float:
        return bias | {"kernel": floats("kernel", shape)}
    del companions["usual_range"]
    if geometry.taps:
        companions["usual_range"] = floats("usual_range", ("numbers",))
    values = Tensor(np.int8, (*spec.stack, *shape))
    weights = {"values": values, "scales": floats("scales", shape[1:])}
    return bias | weights | {f"{name}?": own for name, own in companions.items()}


def _check_stored(spec: LayerSpec, stored: Any, bundled: Sequence[str]) -> None:
    """No key is ignored here, since each changes the results."""
    where = f"layers/{spec.name}"
    check(stored, dict.fromkeys(spec.kind.inputs, ByName(ANYTHING)), where)
    require(
        len(stored) == len(spec.shapes), f"'{where}' has other products than {spec.kind.inputs}"
    )
    for number, name in enumerate(spec.kind.inputs):
        schema = _product_schema(spec, number, "kernel" in stored[name])
        check(stored[name], schema, f"{where}/{name}")
        for key in stored[name]:
            require(key in schema or f"{key}?" in schema, f"'{where}/{name}' cannot have '{key}'")
    require(
        not bundled or (spec.may_bundle and {*bundled, "values"} <= stored["input"].keys()),
        f"'{spec.name}' cannot bundle {list(bundled)} with its weights",
    )


def packed(spec: LayerSpec, stored: Any, bundled: Sequence[str]) -> State:
    """The inverse of `portable`, for the CPU at hand."""
    _check_stored(spec, stored, bundled)

    def product(arrays: Mapping[str, np.ndarray]) -> Product:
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
            [product(one) for one in stacks.slices(stored[name], spec.stack)],
            spec.stack,
            bundled,
        )
        for name in spec.kind.inputs
    )
    return to_state(spec.kind, products)
