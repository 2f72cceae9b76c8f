"""Measures the share of each layer's input that its static range clips."""

import collections
from collections.abc import Sequence

import numpy as np

from jaxint8._layers import stacks
from jaxint8._layers.layer import from_state
from jaxint8._models.host import Host
from jaxint8._numerics.activations import smooth
from jaxint8._ops.product import unbundled
from jaxint8._running.listening import Call


class Clipping:
    """Counts the input values that lie outside each static range.

    It takes the float model's inputs, so that clipping in one layer cannot hide it in the next.
    """

    def __init__(self, quantized: Host) -> None:
        # For each input with a static range, the range and smoothing of each stacked layer.
        self._ranges = {
            f"{spec.name}:{name}": stacks.slices(
                (own.input_range, unbundled(own).smoothing), spec.stack
            )
            for spec in quantized.frozen
            for name, own in zip(
                spec.kind.inputs, from_state(spec, quantized.frozen_state(spec)), strict=True
            )
            if own.input_range is not None
        }
        self._counts: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2, int))

    @property
    def has_ranges(self) -> bool:
        return bool(self._ranges)

    def count(self, calls: Sequence[Call]) -> None:
        for call in calls:
            for name, rows in zip(call.spec.kind.inputs, call.inputs, strict=False):
                if (key := f"{call.spec.name}:{name}") in self._ranges and rows.size:
                    bounds, smoothing = self._ranges[key][call.position]
                    low, high = min(bounds[0], 0), max(bounds[1], 0)
                    x, half_a_step = smooth(rows, smoothing), (high - low) / 510
                    beyond = (x < low - half_a_step) | (x > high + half_a_step)
                    self._counts[key] += np.count_nonzero(beyond), x.size

    def shares(self) -> dict[str, float]:
        return {key: float(beyond / total) for key, (beyond, total) in self._counts.items()}
