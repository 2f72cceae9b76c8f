"""Builds a product's integer schemes (`Form`s), from the fastest to the most precise."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers import stacks
from jaxint8._numerics.formats import INT8
from jaxint8._numerics.formats.integer import IntegerFormat
from jaxint8._numerics.rotation import asks_for_rotation
from jaxint8._ops.product import Product, unbundled
from jaxint8._ops.weights import bundled_names
from jaxint8._rounding.choice import choose, is_well_seen, overall_score
from jaxint8._rounding.plan import Form, ProductPlan, Site
from jaxint8._rounding.ranges import usual_range
from jaxint8._rounding.remedies import Choice, Setting, build_product
from jaxint8._rounding.rounded import Rounding
from jaxint8._rounding.rounders import ROUNDERS
from jaxint8._rounding.worst_case import for_unknown_inputs

# The time that a form adds to its product, as a share of what moving it to float adds.
_COSTS = {"static": 0.0, "safe": 0.03, "fitted": 0.06, "by window": 0.3}
# Above this error, a depthwise layer's channels differ too much for one range, even when smoothed.
# It then gets no range, and its input is not rounded.
_MOST_DEPTHWISE_ERROR = 0.03
_DIFFERENCES = {
    "fitted": "its smoothing and bias correction now assume inputs like the calibration data",
    "by window": "each window now gets its own range",
}


class Request(NamedTuple):
    """The options for one product, with the statistics and range of each slice of its stack."""

    site: Site
    seen: Sequence[InputStatistics]
    ranges: Sequence[Any]
    remedies: bool
    is_steady: bool  # Whether its input stays like the calibration data's, whatever the data.
    format: IntegerFormat

    def settings(self, level: str) -> list[Setting]:
        settings = []
        for seen, bounds in zip(self.seen, self.ranges, strict=True):
            fits = self.remedies and is_well_seen(seen)
            own_bounds = bounds if level == "static" else None
            fitted = fits and (level != "safe" or self.is_steady)
            settings.append(Setting(own_bounds, fits, fitted, ROUNDERS[self.format]))
        return settings


class Chooser:
    """Chooses and caches remedies, jointly for the plain products that share an input."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._choices: dict[Any, dict[int, Choice]] = {}
        self._kernels: dict[Any, dict[int, np.ndarray]] = {}
        for request in requests:
            for seen, matrix in zip(request.seen, request.site.matrices, strict=True):
                group = self._group(request, seen, matrix.kernel)
                self._kernels.setdefault(group, {})[id(matrix.kernel)] = matrix.kernel

    @staticmethod
    def _group(request: Request, seen: InputStatistics, kernel: np.ndarray) -> Any:
        spec = request.site.spec
        alone = not spec.is_plain or spec.kind.looks_up_weights
        return seen, request.remedies, request.format, id(kernel) if alone else None

    def choices(self, request: Request, level: str) -> list[Choice]:
        """Returns the chosen remedies for each slice of the stack."""
        chosen, site = [], request.site
        others_seen = any(map(is_well_seen, request.seen))
        others_fed = any(len(seen.trial_rows) for seen in request.seen)
        slices = zip(request.seen, site.matrices, request.settings(level), strict=True)
        for seen, (kernel, _), setting in slices:
            group = self._group(request, seen, kernel)
            is_unknown = others_seen or (others_fed and not len(seen.trial_rows))
            if is_unknown and request.remedies and not (setting.remedies or setting.bounds):
                smoothing = for_unknown_inputs(kernel, site.geometry)
                rounding = Rounding(setting.rounder, site.geometry, seen.fitted, smoothing)
                chosen.append(Choice(0.0, 0.0, rounding))
                continue
            if (group, setting) not in self._choices:
                kernels = self._kernels[group]
                best = choose(site, [*kernels.values()], seen, setting)
                self._choices[group, setting] = dict(zip(kernels, best, strict=True))
            chosen.append(self._choices[group, setting][id(kernel)])
        return chosen


def _build(request: Request, level: str, choices: Sequence[Choice]) -> Product:
    spec, _, matrices = request.site
    bounds = [setting.bounds for setting in request.settings(level)]
    build_one = functools.partial(build_product, request.site)
    by_slice = list(map(build_one, matrices, request.seen, bounds, choices))
    # The layer's own bias stays an array of floats, which can be trained.
    ours = ["smoothing"] + ["bias"] * (matrices[0].bias is None)
    return stacks.stacked_product(by_slice, spec.stack, ours if spec.may_bundle else ())


def _form(request: Request, level: str, choices: Sequence[Choice]) -> Form:
    used = {
        "smoothing": any(choice.smoothing is not None for choice in choices),
        "rotation": any(asks_for_rotation(choice.smoothing) for choice in choices),
        "error feedback": any(choice.rounding.feeds_back for choice in choices),
        "bias correction": any(choice.corrects_bias for choice in choices),
    }
    return Form(
        "static" if level == "static" else "dynamic",
        _COSTS[level] + ROUNDERS[request.format].cost,
        functools.partial(_build, request, level, choices),
        [choice.error for choice in choices],
        tuple(name for name in used if used[name]),
        level == "static",
        _DIFFERENCES.get(level, ""),
        level == "fitted",
        request.format.name,
    )


def _with_usual_range(form: Form, request: Request, choices: Sequence[Choice]) -> Form:
    """Returns the form with a checked static range, which a convolution tries first.

    That keeps its input in uint8, and clips nothing.
    """
    ranges = list(map(usual_range, request.seen, (own.smoothing for own in choices)))

    def build() -> Product:
        stack, bundled = request.site.spec.stack, bundled_names(form.product.weights)
        pairs = zip(stacks.slices(unbundled(form.product), stack), ranges, strict=True)
        by_slice = [product._replace(usual_range=own) for product, own in pairs]
        return stacks.stacked_product(by_slice, stack, (*bundled, "usual_range"))

    return dataclasses.replace(form, build=build, has_range=True)


def _dynamic_forms(
    plan: ProductPlan, chooser: Chooser, request: Request, shares_ranges: bool
) -> list[Form]:
    """Returns a product's dynamic forms, and sets `plan.fit` to make its fitted form later."""
    has_images = shares_ranges and any(len(seen.details.rows) for seen in request.seen)
    safe = chooser.choices(request, "safe")
    first = _form(request, "safe", safe)
    if request.site.geometry.is_depthwise and overall_score(safe) > _MOST_DEPTHWISE_ERROR:
        has_images = False

    def fit() -> Form | None:
        choices = chooser.choices(request, "fitted")
        if not overall_score(choices) < overall_score(safe):
            return None
        form = _form(request, "fitted", choices)
        form = _with_usual_range(form, request, choices) if has_images else form
        form.product  # noqa: B018  Built now, while its input's error feedback is cached.
        return form

    plan.fit = fit
    if not has_images:
        return [first]
    ranged = _with_usual_range(first, request, safe)
    first.cost, first.difference = _COSTS["by window"], _DIFFERENCES["by window"]
    return [ranged, first]


def integer_forms(
    plan: ProductPlan, chooser: Chooser, activations: str, guarded: bool, request: Request
) -> list[Form]:
    """Returns a product's integer forms, fastest first.

    A format of under 8 bits has only one, since the guard's next step is INT8.
    """
    static = activations == "static"
    unseen = any(bounds is None for bounds in request.ranges)
    if static and (unseen or (guarded and not all(map(is_well_seen, request.seen)))):
        static, plan.reason = False, "it saw too few rows to set a static range"
    levels = ["static"] if static else ["safe"] if request.format is not INT8 else []
    forms = [_form(request, level, chooser.choices(request, level)) for level in levels]
    if request.format is INT8 and (guarded or not static):
        forms += _dynamic_forms(plan, chooser, request, activations == "auto")
    forms[0].product  # noqa: B018  Built now, while its input's error feedback is cached.
    return forms
