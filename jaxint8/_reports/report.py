"""`jaxint8.report`, and the text that it prints."""

import collections
import dataclasses
import json
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from jaxint8._fusion.ends import FusionEnd
from jaxint8._fusion.fuse import is_enabled
from jaxint8._models.hosts import record_of
from jaxint8._models.record import LayerReport, Record
from jaxint8._reports.kernels import engine_shares, kernels_of
from jaxint8._table import Table, Tabular, grouped_table, range_text, size_text

_MOST_ENDS = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """How each layer was quantized, and the model's totals. docs/api.md lists the fields."""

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
    fused: dict[str, int] | None = dataclasses.field(hash=False)
    bfloat16_attention_from: int | None
    fusion_left_out: dict[str, str] = dataclasses.field(hash=False)
    fusion_ends: tuple[FusionEnd, ...] = ()
    left_to_xla: tuple[FusionEnd, ...] = ()
    bits_per_weight: float | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Gives default values to the fields that a pickle from an earlier release lacks."""
        blank = Record(layers=(), int8_share=0, float_bytes=0, bytes=0, output_error=0)
        vars(self).update(_shown(blank, Report) | state)

    @property
    def engine_shares(self) -> dict[str, float]:
        """The share of the integer multiply-adds that each engine runs on this CPU."""
        return engine_shares(self.layers)

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain data that JSON can hold."""
        return json.loads(
            json.dumps(dataclasses.asdict(self) | {"engine_shares": self.engine_shares})
        )

    def _table(self) -> Table:
        counts = collections.Counter(layer.name for layer in self.layers)
        named = [
            (f"{row.name}:{row.input}" if row.input and counts[row.name] > 1 else row.name, row)
            for row in self.layers
        ]
        limit = "" if self.tolerance is None else f" (tolerance {self.tolerance:g})"
        rows_held_out = f", with {self.held_out_rows:,} rows held out" if self.held_out_rows else ""
        engines = [f"{name} {share:.1%}" for name, share in self.engine_shares.items()]
        bits = f", {self.bits_per_weight:.2f} bits a weight" if self.bits_per_weight else ""
        summary = [
            f"Multiply-adds in INT8: {self.int8_share:.1%}",
            *[f"Engines: {', '.join(engines)} of those"] * bool(engines),
            size_summary(self.float_bytes, self.bytes) + bits,
            f"{error_summary(self.output_error, self.worst_output)}{limit}{rows_held_out}",
        ]
        if self.score is not None:
            summary.append(f"Metric: {self.float_score:.6g} in float, {self.score:.6g} quantized")
        summary.append(_fusion_summary(self.fused))
        summary += [*leftovers_summary(self.left_to_xla), *_ends_summary(self.fusion_ends)]
        for rule, reason in self.fusion_left_out.items():
            summary.append(f"The fusion rule '{rule}' is left out: {reason}.")
        if keys := self.bfloat16_attention_from:
            summary.append(f"Attention over {keys} or more keys: bfloat16, where that is faster")
        if any(row.mode == "dynamic" and row.range for row in self.layers):
            summary.append(
                "Convolution ranges are checked for each image. One that does not fit gets a "
                "dynamic range for each window."
            )
        summary += self.caveats
        header = ["layer", "kind", "weights", "mode", "range", "error", "size", "kernel", "notes"]
        return grouped_table(header, named, _decision, _cells, ["error", "size"], summary)


def _decision(layer: LayerReport) -> Hashable:
    return (
        layer.kind,
        layer.weights,
        layer.mode,
        layer.kernel,
        re.sub(r"[\d.]+", "", layer.reason or ""),
    )


def _cells(layers: Sequence[LayerReport]) -> list[str]:
    """Returns a group's table cells, with its widest range, worst error and total size."""
    first = layers[0]
    bounds = [end for layer in layers for end in layer.range or ()]
    errors = [layer.error for layer in layers if layer.error is not None]
    size = sum(layer.bytes for layer in layers)
    remedies = dict.fromkeys(remedy for layer in layers for remedy in layer.remedies)
    return [
        first.kind,
        first.weights,
        first.mode if first.mode != "float" else "",
        range_text((min(bounds), max(bounds)) if bounds else None),
        f"{max(errors):.4f}" if errors else "",
        size_text(size) if size else "",
        first.kernel or "",
        "; ".join([*remedies, *filter(None, [first.reason])]),
    ]


def _counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith("x") else "s"
    return f"{count} {noun}{ending * (count > 1)}"


def _fusion_summary(fused: dict[str, int] | None) -> str:
    if fused is None:
        return "Fused: not recorded for this model. compare shows what runs."

    def listed(*kinds: str) -> list[str]:
        return [_counted(fused[kind], kind) for kind in kinds if kind in fused]

    parts = listed("attention", "log_prob", "top_k", "argmax")
    if programs := listed("network", "chain"):
        inside = listed("convolution", "batch norm", "conv activation", "skip connection", "pool")
        inside += listed("product", "float product", "activation", "gate", "residual", "norm")
        parts.append(f"{' and '.join(programs)} ({', '.join(inside)})")
    return f"Fused: {', '.join(parts) or 'nothing'}"


def _place(end: FusionEnd) -> str:
    return f"{end.operation} ({end.line})" if end.line else end.operation


def leftovers_summary(leftovers: Sequence[FusionEnd]) -> Iterator[str]:
    for own in leftovers[:_MOST_ENDS]:
        times = f", {own.count} times" if own.count > 1 else ""
        yield f"Slow at {_place(own)}{times}: {own.reason}."
    if rest := leftovers[_MOST_ENDS:]:
        yield f"Slow at {_counted(len(rest), 'other place')}: see left_to_xla."


def _ends_summary(ends: Sequence[FusionEnd]) -> Iterator[str]:
    for end in ends[:_MOST_ENDS]:
        calls = f"{end.count} fused calls end" if end.count > 1 else "A fused call ends"
        yield f"{calls} at {_place(end)}: {end.reason}."
    if rest := ends[_MOST_ENDS:]:
        yield f"Fused calls end at {_counted(len(rest), 'other place')}: see fusion_ends."


def error_summary(error: float, worst_output: str | None) -> str:
    where = "" if worst_output in (None, "output") else f" in {worst_output}"
    return (
        "Output error: not measured" if math.isnan(error) else f"Output error: {error:.4f}{where}"
    )


def size_summary(float_bytes: int, int8_bytes: int) -> str:
    share = int8_bytes / float_bytes
    return f"Size: {size_text(float_bytes)} to {size_text(int8_bytes)} ({share:.0%})"


def _shown(source: Any, result: type) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(result)}
    return {name: value for name, value in vars(source).items() if name in names}


def report(model: Any) -> Report:
    """Returns what was quantized, what stayed in float and why, and how far the outputs moved."""
    record = record_of(model)
    if not is_enabled():  # It may have been quantized, or saved, where fusion was on.
        record = dataclasses.replace(
            record, fused={}, fusion_ends=(), left_to_xla=(), bfloat16_attention_from=None
        )
    fields = _shown(record, Report)
    fields["layers"] = tuple(
        dataclasses.replace(LayerReport(**_shown(row, LayerReport)), kernel=kernel)
        for row, kernel in zip(record.layers, kernels_of(record), strict=True)
    )
    return Report(**fields, bits_per_weight=record.bits_per_weight)
