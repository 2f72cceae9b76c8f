"""`report`."""

import dataclasses
import json
from typing import Any

from jaxint8._models.hosts import record_of
from jaxint8._models.record import Row
from jaxint8._runtime.info import kernel_name
from jaxint8._table import Table, Tabular, range_text, size_text


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One product of a layer, or some weights that were left alone. See docs/api.md."""

    name: str
    input: str | None = None
    kind: str
    mode: str
    range: tuple[float, float] | None = None
    remedies: tuple[str, ...] = ()
    error: float | None = None
    bytes: int
    multiply_adds: int | None = None
    kernel: str | None = None
    reason: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """The decision for each layer, and the totals. See docs/api.md."""

    layers: tuple[LayerReport, ...]
    int8_share: float
    float_bytes: int
    bytes: int
    output_error: float
    tolerance: float | None
    float_score: float | None
    score: float | None
    worst_output: str | None
    held_out_rows: int | None
    caveats: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as JSON would hold it."""
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def _table(self) -> Table:
        names = [layer.name for layer in self.layers]
        rows = [
            [
                f"{layer.name}:{layer.input}" if names.count(layer.name) > 1 else layer.name,
                layer.kind,
                layer.mode,
                range_text(layer.range),
                "" if layer.error is None else f"{layer.error:.4f}",
                size_text(layer.bytes),
                layer.kernel or "",
                "; ".join([*layer.remedies, *filter(None, [layer.reason])]),
            ]
            for layer in self.layers
        ]
        limit = "" if self.tolerance is None else f" (tolerance {self.tolerance:g})"
        rows_held_out = f", with {self.held_out_rows:,} rows held out" if self.held_out_rows else ""
        summary = [
            f"Multiply-adds in INT8: {self.int8_share:.1%}",
            size_summary(self.float_bytes, self.bytes),
            f"{error_summary(self.output_error, self.worst_output)}{limit}{rows_held_out}",
        ]
        if self.score is not None:
            summary.append(f"Metric: {self.float_score:.6g} in float, {self.score:.6g} quantized")
        header = ["layer", "kind", "mode", "range", "error", "size", "kernel", "notes"]
        return Table(header, rows, ["error", "size"], [*summary, *self.caveats])


def error_summary(error: float, worst_output: str | None) -> str:
    where = "" if worst_output in (None, "output") else f" in {worst_output}"
    return f"Output error: {error:.4f}{where}"


def size_summary(float_bytes: int, int8_bytes: int) -> str:
    share = int8_bytes / float_bytes
    return f"Size: {size_text(float_bytes)} to {size_text(int8_bytes)} ({share:.0%})"


def _shown(source: Any, result: type) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(result)}
    return {name: value for name, value in vars(source).items() if name in names}


def _layer(row: Row) -> LayerReport:
    shape = None if row.mode == "float" else row.product_shape
    return LayerReport(kernel=shape and kernel_name(*shape), **_shown(row, LayerReport))


def report(model: Any) -> Report:
    """What was quantized, what stayed in float and why, and how far the outputs moved."""
    record = record_of(model)
    fields = _shown(record, Report)
    fields["layers"] = tuple(map(_layer, record.layers))
    return Report(**fields)
