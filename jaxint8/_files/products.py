"""Stores a layer's products as their format's tensors, which do not depend on the CPU."""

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
from jaxint8._numerics.formats import FLOAT, FORMATS, INT8
from jaxint8._numerics.formats.integer import IntegerFormat
from jaxint8._numerics.formats.interface import WeightFormat
from jaxint8._numerics.rotation import has_valid_signs
from jaxint8._ops.product import COMPANIONS, Product, companions_of, unbundled, with_companions
from jaxint8._ops.weights import bundled_names, float_weights, pack_tensors, tensors_of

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
_MAY_ROTATE = _finite_and("with positive factors, or a rotation's signs", has_valid_signs)


def portable(spec: LayerSpec, state: State) -> dict[str, dict[str, Any]]:
    """Returns each product's arrays as a file holds them, by the name of its input."""

    def arrays(product: Product) -> dict[str, Any]:
        return {**tensors_of(product.weights), **companions_of(unbundled(product))}

    by_slice = [
        dict(zip(spec.kind.inputs, map(arrays, products), strict=True))
        for products in stacks.slices(checked_products(spec, state), spec.stack)
    ]
    return stacks.stacked(by_slice, spec.stack)


def bundled_in(spec: LayerSpec, state: State) -> tuple[str, ...]:
    return bundled_names(product_in(spec, state, 0).weights)


def _format_in(arrays: Mapping[str, Any]) -> WeightFormat:
    return next((own for own in FORMATS.values() if own.main_tensor in arrays), INT8)


def _product_schema(spec: LayerSpec, number: int, format: WeightFormat) -> Schema:
    def floats(name: str, shape: tuple[int | str, ...]) -> Tensor:
        return Tensor(np.float32, (*spec.stack, *shape), allowed.get(name, FINITE))

    shape, geometry = spec.shapes[number], spec.geometry(number)
    allowed = _VALUES if geometry.taps else _VALUES | {"smoothing": _MAY_ROTATE}
    sides = geometry.channels, geometry.features
    companions = {name: floats(name, own.shape(*sides)) for name, own in COMPANIONS.items()}
    # A traced cell's own biases are added to this one.
    bias = {"bias?" if spec.is_module or spec.kind.gates == 1 else "bias": companions.pop("bias")}
    weights = {
        name: floats(name, own) if dtype is np.float32 else Tensor(dtype, (*spec.stack, *own))
        for name, (dtype, own) in format.tensor_types(*shape).items()
    }
    if format is FLOAT:
        return bias | weights
    del companions["usual_range"]
    if geometry.taps:
        companions["usual_range"] = floats("usual_range", ("numbers",))
    return bias | weights | {f"{name}?": own for name, own in companions.items()}


def _check_stored(spec: LayerSpec, stored: Any, bundled: Sequence[str]) -> None:
    """Checks a layer's stored arrays. Unknown keys are refused, as each would change results."""
    where = f"layers/{spec.name}"
    check(stored, dict.fromkeys(spec.kind.inputs, ByName(ANYTHING)), where)
    require(
        len(stored) == len(spec.shapes), f"'{where}' has other products than {spec.kind.inputs}"
    )
    for number, name in enumerate(spec.kind.inputs):
        format = _format_in(stored[name])
        require(
            format.serves(spec.kind.gates, spec.filters), f"'{where}' cannot be in {format.name}"
        )
        schema = _product_schema(spec, number, format)
        check(stored[name], schema, f"{where}/{name}")
        for key in stored[name]:
            require(key in schema or f"{key}?" in schema, f"'{where}/{name}' cannot have '{key}'")
        for one in stacks.slices(stored[name], spec.stack):
            flaw = format.flaw(one, spec.shapes[number][0])
            require(not flaw, f"in '{where}/{name}', {flaw}")
    first = stored["input"]
    require(
        not bundled or (spec.may_bundle and {*bundled, "scales"} <= first.keys()),
        f"'{spec.name}' cannot bundle {list(bundled)} with its weights",
    )


def packed(spec: LayerSpec, stored: Any, bundled: Sequence[str]) -> State:
    """Checks a layer's stored arrays and packs them for this CPU, which undoes `portable`."""
    _check_stored(spec, stored, bundled)

    def product(arrays: Mapping[str, np.ndarray], shape: tuple[int, int]) -> Product:
        format, gates = _format_in(arrays), spec.kind.gates
        tensors = {name: arrays[name] for name in format.tensor_types(*shape)}
        if isinstance(format, IntegerFormat):
            weights = pack_tensors(format, tensors, shape, gates, spec.filters, spec.only_looked_up)
        else:
            weights = float_weights(format.matrix(tensors, shape[0]), gates, spec.filters)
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
