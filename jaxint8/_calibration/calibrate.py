"""Defines `calibrate`, which finds a float model's layers and records their inputs."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxint8._calibration.calibration import Calibration
from jaxint8._calibration.findings import Findings, Workload
from jaxint8._calibration.measure import measure, outline
from jaxint8._calibration.observers.min_max import MinMax
from jaxint8._calibration.observers.protocol import Observer
from jaxint8._calibration.reader import bad_weights
from jaxint8._layers.kind import path_name
from jaxint8._models.arrays import key_path
from jaxint8._models.host import Host
from jaxint8._models.hosts import api_of, host_of
from jaxint8._models.survey import Survey
from jaxint8._running.batches import read_batches, with_values
from jaxint8._running.probe import Probing, fitting, survey_model
from jaxint8._running.progress import track
from jaxint8._runtime.modes import collecting_seldom, in_default_modes
from jaxint8._runtime.warning import warn

_VALUES_AT_ONCE = 1 << 17


def float_host(model: Any, variables: Any) -> Host:
    host = host_of(model, variables)
    if host.record:
        raise ValueError("This model is already quantized. Pass the float model.")
    return host


def _is_finite(array: Any) -> bool:
    flat = np.ravel(np.asarray(array), "K")
    pieces = (flat[at : at + _VALUES_AT_ONCE] for at in range(0, flat.size, _VALUES_AT_ONCE))
    # NumPy checks half precision one value at a time, which is far slower than widening it.
    wide = np.promote_types(flat.dtype, np.float32)
    return all(np.isfinite(piece.astype(wide, copy=False)).all() for piece in pieces)


def check_weights(host: Host, survey: Survey) -> None:
    for spec in survey.layers.values():
        for keys, array in jax.tree.leaves_with_path(host.float_params(spec)):
            # An infinite bias masks an output.
            if np.isnan(array).any() if key_path(keys)[-1] == "bias" else not _is_finite(array):
                raise bad_weights(path_name(spec.path + key_path(keys) * spec.is_module))


def warn_if_training(survey: Survey) -> None:
    if survey.training:
        warn(
            f"'{survey.training[0]}' ran in training mode, so the model is measured with dropout "
            "or with each batch's own statistics. Put it in evaluation mode first: model.eval() "
            "in NNX, or the argument that does so in linen."
        )


def method_name(model: Any, variables: Any, method: Any) -> Any:
    """Returns a model's method as its name, which files can hold, and anything else unchanged."""
    if method is not None and api_of(model, variables).name == "function":
        raise ValueError(
            "method is for Flax, Keras and Equinox models. Pass the function that you want to "
            "quantize."
        )
    # A linen model's setup may define more attributes, which apply can call too.
    has_setup = getattr(type(model), "setup", nn.Module.setup) is not nn.Module.setup
    if isinstance(method, str) and not (has_setup or hasattr(model, method)):
        raise ValueError(f"{type(model).__name__} has no method {method!r}.")
    function = getattr(method, "__func__", method)
    name = getattr(function, "__name__", "")
    return name if name and getattr(type(model), name, None) is function else method


def about_closures(survey: Survey) -> str:
    types, more = ", ".join(survey.closed_over[:4]), ", ..." * (len(survey.closed_over) > 4)
    return (
        f"The function multiplies by arrays that it closes over ({types}{more}). They cannot be "
        "replaced, and stay in float. If they are weights, move them into its first argument."
    )


def nothing_to_quantize(host: Host, survey: Survey, reasons: dict[str, str]) -> ValueError:
    refusals = "".join(f"\n  {name}: {reason}" for name, reason in list(reasons.items())[:20])
    paths = ", ".join(itertools.islice(map(path_name, host.arrays()), 30)) or "none"
    closures = f"\n{about_closures(survey)}" if survey.closed_over else ""
    return ValueError(
        f"{host.model_name} has nothing to quantize: no supported product, convolution, LSTM or "
        f"GRU ran on its weights.{refusals}\nIts weights are: {paths}.{closures}"
    )


def refusals(survey: Survey) -> dict[str, str]:
    return {path_name(path): reason for path, (_, reason) in survey.refused.items()}


@in_default_modes
@collecting_seldom()
def calibrate(
    model: Any,
    variables: Any = None,
    *,
    data: Any,
    max_batches: int | None = None,
    method: Any = None,
    observer: Observer | None = None,
    progress: bool | None = None,
) -> Calibration:
    """Runs the float model on `data` and records the inputs of its supported layers.

    The arguments are those of `quantize`, which takes the result as `calibration`.
    """
    host, method = float_host(model, variables), method_name(model, variables, method)
    return Calibration(examine(host, method, data, max_batches, observer, progress)[0])


def examine(
    host: Host,
    method: Any,
    data: Any,
    max_batches: int | None,
    observer: Observer | None,
    progress: bool | None,
    for_quantize: bool = False,
) -> tuple[Findings, Survey]:
    """Finds and calibrates the layers.

    With `for_quantize`, batches may be only shapes, and no histograms are kept.
    """
    observer = MinMax() if observer is None else observer
    if isinstance(observer, type) or not isinstance(observer, Observer):
        raise TypeError(
            f"observer must be an object with update(values) and range(), such as "
            f"jaxint8.observers.MinMax(), but is {observer!r}."
        )
    readings = functools.partial(host.api.readings, method)
    batches = read_batches(data, max_batches, fitting(host, method), readings)
    first = next(batches if for_quantize else with_values(batches))
    batches = itertools.chain([first], batches)
    probing = Probing(host, method, survey_model(host, method, first), first)
    check_weights(host, probing.survey)
    warn_if_training(probing.survey)

    found = Findings(
        {}, {}, first.abstract(), [], 0, Workload(refused=refusals(probing.survey)), method
    )
    if first.has_values:
        known = isinstance(data, Sequence) and min(len(data), max_batches or len(data))
        stream = track(with_values(batches), "Calibrating", progress, known or max_batches)
        measure(host, probing, stream, observer, found, keeps_histograms=not for_quantize)
    else:
        outline(probing, batches, found.workload)
    if not found.workload.rows:
        raise nothing_to_quantize(host, probing.survey, found.workload.refused)
    if first.has_values and not found.sample:
        raise ValueError("Every batch is empty. Pass batches with at least one row.")
    return found, probing.survey
