"""Decides which forms each product may take, from the options, the rules and the statistics."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._calibration.findings import Findings, input_names
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers import stacks
from jaxint8._layers.kind import ConvKernel
from jaxint8._models.arrays import size_of
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey
from jaxint8._ops.product import Product
from jaxint8._rounding import convolution, tables
from jaxint8._rounding.plan import Form, ProductPlan, Site
from jaxint8._rounding.remedies import Choice, Setting, best_choices, build_product, is_well_seen
from jaxint8._rounding.rounded import sweeps_of
from jaxint8._rounding.rules import Rule, rule_for
from jaxint8._running.progress import track

# With fewer inputs or outputs, quantizing or padding costs more than the product saves.
_SMALLEST_SIDE = 8
# Below this many multiply-adds in a batch, a call's time is JAX's dispatch.
LEAST_WORK = 20_000
# Products with less than these shares of the work and of the size are not worth any loss.
_LITTLE_WORK, _LITTLE_SIZE = 0.05, 0.25
# Offsets are kept for the guard to fall back on, if they bring the error down to this share.
_WORTH_OFFSETS = 0.7
_COSTS = {"static": 0.0, "dynamic": 0.03, "offsets": 0.06}
_DIFFERENCES = {"offsets": "its remedies now assume inputs about as loud as the data"}


class Options(NamedTuple):
    activations: str
    remedies: bool
    guarded: bool
    rules: Sequence[Rule]
    owns_statistics: bool  # Then they are freed as the layers are done.


class _Request(NamedTuple):
    """What is asked of one product, in each slice of its stack."""

    site: Site
    seen: Sequence[InputStatistics]
    ranges: Sequence[Any]
    remedies: bool

    def settings(self, level: str) -> list[Setting]:
        return [
            Setting(
                bounds if level == "static" else None,
                self.remedies,
                offsets=level != "dynamic" or not seen.follows_loudness,
            )
            for seen, bounds in zip(self.seen, self.ranges, strict=True)
        ]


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
        chosen = []
        slices = zip(request.seen, request.site.matrices, request.settings(level), strict=True)
        for seen, (kernel, _), setting in slices:
            group = self._group(request, seen, kernel)
            if (group, setting) not in self._choices:
                kernels = self._kernels[group]
                if isinstance(described := request.site.spec.arrangement, ConvKernel):
                    best = [convolution.best_choice(described, kernel, seen, setting)]
                else:
                    best = best_choices(request.site.spec.kind, [*kernels.values()], seen, setting)
                self._choices[group, setting] = dict(zip(kernels, best, strict=True))
            chosen.append(self._choices[group, setting][id(kernel)])
        return chosen


def _build(request: _Request, level: str, choices: Sequence[Choice]) -> Product:
    spec, _, matrices = request.site
    bounds = [setting.bounds for setting in request.settings(level)]
    build_one = functools.partial(build_product, spec.kind)
    if spec.filters:
        build_one = functools.partial(convolution.build_product, spec.filters)
    by_slice = list(map(build_one, matrices, request.seen, bounds, choices))
    # The layer's own bias stays an array of floats, which can be trained.
    ours = ["smoothing"] + ["bias"] * (matrices[0].bias is None)
    return stacks.stacked_product(by_slice, spec.stack, ours if spec.is_plain else ())


def _form(chooser: _Chooser, request: _Request, level: str) -> Form:
    choices = chooser.choices(request, level)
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
    )


def _with_usual_range(own_ranges: Form, request: _Request, choices: Sequence[Choice]) -> list[Form]:
    """Trying the usual range first keeps a convolution's input in uint8, and clips nothing."""
    smoothings = [choice.smoothing for choice in choices]
    ranges = list(map(convolution.usual_range, request.seen, smoothings))
    stacked = stacks.stacked(ranges, request.site.spec.stack)
    usual = dataclasses.replace(
        own_ranges, build=lambda: own_ranges.product._replace(usual_range=stacked), has_range=True
    )
    own_ranges.cost, own_ranges.difference = 0.1, "each image now gets its own range"
    return [usual, own_ranges]


def _add_int8_forms(
    plan: ProductPlan, chooser: _Chooser, request: _Request, activations: str, guarded: bool
) -> None:
    static = activations == "static"
    unseen = any(bounds is None for bounds in request.ranges)
    if static and (unseen or (guarded and not all(map(is_well_seen, request.seen)))):
        static, plan.reason = False, "it saw too few rows to set a static range"
    forms = [_form(chooser, request, "static")] if static else []
    if guarded or not static:
        forms.append(_form(chooser, request, "dynamic"))
    if plan.spec.filters:
        if activations == "auto":
            forms = _with_usual_range(forms[0], request, chooser.choices(request, "dynamic"))
    elif guarded and request.remedies and any(seen.follows_loudness for seen in request.seen):
        with_offsets = _form(chooser, request, "offsets")
        if with_offsets.error() < _WORTH_OFFSETS * forms[-1].error():
            forms.append(with_offsets)
    plan.forms[:0] = forms


def _no_statistics(depth: int) -> InputStatistics:
    seen = InputStatistics.empty(depth)
    seen.release()
    return seen


def _gains_nothing(host: Host, found: Findings, plans: Sequence[ProductPlan]) -> bool:
    workload, work = found.workload, sum(plan.multiply_adds for plan in plans)
    size = size_of([host.float_params(spec) for spec in {plan.spec for plan in plans}])
    little = max(
        _LITTLE_WORK * (work + workload.other_multiply_adds), LEAST_WORK * workload.batches
    )
    return work < little and size < _LITTLE_SIZE * size_of(host.variables)


def plan_products(
    host: Host, survey: Survey, found: Findings, options: Options, progress: bool | None
) -> list[ProductPlan]:
    plans, rules = [], {}
    for spec in survey.layers.values():
        for number, matrices in enumerate(stacks.float_matrices(spec, host.float_params(spec))):
            site, (depth, columns) = Site(spec, number, matrices), spec.shapes[number]
            work = found.workload.rows[spec.name] * depth * columns
            plans.append(plan := ProductPlan(site, work, [site.float_form()]))
            rule = rules[plan] = rule_for(options.rules, spec, number)
            depthwise = spec.filters and spec.filters.is_depthwise
            if rule and rule.skip:
                plan.reason, plan.skipped = f"skipped by the rule {rule.pattern!r}", True
            elif spec.only_looked_up:
                if options.guarded and not tables.shrinks(spec):
                    plan.reason = f"a table of {columns} x {depth} is too small to shrink"
            elif options.guarded and spec.path in survey.readers:
                plan.keeps_weights = True
                plan.reason = (
                    f"it is also read as values, by {survey.readers[spec.path]}, and would have "
                    "to be unpacked on every call"
                )
            elif options.guarded and min(depth, columns) < _SMALLEST_SIDE and not depthwise:
                plan.reason = f"{depth} x {columns} is too small to gain speed"
    multiplied = [plan for plan in plans if not plan.spec.only_looked_up]
    if options.guarded and _gains_nothing(host, found, multiplied):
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
            )
    chooser = _Chooser(list(requests.values()))
    users = collections.Counter(seen for request in requests.values() for seen in request.seen)
    for plan, request in track(requests.items(), "Rounding", progress):
        rule = rules[plan]
        activations = (rule and rule.activations) or options.activations
        activations = activations if found.sample else "dynamic"
        edited = not found.edited.isdisjoint(input_names(plan.spec, plan.site.number))
        activations = "static" if activations == "auto" and edited else activations
        _add_int8_forms(plan, chooser, request, activations, options.guarded)
        plan.form.product  # noqa: B018  Built now, while its input's sweeps are at hand.
        if options.owns_statistics and len(plan.forms) == 2:  # No other form needs them later.
            users.subtract(request.seen)
            for seen in request.seen:
                if not users[seen]:
                    seen.release()
    sweeps_of.cache_clear()
    return plans
