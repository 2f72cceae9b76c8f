"""A layer's products, and the flat dictionary of arrays that they are stored as."""

import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.kind import Description, Kind, LayerSpec, Params, filters_in
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._numerics.window import Window
from jaxint8._ops.operation import Products
from jaxint8._ops.product import (
    COMPANIONS,
    Product,
    checked_product,
    companions_of,
    has_its_companions,
    with_companions,
)
from jaxint8._ops.weights import is_integer, layout_of, of_layer, quantize_matrix
from jaxint8._runtime.warning import warn

T = TypeVar("T")
# No key is "kernel": a float layer given an int8 kernel would cast it and run without complaint.
State = Mapping[str, Any]
_FIELDS = ("packed", *COMPANIONS)
HOOK = "hook"


class Seen(NamedTuple):
    """The inputs that one call gave to a layer, as calibration records them.

    `inputs` has, for each product, `[M, K]` rows and a mask of those that count (None for all).
    A convolution's inputs are pixels, and `rows` counts the pixels of its result.
    A look-up has no inputs, and its `rows` are its ids.
    `experts` is the slice of the stack that each row chose, in a mixture of experts.
    """

    inputs: tuple[tuple[Array, Array | None], ...]
    rows: int
    steps: int = 1
    window: Window | None = None
    experts: Array | None = None
    is_sorted: bool = False  # Whether the rows are sorted by expert.


class Hook(Protocol):
    """A pytree that stands in for a layer's products while a model is being calibrated."""

    def run(self, compute: Callable[[Products], T], seen: Callable[[T], Seen] | None) -> T: ...


def state_keys(kind: Kind) -> list[str]:
    return [HOOK, *(f"{name}_{field}" for name in kind.inputs for field in _FIELDS)]


def to_state(kind: Kind, products: Products) -> State:
    return {
        f"{name}_{field}": jnp.asarray(array)
        for name, product in zip(kind.inputs, products, strict=True)
        for field, array in ({"packed": product.weights.packed} | companions_of(product)).items()
    }


def no_weights(spec: LayerSpec) -> ValueError:
    return ValueError(
        f"Layer '{spec.name}' has no quantized weights in these variables. Pass the variables "
        "that jaxint8.quantize or jaxint8.load returned with this model."
    )


def product_in(spec: LayerSpec, state: State, number: int) -> Product:
    name = spec.kind.inputs[number]
    arrays = {field: state[key] for field in _FIELDS if (key := f"{name}_{field}") in state}
    if "packed" not in arrays:
        raise no_weights(spec)
    weights = of_layer(arrays.pop("packed"), spec.shapes[number], spec.kind.gates, spec.filters)
    # A user may have cast every float leaf of the model.
    return with_companions(weights, {field: a.astype(np.float32) for field, a in arrays.items()})


def from_state(spec: LayerSpec, state: State) -> Products:
    return tuple(product_in(spec, state, number) for number in range(len(spec.shapes)))


def part_of(spec: LayerSpec, state: State, number: int) -> State:
    """Returns the entries of a layer's state that one of its products needs."""
    own = f"{spec.kind.inputs[number]}_"
    return {key: value for key, value in state.items() if key == HOOK or key.startswith(own)}


def checked_products(spec: LayerSpec, state: State) -> Products:
    """Returns a layer's products, after checking that their arrays belong with their weights.

    Traced weights cannot be checked here, so the handlers check them when they run.
    """
    products = from_state(spec, state)
    for product in products:
        packed = product.weights.packed
        if not is_integer(product.weights):
            fits = companions_of(product).keys() <= {"bias"}
        else:
            fits = is_traced(packed) or bool(has_its_companions(product, np.asarray(packed)))
        if not fits:
            raise ValueError(
                f"The weights of layer '{spec.name}' were made for other arrays than those beside "
                "them, as when a checkpoint is restored into another quantization's variables. "
                "Use jaxint8.save and jaxint8.load, or restore without a template."
            )
    return products


def check_no_float_weights(spec: LayerSpec, names: Container[str]) -> None:
    if stale := [name for name in spec.kind.parameters if name in names]:
        raise ValueError(
            f"Layer '{spec.name}' is quantized, so its float '{stale[0]}' would be ignored. Put "
            "new weights in the float model, and quantize that again."
        )


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer that is ready to run: its products, or the hook that replaces them in calibration."""

    products: Products | Hook
    dtype: Any
    arrangement: Description
    depth: int  # The number of input features, K.
    title: str = "The layer"
    only_looked_up: bool = False

    @classmethod
    def frozen(cls, spec: LayerSpec, state: State, has_experts: bool = False) -> "Layer":
        """Builds a layer from quantized state, which with `has_experts` keeps one stacked axis."""
        if HOOK in state:
            products = state[HOOK]
        else:
            products = checked_products(spec, state)
            for weights in (product.weights for product in products):
                packed = weights.packed
                one: Any = jax.ShapeDtypeStruct(packed.shape[has_experts:], packed.dtype)
                layout_of(
                    dataclasses.replace(weights, packed=one),
                    f"The variables of layer '{spec.name}'",
                )
        title, dtype, depth = f"Layer '{spec.name}'", jnp.dtype(spec.dtype), spec.shapes[0][0]
        return cls(products, dtype, spec.arrangement, depth, title, spec.only_looked_up)

    @classmethod
    def on_the_fly(cls, kind: Kind, params: Params, arrangement: Description) -> "Layer":
        gates, filters = kind.gates, filters_in(arrangement)
        products = tuple(
            checked_product(
                quantize_matrix(kernel, gates, filters), bias, None, gates, slides=bool(filters)
            )
            for kernel, bias in kind.matrices(params, arrangement)
        )
        dtype = jnp.result_type(*jax.tree.leaves(params))
        return cls(products, dtype, arrangement, products[0].weights.shape[0])

    def warn_of_unpacking(self, how: str) -> None:
        warn(
            f"{self.title} is quantized and is {how}, so it is unpacked on every call, which is "
            "slow. Quantize with that call as the method, or keep it in float with a Rule."
        )

    def check_real(self, x: Array) -> None:
        if jnp.iscomplexobj(x):
            raise TypeError(f"{self.title} is quantized and needs real inputs, not complex ones.")

    def float_input(self, x: Array) -> jax.Array:
        """Checks that `x` is real and has K features, and returns it in float32."""
        self.check_real(x)
        if jnp.shape(x)[-1:] != (self.depth,):
            raise ValueError(
                f"{self.title} takes {self.depth} features on the last axis, but its input has "
                f"shape {jnp.shape(x)}."
            )
        return jnp.asarray(x, np.float32)

    def run(self, compute: Callable[[Products], T], seen: Callable[[T], Seen] | None = None) -> T:
        if isinstance(self.products, tuple):
            return compute(self.products)
        return self.products.run(compute, seen)

    def output_dtype(self, requested: Any, *inputs: Array) -> Any:
        """Returns the requested dtype, or else promotes the inputs and parameters as Flax does."""
        return jnp.result_type(*inputs, self.dtype) if requested is None else requested
