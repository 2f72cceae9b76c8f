"""Decides which forms each product may take, from the options, the rules and the statistics."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxint8._calibration.findings import Findings, input_names
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers import stacks
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey
from jaxint8._numerics.formats import INT8, format_named
from jaxint8._numerics.formats.integer import IntegerFormat
from jaxint8._rounding import kept_in_float
from jaxint8._rounding.forms import Chooser, Request, integer_forms
from jaxint8._rounding.plan import ProductPlan, Site
from jaxint8._rounding.rules import Rule, rule_for
from jaxint8._rounding.side_by_side import input_by_input
from jaxint8._rounding.tables import table_forms
from jaxint8._running.structure import Structure

_EXPERTS_IN_XLA = "XLA copies an expert for each row, or multiplies each row by all of them"


class Options(NamedTuple):
    activations: str
    remedies: bool
    guarded: bool
    rules: Sequence[Rule]
    weights: str = "int8"


def _format_for(plan: ProductPlan, rule: Rule | None, options: Options) -> IntegerFormat:
    format = format_named((rule and rule.weights) or options.weights)
    if format.serves(plan.spec.kind.gates, plan.spec.filters):
        return format
    plan.note = f"convolutions and recurrent layers have no {format.name} form"
    return INT8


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
            plan.has_experts = spec.path in survey.experts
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
            if plan.has_experts and not plan.replaces_its_layer:
                plan.reason = f"{plan.reason}; {_EXPERTS_IN_XLA}"
    multiplied = [plan for plan in plans if not plan.spec.only_looked_up]
    if options.guarded and kept_in_float.gain_nothing(host, found, multiplied):
        for plan in multiplied:
            # A rule or a drop-in is the user's own choice.
            if not (plan.reason or rules[plan] or plan.spec.path in survey.on_the_fly):
                plan.reason = "it is too small a part of the model to gain speed or size"

    requests = {}
    for plan in plans:
        if plan.reason is None and plan.spec.only_looked_up:
            format = _format_for(plan, rules[plan], options)
            plan.forms[:0] = table_forms(plan.site, format)
            if format is not INT8:
                plan.widen = functools.partial(table_forms, plan.site, INT8)
        elif plan.reason is None:
            rule, names = rules[plan], input_names(plan.spec, plan.site.number)
            never_run = InputStatistics.empty(plan.site.geometry, covariances=False)
            requests[plan] = Request(
                plan.site,
                [found.statistics.get(name, never_run) for name in names],
                [found.ranges.get(name) for name in names],
                options.remedies if rule is None or rule.remedies is None else rule.remedies,
                plan.spec.name in structure.steady and not plan.site.number,
                _format_for(plan, rule, options),
            )
            plan.input_key = requests[plan].seen[0]
    wider = {plan: own._replace(format=INT8) for plan, own in requests.items() if options.guarded}
    chooser = Chooser([*requests.values(), *wider.values()])

    def add_forms(plan: ProductPlan) -> None:
        rule, request = rules[plan], requests[plan]
        activations = (rule and rule.activations) or options.activations
        activations = activations if found.sample else "dynamic"
        edited = not found.edited.isdisjoint(input_names(plan.spec, plan.site.number))
        activations = "static" if activations == "auto" and edited else activations
        # With a range that a whole image shares, later inputs would change earlier outputs.
        activations = "dynamic" if activations == "auto" and is_causal else activations
        forms_for = functools.partial(integer_forms, plan, chooser, activations, options.guarded)
        plan.forms[:0] = forms_for(request)
        if plan.form.is_narrow and options.guarded:
            plan.widen = functools.partial(forms_for, wider[plan])

    input_by_input(add_forms, list(requests), "Rounding", progress)
    return plans
