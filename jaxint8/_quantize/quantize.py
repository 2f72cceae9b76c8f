"""`quantize`."""

from collections.abc import Sequence
from typing import Any

from jaxint8._calibration.calibrate import calibrate, float_host, method_name, nothing_to_quantize
from jaxint8._calibration.calibration import Calibration, findings_of
from jaxint8._calibration.findings import Findings, Workload, input_names
from jaxint8._calibration.observers.protocol import Observer
from jaxint8._guard.judge import Judge, Metric, check_goal
from jaxint8._guard.search import settle
from jaxint8._layers import stacks
from jaxint8._models.host import Host, Survey
from jaxint8._models.record import Record, Row
from jaxint8._quantize import account
from jaxint8._rounding.plan import Options, ProductPlan, int8_multiply_adds, plan_product
from jaxint8._rounding.rules import Rule, as_rules, check_activations, check_all_match, rule_for
from jaxint8._running.probe import float_reference, survey_model
from jaxint8._running.progress import track
from jaxint8._runtime.backend import active_backend
from jaxint8._runtime.warning import warn

_MUCH_OF_THE_WORK = 1 / 3
# Below this many multiply-adds in a batch, a call's time is JAX's dispatch.
_LEAST_WORK = 20_000


def quantize(
    model: Any,
    variables: Any = None,
    *,
    data: Any = None,
    calibration: Calibration | None = None,
    max_batches: int | None = None,
    method: Any = None,
    activations: str = "auto",
    observer: Observer | None = None,
    rules: Sequence[Rule] | None = None,
    remedies: bool = True,
    tolerance: float | None = 0.1,
    metric: Metric | None = None,
    max_drop: float | None = None,
    progress: bool | None = None,
) -> Any:
    """Quantizes a Flax model's dense, LSTM and GRU layers. The model passed in is not changed.

    Args:
        model: A linen or NNX module.
        variables: A linen model's variables. NNX models take none.
        data: An iterable of batches, read once. A batch is an array, a tuple or list of positional
            arguments, or a dict of keyword arguments. A bare array is one batch.
        calibration: The result of `calibrate`, in place of `data`.
        max_batches: Read no more batches than this.
        method: The method to run, as in linen's `apply`.
        activations: "static" for calibrated ranges, "dynamic" for each row's own range, or "auto"
            to choose for each input by measured error.
        observer: Chooses the static ranges. `observers.MinMax()` by default.
        rules: Exceptions for some layers. See `Rule`.
        remedies: Apply smoothing and bias correction where they measurably help.
        tolerance: The largest relative error of the model's outputs. Products move to safer forms
            until it is met. None quantizes every supported layer whatever the error.
        metric: `metric(predict) -> score`, where higher is better and `predict` takes the
            arguments of the model's call. It replaces `tolerance`.
        max_drop: How far the score may fall below the float model's.
        progress: Show progress bars. By default, in a terminal or a notebook.

    Returns:
        `(qmodel, qvariables)` for linen, and `qmodel` for NNX. `report(qmodel)` says what was done.
    """
    check_activations(activations)
    check_goal(tolerance, metric, max_drop)
    rules, backend = as_rules(rules), active_backend()
    if calibration is None:
        if data is None:
            raise ValueError("quantize needs data=batches, or calibration= from jaxint8.calibrate.")
        settings = {"max_batches": max_batches, "observer": observer, "progress": progress}
        calibration = calibrate(model, variables, data=data, method=method, **settings)  # type: ignore[arg-type]
    elif not isinstance(calibration, Calibration):
        raise TypeError("calibration must come from jaxint8.calibrate or Calibration.load.")
    elif any(option is not None for option in (data, observer, max_batches)):
        raise ValueError("With a calibration, pass data, observer and max_batches to calibrate.")
    found = findings_of(calibration)
    method = found.method if method is None else method_name(model, method)
    if method is False:
        raise ValueError("This calibration ran a function that was not saved. Pass it as method.")

    host = float_host(model, variables)
    survey = _calibrated_layers(host, method, found)
    leftovers = account.float_leftovers(host, set(survey.layers), survey.refused)
    options = Options(activations, remedies, guarded=tolerance is not None or metric is not None)
    check_all_match(
        rules,
        [(path, name) for path, spec in survey.layers.items() for name in spec.kind.inputs]
        + [(path, None) for path in leftovers],
    )
    plans = [
        plan_product(spec, index, matrices, found, options, rule_for(rules, spec.path, name))
        for spec in track(survey.layers.values(), "Choosing forms", progress)
        for index, (name, matrices) in enumerate(
            zip(spec.kind.inputs, stacks.float_matrices(spec, host.float_params(spec)), strict=True)
        )
    ]
    if all(plan.skipped for plan in plans):
        raise nothing_to_quantize(host, {plan.spec.name: str(plan.reason) for plan in plans})

    judge = Judge(float_reference(host, survey, method), found.sample, tolerance, metric, max_drop)
    specs, states, candidate = settle(host, survey, method, plans, judge, progress)

    fields = account.build(host, found, plans, leftovers, specs, states)
    fields |= judge.verdict(candidate)
    fields["call"] = account.replayable_call(host, specs, found, method)
    if options.guarded:
        _warn_about_speed(plans, found.workload, backend)
    fields["layers"] = tuple(Row(**row) for row in fields["layers"])
    return host.build(specs, states, Record(**fields).dumps())


def _calibrated_layers(host: Host, method: Any, found: Findings) -> Survey:
    """The layers that the calibration covers, in the order that they ran."""
    survey = survey_model(host, method, found.first_shapes)
    names = set()
    for spec in list(survey.layers.values()):
        inputs = {
            name: shape[0]
            for index, shape in enumerate(spec.shapes)
            for name in input_names(spec, index)
        }
        seen = {name: len(found.statistics[name].lows) for name in inputs if name in found.ranges}
        names |= {name for name in seen if seen[name] == inputs[name]}
        if seen != inputs:
            idle = "calibration did not run it"
            if spec.kind.looks_up_weights:
                idle = "it is only looked up"
            elif spec.path in survey.on_the_fly:
                idle += ", so it keeps its float weights and quantizes them on every call"
            survey.refuse(spec.path, spec.kind.name, found.workload.refused.get(spec.name, idle))
    if strangers := [name for name in found.ranges if name not in names]:
        raise ValueError(
            f"This calibration is for another model: {host.model_name} has no input "
            f"{strangers[0]!r} of that size. Calibrate this model."
        )
    order = list(found.workload.rows)
    survey.layers = dict(sorted(survey.layers.items(), key=lambda item: order.index(item[1].name)))
    return survey


def _warn_about_speed(plans: Sequence[ProductPlan], workload: Workload, backend: str) -> None:
    in_int8 = int8_multiply_adds(plans)
    # What the user's own rules keep in float is no surprise to them.
    total = workload.other_multiply_adds + sum(p.multiply_adds for p in plans if not p.skipped)
    if total - in_int8 > _MUCH_OF_THE_WORK * total:
        warn(
            f"{1 - in_int8 / total:.0%} of the model's multiply-adds stay in float, which limits "
            "the gain. jaxint8.report(qmodel) gives the reason for each layer."
        )
    elif backend == "xla":
        warn(
            "On a CPU, INT8 on the 'xla' backend may not be faster than float32. Time it with "
            "jaxint8.compare."
        )
    elif in_int8 < _LEAST_WORK * workload.batches:
        warn("These layers and batches are so small that INT8 will not be faster than float32.")
