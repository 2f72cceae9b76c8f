"""The record of a quantization that is stored with the model, and its form as JSON.

Files hold that JSON, so every key is spelt out here: a new field changes no file by itself.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from jaxint8._fusion.ends import FusionEnd
from jaxint8._fusion.precision import Permits

# A stored model may name a fusion rule whose work another one does.
_MERGED_RULES = {"chain": "program", "network": "program"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One product of a layer, or some weights that were left alone. See docs/api.md."""

    name: str
    input: str | None = None
    kind: str
    mode: str
    weights: str = "int8"
    range: tuple[float, float] | None = None
    remedies: tuple[str, ...] = ()
    error: float | None = None
    bytes: int
    multiply_adds: int | None = None
    kernel: str | None = None
    reason: str | None

    def __post_init__(self) -> None:
        """Marks a float layer's weights as float, since earlier releases stored only the mode."""
        if self.mode == "float":
            vars(self)["weights"] = "float"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"weights": "int8"} | state)
        self.__post_init__()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row(LayerReport):
    """A `LayerReport` as stored, with the shape from which `report` finds this machine's kernel."""

    product_shape: tuple[int, int, int] | None = None
    weight_count: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    layers: tuple[Row, ...]
    int8_share: float
    float_bytes: int
    bytes: int
    output_error: float
    tolerance: float | None = None
    float_score: float | None = None
    score: float | None = None
    call: Any = None  # An encoded tree of the method, a batch's shapes and the replaced shapes.
    # The rest changes no result, and readers of version 1 ignore it.
    worst_output: str | None = None
    held_out_rows: int | None = None
    caveats: tuple[str, ...] = ()
    fused: dict[str, int] | None = None
    unread: tuple[str, ...] | None = None  # The parameters that the call did not use.
    ran_function: bool = False  # Whether calibration ran a function, which `call` cannot hold.
    # A reader that ignores this keeps attention in float32, which is slower and no less accurate.
    bfloat16_attention_from: int | None = None
    # The fusion rules that failed on this model or disagreed with it unfused, and why.
    fusion_left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    fusion_ends: tuple[FusionEnd, ...] = ()
    left_to_xla: tuple[FusionEnd, ...] = ()
    # For each convolution, its groups and then its encoded window, on which its kernel depends.
    windows: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    @property
    def permits(self) -> Permits:
        later = [_MERGED_RULES[name] for name in self.fusion_left_out if name in _MERGED_RULES]
        return Permits(self.bfloat16_attention_from, (*self.fusion_left_out, *later))

    @property
    def bits_per_weight(self) -> float | None:
        """The mean bits per weight over all layers, or None if the record has no weight counts."""
        counts = [row.weight_count for row in self.layers if row.bytes]
        if not all(counts) or not counts:
            return None
        return 8 * sum(row.bytes for row in self.layers) / sum(filter(None, counts))

    def dumps(self) -> str:
        return json.dumps(encode_record(self))

    @staticmethod
    def loads(text: str) -> "Record":
        document = json.loads(text)
        # A model pickled by version 0.1 holds the record alone.
        return decode_record(document if "record" in document else {"record": document})


_ROW_KEYS = (
    *("name", "input", "kind", "mode", "range", "remedies", "error", "bytes"),
    *("multiply_adds", "product_shape", "reason", "weights", "weight_count"),
)
_LISTS_OF_ENDS = ("fusion_ends", "left_to_xla")
_END_KEYS = ("operation", "line", "reason", "count")
_KEYS = ("int8_share", "float_bytes", "bytes", "output_error", "tolerance", "float_score", "score")
_NOTE_KEYS = (
    *("worst_output", "held_out_rows", "caveats", "fused", "unread", "ran_function"),
    *("bfloat16_attention_from", "fusion_left_out", "windows"),
)


def _values(fields: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    found = {key: fields[key] for key in keys if key in fields}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in found.items()}


def encode_record(record: Record) -> dict[str, Any]:
    """Returns the "record" and "notes" entries of a file's document."""
    rows = [_values(vars(row), _ROW_KEYS) for row in record.layers]
    return {
        "record": {"layers": rows, **_values(vars(record), _KEYS), "call": record.call},
        "notes": _values(vars(record), _NOTE_KEYS)
        | {key: list(map(vars, getattr(record, key))) for key in _LISTS_OF_ENDS},
    }


def decode_record(document: Mapping[str, Any]) -> Record:
    fields, notes = document["record"], _values(document.get("notes", {}), _NOTE_KEYS)
    rows = tuple(Row(**_values(row, _ROW_KEYS)) for row in fields["layers"])
    for key in _LISTS_OF_ENDS:
        ends = document.get("notes", {}).get(key, ())
        notes[key] = tuple(FusionEnd(**_values(end, _END_KEYS)) for end in ends)
    notes["windows"] = {name: tuple(own) for name, own in notes.get("windows", {}).items()}
    return Record(layers=rows, call=fields["call"], **_values(fields, _KEYS), **notes)


@functools.lru_cache(maxsize=32)
def permits_in(record: str | None) -> Permits | None:
    """Returns a record's fusion permits, or None for the defaults.

    It is cached, since every eager call asks.
    """
    permits = Record.loads(record).permits if record else None
    return None if permits == Permits() else permits
