"""The result of `calibrate`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxint8._calibration import file
from jaxint8._calibration.findings import Findings
from jaxint8._calibration.findings import Workload as Workload  # Where pickles look for it.
from jaxint8._calibration.plot import plot_histograms
from jaxint8._files.container import FilePath
from jaxint8._ops.checks import value_range
from jaxint8._table import Table, Tabular, range_text


class Calibration(Tabular, Mapping[str, tuple[float, float]]):
    """Maps each input, such as "lstm0:hidden", to its static `(low, high)` range.

    Assign to an entry to edit it, which also makes that input static under `activations="auto"`.
    A calibration also holds each input's statistics and some of the batches,
    which `quantize` measures on, so a saved one contains some of your data.
    """

    def __init__(self, found: Findings) -> None:
        self._found = found

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._found = state["_found"] if "_found" in state else file.from_pickle_1(state)

    def __getitem__(self, name: str) -> tuple[float, float]:
        if name not in self._found.ranges:
            raise KeyError(f"No input is named {name!r}. The inputs are: {', '.join(self)}.")
        return self._found.ranges[name]

    def __setitem__(self, name: str, bounds: tuple[float, float]) -> None:
        self[name]
        self._found.ranges[name] = checked_range(f"The range of {name!r}", bounds)
        self._found.edited.add(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._found.ranges)

    def __len__(self) -> int:
        return len(self._found.ranges)

    def histogram(self, name: str, bins: int = 100) -> tuple[np.ndarray, np.ndarray]:
        """Returns the counts and edges of one input's values, as `np.histogram` does."""
        self[name]
        if isinstance(bins, int | np.integer) and bins > 1 << 24:
            raise ValueError(f"bins must be at most 2^24, but is {bins}.")
        return self._found.statistics[name].histogram.rebinned(bins)

    def plot(self, names: str | Sequence[str] | None = None) -> Any:
        """Returns a Matplotlib figure of the histograms and ranges of `names`, or of all inputs."""
        names = [names] if isinstance(names, str) else list(self if names is None else names)
        return plot_histograms({name: (*self.histogram(name), self[name]) for name in names})

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Returns each input's range, the extremes that were seen, and its number of rows."""
        return {
            name: {
                "range": list(self[name]),
                "seen": list(seen.histogram.extent()),
                "rows": seen.extremes.count,
            }
            for name, seen in self._found.statistics.items()
        }

    def _table(self) -> Table:
        rows = [
            [name, range_text(entry["range"]), range_text(entry["seen"]), f"{entry['rows']:,}"]
            for name, entry in self.to_dict().items()
        ]
        summary = f"Inputs: {len(self)}. Batches: {self._found.workload.batches}."
        return Table(["input", "range", "seen", "rows"], rows, ["rows"], [summary])

    def save(self, path: FilePath) -> None:
        """Saves the calibration as one safetensors file, atomically."""
        file.write(path, self._found)

    @classmethod
    def load(cls, path: FilePath) -> "Calibration":
        """Reads a calibration that `save` wrote."""
        return cls(file.read(path))


def findings_of(calibration: Calibration) -> Findings:
    return calibration._found


def checked_range(name: str, bounds: Any) -> tuple[float, float]:
    checked = value_range(name, bounds)
    if checked is None:
        raise TypeError(f"{name} must be a (low, high) pair, but is None.")
    return float(bounds[0]), float(bounds[1])
