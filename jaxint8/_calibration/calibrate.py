"""`calibrate`."""

import copy
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from jaxint8._calibration.calibration import Calibration, checked_range
from jaxint8._calibration.findings import Findings, Workload, input_names
from jaxint8._calibration.observers.min_max import MinMax
from jaxint8._calibration.observers.protocol import Observer
from jaxint8._calibration.sample import BatchSample
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers.kind import path_name
from jaxint8._models.host import Host, Survey
from jaxint8._models.hosts import host_of
from jaxint8._running.batches import Batch, read_batches
from jaxint8._running.probe import Call, Probing
from jaxint8._running.progress import track
from jaxint8._running.runner import Runner


def float_host(model: Any, variables: Any) -> Host:
    host = host_of(model, variables)
    if host.record:
        raise ValueError("This model is already quantized. Pass the float model.")
    for path, array in host.arrays().items():
        if jnp.issubdtype(jnp.result_type(array), jnp.floating) and not np.isfinite(array).all():
            raise ValueError(
                f"The weights '{path_name(path)}' hold NaN or infinity. Check the checkpoint."
            )
    return host


def method_name(model: Any, method: Any) -> Any:
    """The name of a method of the model, which files can hold. Other functions stay as they are."""
    # A linen model's setup may define more attributes, which apply can call too.
    has_setup = getattr(type(model), "setup", nn.Module.setup) is not nn.Module.setup
    if isinstance(method, str) and not (has_setup or hasattr(model, method)):
        raise ValueError(f"{type(model).__name__} has no method {method!r}.")
    function = method.__func__ if inspect.ismethod(method) else method
    name = getattr(function, "__name__", "")
    return name if name and getattr(type(model), name, None) is function else method


def nothing_to_quantize(host: Host, reasons: dict[str, str]) -> ValueError:
    refusals = "".join(f"\n  {name}: {reason}" for name, reason in list(reasons.items())[:20])
    paths = ", ".join(itertools.islice(map(path_name, host.arrays()), 30)) or "none"
    return ValueError(
        f"{host.model_name} has nothing to quantize: no supported dense, LSTM or GRU layer "
        f"ran.{refusals}\nIts weights are: {paths}."
    )


def refusals(survey: Survey) -> dict[str, str]:
    return {path_name(path): reason for path, (_, reason) in survey.refused.items()}


def _rows_by_input(index: int, batch: Batch, calls: Sequence[Call]) -> dict[str, np.ndarray]:
    parts: dict[str, list[np.ndarray]] = {}
    remedy = "Remove or mend that batch."
    for call in calls:
        for product, rows in enumerate(call.inputs):
            if not np.isfinite(rows).all():
                raise ValueError(
                    f"The batch at index {index} feeds NaN or infinity to layer "
                    f"'{call.spec.name}'. {remedy}"
                )
            if len(rows):
                parts.setdefault(input_names(call.spec, product)[call.position], []).append(rows)
    # An infinity that no layer saw may be an attention mask.
    if any(np.isnan(array).any() for array in batch.numeric_arrays()):
        raise ValueError(f"The batch at index {index} holds NaN. {remedy}")
    return {name: np.concatenate(p) if len(p) > 1 else p[0] for name, p in parts.items()}


def _count_work(workload: Workload, calls: Sequence[Call], other_multiply_adds: int) -> int:
    """Adds one batch to the workload, and returns its multiply-adds."""
    workload.batches += 1
    workload.other_multiply_adds += other_multiply_adds
    total = other_multiply_adds
    for spec, _, rows, steps, _ in calls:
        workload.rows[spec.name] = workload.rows.get(spec.name, 0) + rows * steps
        workload.call_shapes[spec.name] = (rows, steps)
        total += rows * steps * sum(depth * columns for depth, columns in spec.shapes)
    return total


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
    observer = MinMax() if observer is None else observer
    if isinstance(observer, type) or not isinstance(observer, Observer):
        raise TypeError(
            f"observer must be an object with update(values) and range(), such as "
            f"jaxint8.observers.MinMax(), but is {observer!r}."
        )
    host, method = float_host(model, variables), method_name(model, method)
    batches = read_batches(data, max_batches)
    first = next(batches)
    probing = Probing(host, method, first)

    def fits(batch: Batch) -> bool:
        try:
            Runner(host, (), method).trace({}, batch)
        except Exception:
            return False
        return True

    observers: dict[str, Observer] = {}
    statistics: dict[str, InputStatistics] = {}
    sample, workload = BatchSample(), Workload(refused=refusals(probing.survey))
    known = isinstance(data, Sequence) and min(len(data), max_batches or len(data))
    stream = track(itertools.chain([first], batches), "Calibrating", progress, known or max_batches)
    for index, batch in enumerate(stream):
        calls, other_multiply_adds = probing.run(index, batch)
        multiply_adds = _count_work(workload, calls, other_multiply_adds)
        inputs = _rows_by_input(index, batch, calls)
        for name, rows in inputs.items():
            if name not in statistics:
                observers[name] = copy.deepcopy(observer)
                statistics[name] = InputStatistics(rows.shape[1])
            statistics[name].update(rows)
            observers[name].update(rows)
        if inputs:
            sample.offer(batch, multiply_adds, fits)
    if not statistics:
        if workload.rows:
            raise ValueError("Every batch is empty. Pass batches with at least one row.")
        raise nothing_to_quantize(host, workload.refused)
    ranges = {
        name: checked_range(f"The observer's range for {name!r}", own.range())
        for name, own in observers.items()
    }
    return Calibration(
        Findings(ranges, statistics, first.abstract(), sample.batches(), workload, method)
    )
