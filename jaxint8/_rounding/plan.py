"""For each product, the forms that it can take, from the fastest to the safest."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._calibration.findings import Findings, input_names
from jaxint8._layers import stacks
from jaxint8._layers.kind import LayerSpec, Matrix
from jaxint8._ops.product import Product
from jaxint8._rounding.remedies import (
    FEWEST_ROWS,
    Choice,
    best_choices,
    build_product,
    no_smoothing,
)
from jaxint8._rounding.rules import Rule
from jaxint8._running.probe import float_product

# A static range may have this many times the error of a range for each row.
_ABOUT_AS_ACCURATE = 1.2
# With fewer inputs or outputs, quantizing or padding costs more than the product saves.
_SMALLEST_SIDE = 8


class Options(NamedTuple):
    activations: str
    remedies: bool
    guarded: bool


@dataclasses.dataclass
class Form:
    mode: str  # "static", "dynamic" or "float"
    build: Callable[[], Product]
    error: float = 0.0
    remedies: tuple[str, ...] = ()

    @functools.cached_property
    def product(self) -> Product:
        return self.build()


@dataclasses.dataclass
class ProductPlan:
    """`forms` ends in float. `chosen` indexes it, and `reason` explains any exception."""

    spec: LayerSpec
    index: int
    multiply_adds: int
    forms: list[Form]
    chosen: int = 0
    reason: str | None = None
    skipped: bool = False

    @property
    def form(self) -> Form:
        return self.forms[self.chosen]


def _uniform(products: Sequence[Product], shape: tuple[int, int]) -> list[Product]:
    """Gives every slice of a stack the arrays that any of them has."""
    depth, columns = shape
    neutral: dict[str, Any] = {
        "bias": np.zeros(columns, np.float32),
        "smoothing": no_smoothing(depth),
    }
    used = {n: v for n, v in neutral.items() if any(getattr(p, n) is not None for p in products)}
    return [
        p._replace(**{n: v for n, v in used.items() if getattr(p, n) is None}) for p in products
    ]


def _root_mean_square(values: Sequence[float]) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def plan_product(
    spec: LayerSpec,
    index: int,
    matrices: Sequence[Matrix],
    found: Findings,
    options: Options,
    rule: Rule | None,
) -> ProductPlan:
    depth, columns = shape = spec.shapes[index]
    work = found.workload.rows[spec.name] * depth * columns
    in_float = Form("float", lambda: float_product(spec, matrices))
    if rule and rule.skip:
        reason = f"skipped by the rule {rule.pattern!r}"
        return ProductPlan(spec, index, work, [in_float], reason=reason, skipped=True)
    if options.guarded and min(shape) < _SMALLEST_SIDE:
        reason = f"{depth} x {columns} is too small to gain speed"
        return ProductPlan(spec, index, work, [in_float], reason=reason)

    activations = (rule and rule.activations) or options.activations
    remedies = options.remedies if rule is None or rule.remedies is None else rule.remedies
    names = input_names(spec, index)
    statistics = [found.statistics[name] for name in names]
    by_slice = [
        best_choices(spec.kind, matrix.kernel, seen, found.ranges[name], remedies)
        for matrix, seen, name in zip(matrices, statistics, names, strict=True)
    ]

    def form(mode: str) -> Form:
        choices: list[Choice] = [best[mode] for best in by_slice]

        def build() -> Product:
            build_one = functools.partial(build_product, spec.kind)
            products = list(map(build_one, matrices, statistics, choices))
            return stacks.stacked(_uniform(products, shape), spec.stack)

        used = {
            "smoothing": any(choice.smoothing is not None for choice in choices),
            "error feedback": any(choice.feeds_back for choice in choices),
            "bias correction": any(choice.corrects_bias for choice in choices),
        }
        error = _root_mean_square([choice.error for choice in choices])
        return Form(mode, build, error, tuple(name for name in used if used[name]))

    if activations == "auto":
        static, dynamic = (
            _root_mean_square([best[mode].score for best in by_slice])
            for mode in ("static", "dynamic")
        )
        trusted = all(s.count >= FEWEST_ROWS and (s.lows < s.highs).any() for s in statistics)
        activations = "static" if trusted and static <= _ABOUT_AS_ACCURATE * dynamic else "dynamic"
    modes = ("static", "dynamic") if activations == "static" else ("dynamic",)
    return ProductPlan(spec, index, work, [*map(form, modes), in_float])


def int8_multiply_adds(plans: Sequence[ProductPlan]) -> int:
    return sum(plan.multiply_adds for plan in plans if plan.form.mode != "float")
