"""Decides which forms each product may take, from the options, the rules and the statistics."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._calibration.findings import Findings, input_names
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers import stacks
from jaxint8._layers.kind import ConvKernel, LayerSpec
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey
from jaxint8._ops.product import Product
from jaxint8._rounding import convolution, kept_in_float, remedies, tables
from jaxint8._rounding.choice import Choice, Setting, Trials, choose, is_well_seen, overall_score
from jaxint8._rounding.plan import Form, ProductPlan, Site
from jaxint8._rounding.rounded import sweeps_of
from jaxint8._rounding.rules import Rule, rule_for
from jaxint8._rounding.worst_case import for_unknown_inputs
from jaxint8._running.progress import track
from jaxint8._running.structure import Structure

# The time that a form adds to its product, against that of moving it to float.
_COSTS = {"static": 0.0, "safe": 0.03, "fitted": 0.06, "by window": 0.3}
_DIFFERENCES = {
    "fitted": "its remedies now assume inputs like the calibration data",
    "by window": "each window now gets its own range",
}


class Options(NamedTuple):
    activations: str
    remedies: bool
    guarded: bool
    rules: Sequence[Rule]


class _Request(NamedTuple):
    """What is asked of one product, in each slice of its stack."""

    site: Site
    seen: Sequence[InputStatistics]
    ranges: Sequence[Any]
    remedies: bool
    is_steady: bool  # Whether its input stays like the calibration data's, whatever the data.

    def settings(self, level: str) -> list[Setting]:
        settings = []
        for seen, bounds in zip(self.seen, self.ranges, strict=True):
            fits = self.remedies and is_well_seen(seen)
            own_bounds = bounds if level == "static" else None
            fitted = fits and (level != "safe" or self.is_steady)
            settings.append(Setting(own_bounds, fits, fitted))
        return settings


class _Chooser:
    """Plain products of one input are chosen together."""

    def __init__(self, requests: Sequence[_Request]) -> None:
        self._choices: dict[Any, dict[int, Choice]] = {}
        self._kernels: dict[Any, dict[int, np.ndarray]] = {}
        for request in requests:
            for seen, matrix in zip(request.seen, request.site.matrices, strict=True):
                group = self._group(request, seen, matrix.kernel)
                self._kernels.setdefault(group, {})[id(matrix.kernel)] = matrix.kernel

    @staticmethod
    def _group(request: _Request, seen: InputStatistics, kernel: np.ndarray) -> Any:
        kind = request.site.spec.kind
        alone = kind.gates > 1 or kind.looks_up_weights or request.site.spec.filters
        return seen, request.remedies, id(kernel) if alone else None

    def choices(self, request: _Request, level: str) -> list[Choice]:
        """For each slice of the stack."""
        chosen, spec = [], request.site.spec
        others_seen = any(map(is_well_seen, request.seen))
        slices = zip(request.seen, request.site.matrices, request.settings(level), strict=True)
        for seen, (kernel, _), setting in slices:
            group = self._group(request, seen, kernel)
            if others_seen and request.remedies and not (setting.remedies or setting.bounds):
                chosen.append(Choice(0.0, 0.0, for_unknown_inputs(kernel, spec.filters)))
                continue
            if (group, setting) not in self._choices:
                kernels = self._kernels[group]
                best = _best(spec, [*kernels.values()], seen, setting)
                self._choices[group, setting] = dict(zip(kernels, best, strict=True))
            chosen.append(self._choices[group, setting][id(kernel)])
        return chosen


@np.errstate(all="ignore")  # A candidate that overflows scores NaN, and loses.
def _best(
    spec: LayerSpec, kernels: Sequence[np.ndarray], seen: InputStatistics, setting: Setting
) -> list[Choice]:
    if not len(seen.trial_rows):
        return [Choice(0.0, 0.0)] * len(kernels)
    trials: Trials
    if isinstance(spec.arrangement, ConvKernel):
        trials = convolution.ConvTrials(spec.arrangement, kernels[0], seen, setting)
    else:
        trials = remedies.MatrixTrials(spec.kind, kernels, seen, setting)
    return choose(trials, seen, setting)


def _build(request: _Request, level: str, choices: Sequence[Choice]) -> Product:
    spec, _, matrices = request.site
    bounds = [setting.bounds for setting in request.settings(level)]
    build_one = functools.partial(remedies.build_product, spec.kind)
    if spec.filters:
        build_one = functools.partial(convolution.build_product, spec.filters)
    by_slice = list(map(build_one, matrices, request.seen, bounds, choices))
    # The layer's own bias stays an array of floats, which can be trained.
    ours = ["smoothing"] + ["bias"] * (matrices[0].bias is None)
    return stacks.stacked_product(by_slice, spec.stack, ours if spec.is_plain else ())


def _form(request: _Request, level: str, choices: Sequence[Choice]) -> Form:
    used = {
        "smoothing": any(choice.smoothing is not None for choice in choices),
        "error feedback": any(choice.feeds_back for choice in choices),
        "bias correction": any(choice.corrects_bias for choice in choices),
    }
    return Form(
        "static" if level == "static" else "dynamic",
        _COSTS[level],
        functools.partial(_build, request, level, choices),
        [choice.error for choice in choices],
        tuple(name for name in used if used[name]),
        level == "static",
        _DIFFERENCES.get(level, ""),
        level == "fitted",
    )


def _with_usual_range(form: Form, request: _Request, choices: Sequence[Choice]) -> Form:
    """Trying the usual range first keeps a convolution's input in uint8, and clips nothing."""
    ranges = list(map(convolution.usual_range, request.seen, (own.smoothing for own in choices)))
    stacked = stacks.stacked(ranges, request.site.spec.stack)
    return dataclasses.replace(
        form, build=lambda: form.product._replace(usual_range=stacked), has_range=True
    )


def _add_dynamic_forms(
    plan: ProductPlan, chooser: _Chooser, request: _Request, shares_ranges: bool
) -> None:
    has_images = shares_ranges and any(len(seen.details.rows) for seen in request.seen)
    safe = chooser.choices(request, "safe")
    first = _form(request, "safe", safe)

    def fit() -> Form | None:
        choices = chooser.choices(request, "fitted")
        if not overall_score(choices) < overall_score(safe):
            return None
        form = _form(request, "fitted", choices)
        form = _with_usual_range(form, request, choices) if has_images else form
        form.product  # noqa: B018  Built now, while its input's sweeps are at hand.
        return form

    plan.fit = fit
    plan.forms.insert(0, first)
    if has_images:
        plan.forms.insert(0, _with_usual_range(first, request, safe))
        first.cost, first.difference = _COSTS["by window"], _DIFFERENCES["by window"]


def _add_int8_forms(
    plan: ProductPlan, chooser: _Chooser, request: _Request, activations: str, guarded: bool
) -> None:
    static = activations == "static"
    unseen = any(bounds is None for bounds in request.ranges)
    if static and (unseen or (guarded and not all(map(is_well_seen, request.seen)))):
        static, plan.reason = False, "it saw too few rows to set a static range"
    if guarded or not static:
        _add_dynamic_forms(plan, chooser, request, activations == "auto")
    if static:
        plan.forms.insert(0, _form(request, "static", chooser.choices(request, "static")))


def _no_statistics(depth: int) -> InputStatistics:
    return InputStatistics.empty(depth, grouped=True)  # Which has no room for covariances.


def plan_products(
    host: Host,
    survey: Survey,
    found: Findings,
    structure: Structure,
    options: Options,
    progress: bool | None,
) -> list[ProductPlan]:
    plans, rules = [], {}
    is_causal = structure.is_causal or any(map(kept_in_float.masks_a_tap, survey.layers.values()))
    for spec in survey.layers.values():
        for number, matrices in enumerate(stacks.float_matrices(spec, host.float_params(spec))):
            site, (depth, columns) = Site(spec, number, matrices), spec.shapes[number]
            work = found.workload.rows[spec.name] * depth * columns
            plans.append(plan := ProductPlan(site, work, [site.float_form()]))
            rule = rules[plan] = rule_for(options.rules, spec, number)
            if rule and rule.skip:
                plan.reason, plan.skipped = f"skipped by the rule {rule.pattern!r}", True
            elif reason := kept_in_float.for_its_meaning(spec, structure, is_causal):
                plan.reason = reason
            elif options.guarded and spec.path in survey.readers and not spec.only_looked_up:
                plan.keeps_weights = True
                plan.reason = (
                    f"it is also read as values, by {survey.readers[spec.path]}, and would have "
                    "to be unpacked on every call"
                )
            elif options.guarded:
                plan.reason = kept_in_float.for_the_guard(plan, found)
    multiplied = [plan for plan in plans if not plan.spec.only_looked_up]
    if options.guarded and kept_in_float.gain_nothing(host, found, multiplied):
        for plan in multiplied:
            # A rule or a drop-in is the user's own choice.
            if not (plan.reason or rules[plan] or plan.spec.path in survey.on_the_fly):
                plan.reason = "it is too small a part of the model to gain speed or size"

    requests = {}
    for plan in plans:
        if plan.reason is None and plan.spec.only_looked_up:
            plan.forms.insert(0, tables.table_form(plan.site))
        elif plan.reason is None:
            rule, names = rules[plan], input_names(plan.spec, plan.site.number)
            never_run = _no_statistics(plan.spec.shapes[plan.site.number][0])
            requests[plan] = _Request(
                plan.site,
                [found.statistics.get(name, never_run) for name in names],
                [found.ranges.get(name) for name in names],
                options.remedies if rule is None or rule.remedies is None else rule.remedies,
                plan.spec.name in structure.steady and not plan.site.number,
            )
    chooser = _Chooser(list(requests.values()))
    for plan, request in track(requests.items(), "Rounding", progress):
        rule = rules[plan]
        activations = (rule and rule.activations) or options.activations
        activations = activations if found.sample else "dynamic"
        edited = not found.edited.isdisjoint(input_names(plan.spec, plan.site.number))
        activations = "static" if activations == "auto" and edited else activations
        # On a range that a whole image shares, later inputs would move earlier outputs.
        activations = "dynamic" if activations == "auto" and is_causal else activations
        _add_int8_forms(plan, chooser, request, activations, options.guarded)
        plan.form.product  # noqa: B018  Built now, while its input's sweeps are at hand.
    sweeps_of.cache_clear()
    return plans
