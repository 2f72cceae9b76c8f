"""Finds batches on which some product errs far more than on any batch of the guard's sample."""

import collections
import math
from collections.abc import Mapping

import numpy as np

from jaxint8._calibration.fed import Fed
from jaxint8._calibration.findings import input_names
from jaxint8._calibration.sample import Entry
from jaxint8._layers import stacks
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey
from jaxint8._runtime.workers import in_parallel

_COLUMNS, _ROWS = 32, 128
_LARGEST_WEIGHT = 100  # Measured in quantization steps.
_HARMLESS, _MUCH_HARDER = 0.02, 1.5
_MOST_KEPT, _MOST_ADDED = 64, 16


class _Columns:
    """A few columns of a product's matrix, from the first group if it has several."""

    def __init__(self, kernel: np.ndarray, groups: int) -> None:
        width = kernel.shape[1] // groups
        self._matrix = np.array(kernel[:, : width : math.ceil(width / _COLUMNS)], np.float32)
        squares = np.square(self._matrix, dtype=np.float64)
        self._energy, self._steps = squares.sum(), squares.max(0).sum() / _LARGEST_WEIGHT**2

    @np.errstate(all="ignore")
    def expected_error(self, rows: np.ndarray) -> float:
        """Estimates the relative error of round-to-nearest, with each row counting equally."""
        rows = rows[:: max(len(rows) // _ROWS, 1) | 1, : len(self._matrix)]
        steps = (rows.max(1, initial=0).astype(float) - rows.min(1, initial=0)) / 255
        sizes, signals = (
            np.einsum("mk,mk->m", x, x, dtype=float) for x in (rows, rows @ self._matrix)
        )
        noises = (steps**2 * self._energy + sizes * self._steps) / 12
        ratios = np.fmin(noises / signals, 1)[sizes > 0]
        return math.sqrt(ratios.mean()) if len(ratios) else 0.0


class HardBatches:
    """Tracks each product's hardest batch outside the sample. Offer every batch once."""

    def __init__(self, host: Host, survey: Survey) -> None:
        self._host, self._columns = host, dict[str, _Columns]()
        self._specs = {
            name: spec
            for spec in survey.layers.values()
            for number in range(len(spec.shapes))
            for name in input_names(spec, number)
        }
        self._measured = collections.defaultdict[str, float](lambda: _HARMLESS)
        self._hardest: dict[str, tuple[float, Entry]] = {}

    def _columns_of(self, name: str) -> _Columns:
        if name not in self._columns:
            spec = self._specs[name]
            groups = spec.geometry().channel_groups
            by_product = stacks.float_matrices(spec, self._host.float_params(spec))
            for number, by_slice in enumerate(by_product):
                columns = (_Columns(kernel, groups) for kernel, _ in by_slice)
                self._columns |= zip(input_names(spec, number), columns, strict=True)
        return self._columns[name]

    def offer(self, entry: Entry, inputs: Mapping[str, Fed], is_measured: bool) -> None:
        errors = in_parallel(
            lambda pair: pair[0].expected_error(pair[1].rows),
            [(self._columns_of(name), fed) for name, fed in inputs.items()],
            sum(fed.values.size for fed in inputs.values()),
        )
        for name, error in zip(inputs, errors, strict=True):
            if is_measured:
                self._measured[name] = max(self._measured[name], error)
            elif error > self._hardest.get(name, (_HARMLESS,))[0]:
                self._hardest[name] = error, entry
        while len({kept.fingerprint for _, kept in self._hardest.values()}) > _MOST_KEPT:
            del self._hardest[min(self._hardest, key=lambda name: self._hardest[name][0])]

    def unmeasured(self) -> list[Entry]:
        """Returns the batches to add to the sample, hardest first.

        They at most about double its work.
        """
        harder = [(own / self._measured[name], kept) for name, (own, kept) in self._hardest.items()]
        added: dict[bytes, Entry] = {}
        for ratio, entry in sorted(harder, key=lambda pair: -pair[0]):
            has_room = len(added) < _MOST_ADDED and sum(own.load for own in added.values()) < 1
            if ratio > _MUCH_HARDER and has_room:
                added[entry.fingerprint] = entry
        return list(added.values())
