"""Lists the schemes (`Form`s) that each product can take, from the fastest to the most precise."""

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jaxint8._layers import stacks
from jaxint8._layers.kind import LayerSpec, Matrix
from jaxint8._numerics.filters import Filters
from jaxint8._ops.product import Product, unbundled
from jaxint8._ops.weights import quantize_matrix


@dataclasses.dataclass(eq=False)
class Form:
    """One scheme for a product: its weight format, its kind of range and its remedies.

    `cost` is the time that it adds to its product, as a share of what moving it to float adds.
    """

    mode: str  # "static", "dynamic" or "float"
    cost: float
    build: Callable[[], Product]
    errors: Sequence[float] = (0.0,)  # The product's own relative error, in each slice.
    remedies: tuple[str, ...] = ()
    has_range: bool = False
    difference: str = ""  # How it differs from the form before it, if the modes do not say.
    is_fitted: bool = False
    weights: str = "int8"  # The name of the weights' format.
    is_shelved: bool = dataclasses.field(default=False, init=False)
    _built: Product | None = dataclasses.field(default=None, init=False, repr=False)

    @property
    def is_narrow(self) -> bool:
        """Whether its weights have under 8 bits."""
        return self.cost < 0

    def error(self, but: Collection[int] = ()) -> float:
        return float(np.sqrt(np.mean(np.square(np.delete(self.errors, list(but))))))

    @property
    def product(self) -> Product:
        # Python 3.11's `cached_property` would let only one thread build any form at a time.
        if self._built is None:
            self._built = self.build()
        return self._built

    def shelve(self, product: Product) -> None:
        """Replaces the form's product with a copy that lies in a temporary file."""
        self._built, self.is_shelved = product, True

    def forget_product(self) -> None:
        self._built, self.is_shelved = None, False


class Site(NamedTuple):
    """One product of a layer, with its float matrix in each slice of the stack."""

    spec: LayerSpec
    number: int
    matrices: Sequence[Matrix[np.ndarray]]

    @property
    def geometry(self) -> Filters:
        return self.spec.geometry(self.number)

    def float_form(self) -> Form:
        return Form(
            "float", 1.0, lambda: stacks.float_product(self.spec, self.matrices), weights="float"
        )


@dataclasses.dataclass(eq=False)
class ProductPlan:
    """The forms that one product may take, and which of them is chosen.

    `forms` ends in float. `chosen` indexes it, and `reason` explains any exception.

    `note` says why its weights cannot have the format that was asked for.
    `float_slices` are the slices of a stack that multiply in float, though the others do not.
    `fit` makes the form whose remedies assume inputs like the calibration data, if that is better.
    `widen` makes the INT8 forms of a product that has only a 4-bit one so far.
    """

    site: Site
    multiply_adds: int
    forms: list[Form]
    chosen: int = 0
    reason: str | None = None
    note: str | None = None
    skipped: bool = False
    keeps_weights: bool = False
    has_experts: bool = False
    float_slices: Collection[int] = ()
    fit: Callable[[], Form | None] = lambda: None
    input_key: Hashable = None  # Products that share an input have the same key.
    widen: Callable[[], list[Form]] | None = None

    def add_wider_forms(self) -> None:
        if self.widen:
            self.forms[-1:-1], self.widen = self.widen(), None

    def add_fitted_form(self) -> None:
        """Inserts the fitted form, if it is better, after the first dynamic INT8 one.

        Few models need it, so it is made late.
        """
        form, self.fit = self.fit(), lambda: None
        if form:
            kinds = [(own.mode, own.weights) for own in self.forms]
            self.forms.insert(kinds.index(("dynamic", form.weights)) + 1, form)

    def free_other_forms(self) -> None:
        """Frees the packed weights of every form but the chosen one."""
        for form in self.forms:
            if form is not self.form:
                form.forget_product()

    @property
    def has_widened(self) -> bool:
        return self.forms[0].is_narrow and self.chosen > 0

    @property
    def weight_count(self) -> int:
        return math.prod(self.spec.stack) * math.prod(self.spec.shapes[self.site.number])

    @property
    def spec(self) -> LayerSpec:
        return self.site.spec

    @property
    def form(self) -> Form:
        return self.forms[self.chosen]

    @property
    def replaces_its_layer(self) -> bool:
        """Whether our operation runs this product in place of the original layer.

        Convolutions and experts are replaced even in float, as ours are far faster than XLA's.
        """
        untouched = self.skipped or self.keeps_weights
        is_faster = bool(self.site.geometry.taps) or self.has_experts
        return self.form.mode != "float" or (is_faster and not untouched)

    @property
    def product(self) -> Product:
        return self.mixed(self.float_slices) if self.float_slices else self.form.product

    @property
    def int8_multiply_adds(self) -> int:
        if self.form.mode == "float":
            return 0
        slices = math.prod(self.spec.stack)
        return self.multiply_adds * (slices - len(self.float_slices)) // slices

    def mixed(self, float_slices: Collection[int]) -> Product:
        """Returns the most precise INT8 form's product, with float inputs in some slices.

        The slices of a stack are one array, so these keep INT8 weights too. They are rounded
        plainly, as remedies are for inputs that are quantized.
        """
        by_slice = stacks.slices(unbundled(self.forms[-2].product), self.spec.stack)
        for at in float_slices:
            kernel, bias = self.site.matrices[at]
            weights = quantize_matrix(kernel, self.spec.kind.gates, self.spec.filters)
            by_slice[at] = Product(weights, bias, in_float=np.ones((), np.float32))
        return stacks.stacked_product(by_slice, self.spec.stack)
