"""`compare`."""

import dataclasses
import itertools
import json
from typing import Any

import jax
from flax import nnx

from jaxint8._calibration.calibrate import float_host
from jaxint8._files import trees
from jaxint8._guard.output_error import Outputs, mean_cosine, output_error, summarise
from jaxint8._models.hosts import host_of, record_of
from jaxint8._quantize.account import size_of
from jaxint8._reports.profile import LayerProfile, profile_layers
from jaxint8._reports.report import size_summary
from jaxint8._reports.timing import time_calls
from jaxint8._running.batches import Batch, misfit, read_batches
from jaxint8._running.probe import Probing, float_reference
from jaxint8._running.progress import track
from jaxint8._running.runner import Candidate, Runner
from jaxint8._table import Table, Tabular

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

    @property
    def speedup(self) -> float:
        return self.float_seconds / self.seconds

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as JSON would hold it."""
        return json.loads(json.dumps(dataclasses.asdict(self))) | {"speedup": self.speedup}

    def _table(self) -> Table:
        header = ["layer", "calls", "float ms", "float share", "INT8 ms", "INT8 share"]
        rows = [
            [
                layer.name,
                str(layer.calls or ""),
                f"{layer.float_seconds * 1e3:.3f}",
                f"{layer.float_share:.0%}",
                f"{layer.seconds * 1e3:.3f}",
                f"{layer.share:.0%}",
            ]
            for layer in self.layers
        ]
        cosine = "" if self.cosine is None else f", cosine {self.cosine:.5f}"
        summary = [
            f"Output error: {self.output_error:.4f}{cosine}",
            size_summary(self.float_bytes, self.bytes),
            f"Latency: {self.float_seconds * 1e3:.3f} ms to {self.seconds * 1e3:.3f} ms "
            f"({self.speedup:.2f}x)",
        ]
        return Table(header, rows, header[1:], summary)


def compare(
    *models: Any,
    data: Any,
    max_batches: int | None = None,
    method: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Measures a quantized model against its float original: error, size, latency and a profile.

    Call it as `compare(model, variables, qmodel, qvariables, data=...)` for linen, and as
    `compare(model, qmodel, data=...)` for NNX. The options are those of `quantize`, and `method`
    defaults to the one that was calibrated.
    """
    if len(models) == 2 and isinstance(models[0], nnx.Module):
        models = (models[0], None, models[1], None)
    if len(models) != 4:
        raise TypeError(
            "compare takes (model, variables, qmodel, qvariables) for linen, and (model, qmodel) "
            "for NNX."
        )
    call = record_of(models[2]).call
    if method is None and call:
        method = trees.decode(call, {})[0]
    original, quantized = float_host(*models[:2]), host_of(*models[2:])
    batches = read_batches(data, max_batches)
    first = next(batches)
    probing = Probing(original, method, first)
    runs = (
        float_reference(original, probing.survey, method),
        Candidate(Runner(quantized, (), method), {}),
    )

    kept: list[tuple[Outputs, Outputs]] = []
    stride = 1  # Doubles whenever the outputs outgrow their budget.
    for index, batch in enumerate(track(itertools.chain([first], batches), "Comparing", progress)):
        if index % stride == 0:
            try:
                kept.append((summarise(runs[0](batch)), summarise(runs[1](batch))))
            except Exception as error:
                raise misfit(index, batch, error) from error
            if size_of(kept) > _MOST_KEPT_BYTES and len(kept) > 1:
                kept, stride = kept[::2], 2 * stride
    expected, actual = zip(*kept, strict=True)

    on_device: Batch = first.with_arrays(jax.device_put(first.arrays()))
    totals = time_calls([run.prepared(on_device) for run in runs], _SECONDS_FOR_THE_MODELS)
    return Comparison(
        output_error(expected, actual),
        mean_cosine(expected, actual),
        size_of(original.variables),
        size_of(quantized.variables),
        totals[0],
        totals[1],
        profile_layers(probing.run(0, first)[0], quantized, totals),
    )
