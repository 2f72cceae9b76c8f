"""The result of `calibrate`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxint8._calibration.batches import Batch
from jaxint8._calibration.plot import plot_histograms
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._files import container, trees
from jaxint8._files.container import FilePath
from jaxint8._layers.kind import LayerSpec
from jaxint8._ops.checks import value_range
from jaxint8._table import Table, Tabular, range_text

_WORKLOAD_KEYS = ("batches", "other_multiply_adds", "rows", "call_shapes", "refused")  # In files.


def input_names(spec: LayerSpec, product: int) -> list[str]:
    """The calibration's name for one product's input, in each slice of the stack."""
    name = f"{spec.name}:{spec.kind.inputs[product]}"
    return [f"{name}{list(at)}" if at else name for at in np.ndindex(spec.stack)]


@dataclasses.dataclass
class Workload:
    """What the model did on the data.

    Attributes:
        rows: For each layer that ran, the rows that went through each of its products in all.
        call_shapes: For each of those, the (rows, steps) of its last call.
        refused: The layers that could not be probed, and why.
    """

    batches: int = 0
    other_multiply_adds: int = 0
    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    call_shapes: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)


class Calibration(Tabular, Mapping[str, tuple[float, float]]):
    """Maps each input, such as "lstm0:hidden", to its static `(low, high)` range.

    Assign to an entry to edit it. A calibration also holds each input's statistics and a few of
    the batches, which `quantize` measures on, so a saved one contains some of your data.
    """

    def __init__(
        self,
        ranges: dict[str, tuple[float, float]],
        statistics: dict[str, InputStatistics],
        first_shapes: Batch,
        sample: Sequence[Batch],
        workload: Workload,
        method: Any,
    ) -> None:
        self._ranges, self._statistics = ranges, statistics
        self._first_shapes = first_shapes  # Of the batch that the layers were found with.
        self._sample, self._workload, self._method = sample, workload, method

    def __getitem__(self, name: str) -> tuple[float, float]:
        if name not in self._ranges:
            raise KeyError(f"No input is named {name!r}. The inputs are: {', '.join(self)}.")
        return self._ranges[name]

    def __setitem__(self, name: str, bounds: tuple[float, float]) -> None:
        self[name]
        self._ranges[name] = checked_range(f"The range of {name!r}", bounds)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranges)

    def __len__(self) -> int:
        return len(self._ranges)

    def histogram(self, name: str, bins: int = 100) -> tuple[np.ndarray, np.ndarray]:
        """The counts and edges of one input's values, as `np.histogram` gives them."""
        self[name]
        return self._statistics[name].histogram.rebinned(bins)

    def plot(self, names: str | Sequence[str] | None = None) -> Any:
        """A Matplotlib figure of the histograms and ranges of `names`, or of every input."""
        names = [names] if isinstance(names, str) else list(self if names is None else names)
        return plot_histograms({name: (*self.histogram(name), self[name]) for name in names})

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Each input's range, the extremes that were seen, and its number of rows."""
        return {
            name: {
                "range": list(self[name]),
                "seen": list(seen.histogram.extent()),
                "rows": seen.count,
            }
            for name, seen in self._statistics.items()
        }

    def _table(self) -> Table:
        rows = [
            [name, range_text(entry["range"]), range_text(entry["seen"]), f"{entry['rows']:,}"]
            for name, entry in self.to_dict().items()
        ]
        summary = f"Inputs: {len(self)}. Batches: {self._workload.batches}."
        return Table(["input", "range", "seen", "rows"], rows, ["rows"], [summary])

    def save(self, path: FilePath) -> None:
        """Saves it as one safetensors file, atomically."""
        tensors: dict[str, np.ndarray] = {}
        contents = {
            "ranges": self._ranges,
            "statistics": {name: seen.to_arrays() for name, seen in self._statistics.items()},
            "first_shapes": tuple(self._first_shapes),
            "sample": [tuple(batch) for batch in self._sample],
            "workload": {key: getattr(self._workload, key) for key in _WORKLOAD_KEYS},
            # A function cannot be saved. `quantize` asks for it again.
            "method": self._method if isinstance(self._method, str | None) else False,
        }
        container.write(
            path, "calibration", trees.encode(contents, "calibration", tensors), tensors
        )

    @classmethod
    def load(cls, path: FilePath) -> "Calibration":
        """Reads a file from `save`."""
        document, tensors = container.read(path, "calibration")
        try:
            contents = trees.decode(document, tensors)
            return cls(
                contents["ranges"],
                {n: InputStatistics.from_arrays(a) for n, a in contents["statistics"].items()},
                Batch(*contents["first_shapes"]),
                [Batch(*batch) for batch in contents["sample"]],
                Workload(**{key: contents["workload"][key] for key in _WORKLOAD_KEYS}),
                contents["method"],
            )
        except (LookupError, TypeError, ValueError) as error:
            raise container.malformed(path, error) from error


def checked_range(name: str, bounds: Any) -> tuple[float, float]:
    checked = value_range(name, bounds)
    if checked is None:
        raise TypeError(f"{name} must be a (low, high) pair, but is None.")
    return float(bounds[0]), float(bounds[1])
