"""Defines `quantize`, which calibrates a model, rounds its weights and guards its accuracy."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

from jaxint8._calibration.calibrate import (
    about_closures,
    examine,
    float_host,
    method_name,
    nothing_to_quantize,
)
from jaxint8._calibration.calibration import Calibration, findings_of
from jaxint8._calibration.findings import Findings
from jaxint8._calibration.observers.protocol import Observer
from jaxint8._calibration.statistics import shelve
from jaxint8._guard import attention
from jaxint8._guard.judge import Judge, Metric, check_goal
from jaxint8._guard.last_layers import Watcher
from jaxint8._guard.settle import settle
from jaxint8._numerics.arena import WeightArena
from jaxint8._numerics.formats import format_named
from jaxint8._quantize import account, cautions
from jaxint8._quantize.coverage import keep_calibrated_layers, surveyed_again
from jaxint8._quantize.fusion_check import FusionCheck
from jaxint8._rounding.planner import Options, plan_products
from jaxint8._rounding.rules import Rule, as_rules, check_activations, check_all_match
from jaxint8._running.probe import float_reference
from jaxint8._running.structure import structure_of
from jaxint8._runtime.backend import active_backend
from jaxint8._runtime.memory import release_freed_memory
from jaxint8._runtime.modes import collecting_seldom, in_default_modes
from jaxint8._runtime.warning import warn


@in_default_modes
@collecting_seldom()
def quantize(
    model: Any,
    variables: Any = None,
    *,
    data: Any = None,
    calibration: Calibration | None = None,
    max_batches: int | None = None,
    method: Any = None,
    weights: str = "int8",
    activations: str = "auto",
    observer: Observer | None = None,
    rules: Sequence[Rule] | None = None,
    remedies: bool = True,
    tolerance: float | None = 0.1,
    metric: Metric | None = None,
    max_drop: float | None = None,
    progress: bool | None = None,
) -> Any:
    """Quantizes the products, convolutions, LSTMs and GRUs of a model or a function, in a copy.

    Args:
        model: A linen or NNX module, a built Keras model, a callable pytree such as an Equinox
            model, or any `function(params, *batch)`.
        variables: A linen model's variables, or the function's `params`. Other models take none.
        data: An iterable of batches, read once. A batch is an array, a tuple or list of positional
            arguments, or a dict of keyword arguments. A bare array is one batch. With
            `jax.ShapeDtypeStruct` in place of arrays, nothing is run: each row gets its own range,
            no remedies are applied, and the error is not measured. For Keras, a dict or a list is
            the model's one argument, and the labels of `(x, y)` are left out.
        calibration: The result of `calibrate`, in place of `data`.
        max_batches: Read no more batches than this.
        method: The method to run, as in linen's `apply`. An Equinox model that takes one example
            needs `lambda net, x: jax.vmap(net)(x)`.
        weights: "int8", or "int4" for dense products and tables, with a step for each 32 inputs.
            Convolutions and recurrent layers stay in "int8", and activations always have 8 bits.
        activations: "dynamic" gives each row (per-token), or window of a convolution, its own
            range. "static" uses calibrated ranges, and clips what lies beyond them. "auto" is
            dynamic, except for ranges that you edited, and for images that suit a convolution's
            calibrated range.
        observer: Chooses the static ranges. `observers.MinMax()` by default.
        rules: Exceptions for some layers. See `Rule`.
        remedies: Apply SmoothQuant-style smoothing, QuaRot-style rotation, GPTQ-style error
            feedback and bias correction where they help on rows that they were not fitted to.
        tolerance: The largest relative error of the model's outputs. Products move to higher
            precision until it is met. None quantizes whatever the error.
        metric: `metric(predict) -> score`, where higher is better and `predict` takes the
            arguments of the model's call. It replaces `tolerance`.
        max_drop: How far the score may fall below the float model's.
        progress: Show progress bars. By default, in a terminal or a notebook.

    Returns:
        `(qmodel, qvariables)` for linen or a function, and `qmodel` for NNX, Keras or Equinox.
        `report(qmodel)` says what was done.
    """
    format_named(weights)
    check_activations(activations)
    check_goal(tolerance, metric, max_drop)
    rules, backend = as_rules(rules), active_backend()
    if calibration is None:
        if data is None:
            raise ValueError("quantize needs data=batches, or calibration= from jaxint8.calibrate.")
        host, method = float_host(model, variables), method_name(model, variables, method)
        found, survey = examine(host, method, data, max_batches, observer, progress, True)
        shelve(found.statistics.values())
        release_freed_memory()
    else:
        found = _findings_in(calibration, model, variables, method, (data, observer, max_batches))
        host = float_host(model, variables)
        survey = surveyed_again(host, found)
    keep_calibrated_layers(host, survey, found)
    guarded = tolerance is not None or metric is not None
    if not found.sample:
        static = "static" in (activations, *(rule.activations for rule in rules))
        _check_needs_no_data(static, observer, metric, tolerance)
        tolerance = None

    others = [*account.leftovers(host, survey), *(spec.path for spec in host.frozen)]
    products = [
        (path, name)
        for spec in survey.layers.values()
        for number, name in enumerate(spec.kind.inputs)
        for path in spec.paths(number)
    ]
    check_all_match(rules, products + [(path, None) for path in others])
    options = Options(activations, remedies, guarded, rules, weights)
    layers = list(survey.layers.values())
    structure = structure_of(host, layers, found.method, [*found.sample, found.first_shapes])
    # The float model runs first, so that its temporaries do not come on top of the new weights.
    reference = float_reference(host, survey, found.method)
    watcher = Watcher(host, layers, structure.hidden)
    judge = Judge(reference, watcher, found, tolerance, metric, max_drop)
    plans = plan_products(host, survey, found, structure, options, progress)
    if all(plan.skipped for plan in plans) and not host.frozen:
        raise nothing_to_quantize(
            host, survey, {plan.spec.name: str(plan.reason) for plan in plans}
        )

    check = FusionCheck(host, found)
    specs, states, candidate = settle(
        host, survey, found.method, plans, judge, check.candidate, progress
    )

    caveats = list(cautions.about_the_measurement(found, plans, judge))
    fusion = check.summary
    candidate, permits = attention.choose_form(candidate, check.permits, fusion.most_keys, judge)
    record = account.build(host, survey, found, plans, specs, states, fusion, check.left_out)
    record = dataclasses.replace(record, bfloat16_attention_from=permits.rounded_from)
    for caution in (
        *(caveats if guarded and metric is None else ()),
        *([about_closures(survey)] if survey.closed_over else ()),
        *cautions.about_rules(rules, plans, host, survey),
        *cautions.about_ranges(found, plans, activations),
        *(cautions.about_speed(record, found, plans, fusion, backend) if guarded else ()),
    ):
        warn(caution)
    if not found.sample:
        caveats.append(cautions.UNMEASURED)
    elif host.frozen:
        caveats.append("The error leaves out that of the layers that were quantized earlier.")
    record = account.with_verdict(record, judge, candidate, caveats)
    del candidate, judge  # They hold compiled programs and the float model's outputs.
    return host.build(specs, WeightArena().taking(states), record.dumps())


def _findings_in(
    calibration: Any, model: Any, variables: Any, method: Any, unwanted: Sequence[Any]
) -> Findings:
    if not isinstance(calibration, Calibration):
        raise TypeError("calibration must come from jaxint8.calibrate or Calibration.load.")
    if any(option is not None for option in unwanted):
        raise ValueError("With calibration=, pass data, observer and max_batches to calibrate.")
    found = findings_of(calibration)
    if method is not None:
        found = dataclasses.replace(found, method=method_name(model, variables, method))
    if found.method is False:
        raise ValueError("This calibration ran a function that was not saved. Pass it as method.")
    return found


def _check_needs_no_data(static: bool, observer: Any, metric: Any, tolerance: Any) -> None:
    asked = {
        "activations='static'": static,
        "observer": observer is not None,
        "metric": metric is not None,
        "tolerance": tolerance
        not in (None, inspect.signature(quantize).parameters["tolerance"].default),
    }
    if names := [name for name, given in asked.items() if given]:
        raise ValueError(
            f"{names[0]} needs real batches, but these are only shapes. Pass data, or leave it out."
        )
