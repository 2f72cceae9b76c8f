"""Defines `compare`, which measures a quantized model against its float original."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

import jax

from jaxint8._calibration.calibrate import float_host, method_name, warn_if_training
from jaxint8._files import trees
from jaxint8._fusion.ends import FusionEnd
from jaxint8._fusion.leftovers import leftovers_of
from jaxint8._fusion.rules import rewrite
from jaxint8._guard.last_layers import Observed, Watcher
from jaxint8._guard.output_error import mean_cosine
from jaxint8._models.arrays import size_of
from jaxint8._models.host import Host
from jaxint8._models.hosts import holds_variables, host_of, record_of
from jaxint8._reports.clipping import Clipping
from jaxint8._reports.profile import LayerProfile, profile_layers
from jaxint8._reports.report import error_summary, leftovers_summary, size_summary
from jaxint8._reports.timing import time_calls
from jaxint8._running.batches import Batch, read_batches, with_values
from jaxint8._running.misfit import explaining_failure
from jaxint8._running.probe import Probing, fitting, float_reference, survey_model
from jaxint8._running.progress import track
from jaxint8._running.runner import Candidate, Runner
from jaxint8._running.structure import structure_of
from jaxint8._runtime.backend import active_backend
from jaxint8._runtime.modes import in_default_modes
from jaxint8._runtime.warning import warn
from jaxint8._table import Table, Tabular, grouped_table

_MOST_KEPT_BYTES = 64 << 20
_SECONDS_FOR_THE_MODELS = 0.6


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """A float and a quantized model side by side. Times are for the first batch."""

    output_error: float
    cosine: float | None
    float_bytes: int
    bytes: int
    float_seconds: float
    seconds: float
    layers: tuple[LayerProfile, ...]
    worst_output: str | None
    clipped: dict[str, float]
    left_to_xla: tuple[FusionEnd, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles a comparison, with defaults for the fields that an earlier release lacked."""
        vars(self).update({"worst_output": None, "clipped": {}} | state)

    @property
    def speedup(self) -> float:
        return self.float_seconds / self.seconds

    def to_dict(self) -> dict[str, Any]:
        """Returns the comparison as plain data that JSON can hold."""
        return json.loads(json.dumps(dataclasses.asdict(self))) | {"speedup": self.speedup}

    def _table(self) -> Table:
        header = ["layer", "calls", "float ms", "float share", "INT8 ms", "INT8 share"]
        header += ["clipped"] * bool(self.clipped)
        cosine = "" if self.cosine is None else f", cosine {self.cosine:.5f}"
        summary = [
            f"{error_summary(self.output_error, self.worst_output)}{cosine}",
            size_summary(self.float_bytes, self.bytes),
            f"Latency: {self.float_seconds * 1e3:.3f} ms to {self.seconds * 1e3:.3f} ms "
            f"({self.speedup:.2f}x)",
            *leftovers_summary(self.left_to_xla),
        ]
        named = [(layer.name, layer) for layer in self.layers]
        return grouped_table(header, named, _own_row, self._cells, header[1:], summary)

    def _cells(self, layers: Sequence[LayerProfile]) -> list[str]:
        """Returns a group's table cells, with its summed times and its largest clipped share."""
        calls, float_seconds, float_share, seconds, share = (
            sum(value or 0 for value in column)
            for column in zip(*(dataclasses.astuple(layer)[1:] for layer in layers), strict=True)
        )
        # The float model's time for the fused work is among its "everything else".
        in_float = (
            [f"{float_seconds * 1e3:.3f}", f"{float_share:.0%}"] if float_seconds else ["", ""]
        )
        cells = [str(calls or ""), *in_float, f"{seconds * 1e3:.3f}", f"{share:.0%}"]
        names = {layer.name for layer in layers}
        clipped = [own for key, own in self.clipped.items() if key.rpartition(":")[0] in names]
        return cells + [f"{100 * max(clipped):.3g}%" if clipped else ""] * bool(self.clipped)


def _own_row(layer: LayerProfile) -> str | None:
    """Returns a key that gives an entry that is not a layer a table row of its own, or None."""
    return None if layer.calls else layer.name


def _leftovers(model: Candidate, batch: Batch) -> tuple[FusionEnd, ...]:
    program = model.runner.program(model.states, batch)[0].jaxpr
    return leftovers_of(rewrite(program, active_backend(), is_fused=False).graph)


@in_default_modes
def compare(
    *models: Any,
    data: Any,
    max_batches: int | None = None,
    method: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Measures a quantized model against its float original: error, size, latency and a profile.

    Call it as `compare(model, variables, qmodel, qvariables, data=...)` for linen or a function,
    and as `compare(model, qmodel, data=...)` for NNX, Keras or Equinox. The options are those of
    `quantize`, and `method` defaults to the one that was calibrated.
    """
    if len(models) == 2 and holds_variables(models[0]):
        models = (models[0], None, models[1], None)
    if len(models) != 4:
        raise TypeError(
            "compare takes (model, variables, qmodel, qvariables) for linen or a function, and "
            "(model, qmodel) for NNX, Keras or Equinox."
        )
    record = record_of(models[2])
    original, quantized = float_host(*models[:2]), host_of(*models[2:])
    method = quantized.api.method if method is None else method
    unknown_method = method is None and record.ran_function
    if method is None and record.call:
        method = trees.decode(record.call, {})[0]
    original.api.take_names_of(quantized.api)
    original, method = Host(original.api), method_name(models[0], models[1], method)
    readings = functools.partial(original.api.readings, method)
    batches = with_values(read_batches(data, max_batches, fitting(original, method), readings))
    first = next(batches)
    probing = Probing(original, method, survey_model(original, method, first), first)
    warn_if_training(probing.survey)
    calls, frozen = probing.run(0, first).calls, {spec.name for spec in quantized.frozen}
    if frozen and not record.call and frozen.isdisjoint(call.spec.name for call in calls):
        raise ValueError("This call runs no quantized layer. Pass the method that was calibrated.")
    if unknown_method:
        warn("The model was calibrated with a function, and this is its plain call. Pass method.")
    clipping = Clipping(quantized)
    runs = (
        float_reference(original, probing.survey, method),
        Candidate(Runner(quantized, (), method).fused(record.permits), {}),
    )

    layers = list(probing.survey.layers.values())
    hidden = structure_of(original, layers, method, [first]).hidden
    watchers = [Watcher(host, layers, hidden) for host in (original, quantized)]
    kept: list[list[Observed]] = []
    stride = 1  # Doubles whenever the outputs outgrow their budget.
    for index, batch in enumerate(track(itertools.chain([first], batches), "Comparing", progress)):
        if clipping.has_ranges:
            clipping.count(probing.run(index, batch).calls)
        if index % stride == 0:
            with explaining_failure(original, method, index, batch):
                kept.append(
                    [own.observe(run, batch) for own, run in zip(watchers, runs, strict=True)]
                )
            if size_of(kept) > _MOST_KEPT_BYTES and len(kept) > 1:
                kept, stride = kept[::2], 2 * stride
    expected, actual = zip(*kept, strict=True)

    on_device: Batch = first.with_arrays(jax.device_put(first.arrays()))
    prepared = [run.prepared(on_device) for run in runs]
    totals = time_calls(prepared, _SECONDS_FOR_THE_MODELS)
    worst = watchers[0].error(expected, actual)
    return Comparison(
        worst.value,
        mean_cosine(*([own.outputs for own in side] for side in (expected, actual))),
        size_of(original.variables),
        size_of(quantized.variables),
        totals[0],
        totals[1],
        profile_layers(calls, quantized, prepared[1], totals),
        worst.output,
        clipping.shares(),
        _leftovers(runs[1], on_device),
    )
