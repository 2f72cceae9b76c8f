"""Matches the layers of a model with what a calibration has seen."""

import dataclasses

from jaxint8._calibration.calibrate import check_weights, warn_if_training
from jaxint8._calibration.findings import Findings, input_names
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey
from jaxint8._numerics.filters import Filters
from jaxint8._running.misfit import explaining_failure
from jaxint8._running.probe import survey_model, survey_weights
from jaxint8._running.runner import Runner


def _fits(seen: InputStatistics, geometry: Filters) -> bool:
    sizes = len(seen.extremes.lows), len(seen.fitted.lows)
    return sizes == (geometry.channels, geometry.window_size)


def _refuse_idle_layers(survey: Survey, found: Findings) -> set[str]:
    """Refuses the layers that calibration did not run, and returns the input names it covers."""
    names: set[str] = set()
    for spec in list(survey.layers.values()):
        # A slice of a stack may never have run, as an expert that nothing was routed to.
        seen = [
            {
                name
                for name in input_names(spec, number)
                if name in found.ranges and _fits(found.statistics[name], spec.geometry(number))
            }
            for number in range(len(spec.shapes))
        ]
        names.update(*seen)
        if all(seen) if found.sample else found.workload.rows.get(spec.name):
            continue
        if spec.kind.looks_up_weights and found.workload.rows.get(spec.name) == 0:
            survey.layers[spec.path] = dataclasses.replace(spec, only_looked_up=True)
        else:
            idle = found.workload.refused.get(spec.name, "calibration did not run it")
            survey.refuse(spec.path, spec.kind.name, idle)
    return names


def surveyed_again(host: Host, found: Findings) -> Survey:
    """Surveys the model for a calibration that was made earlier, perhaps of another model."""
    runner = Runner(host, (), found.method)
    for index, batch in enumerate(found.sample):
        with explaining_failure(host, found.method, index, batch):
            runner.trace({}, batch)
    survey = survey_model(host, found.method, found.first_shapes)
    _refuse_idle_layers(survey, found)
    survey_weights(host, found.method, found.first_shapes, survey)
    check_weights(host, survey)
    warn_if_training(survey)
    return survey


def keep_calibrated_layers(host: Host, survey: Survey, found: Findings) -> None:
    """Keeps in the survey only the layers that calibration covers, in the order that they ran."""
    names = _refuse_idle_layers(survey, found)
    if strangers := [name for name in found.ranges if name not in names]:
        raise ValueError(
            f"This calibration is for another model: {host.model_name} has no input "
            f"{strangers[0]!r} of that size. Calibrate this model."
        )
    order = list(found.workload.rows)
    survey.layers = dict(sorted(survey.layers.items(), key=lambda item: order.index(item[1].name)))
