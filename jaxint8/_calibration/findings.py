"""Holds the results of calibration, which the public `Calibration` wraps."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._layers.kind import LayerSpec
from jaxint8._running.batches import Batch


def input_names(spec: LayerSpec, product: int) -> list[str]:
    """Returns the calibration's name for one product's input, in each slice of the stack."""
    name = f"{spec.name}:{spec.kind.inputs[product]}"
    return [f"{name}{list(at)}" if at else name for at in np.ndindex(spec.stack)]


@dataclasses.dataclass
class Workload:
    """The work that the model did on the calibration data.

    Attributes:
        rows: For each layer that ran, the rows that went through each of its products in all.
        call_shapes: For each layer that ran, the (rows, steps) of its last call.
        windows: For each convolution, its groups and then the encoded window of its last call.
        refused: The layers that could not be probed, and why.
        partly_run: The layers that are also called in a branch or a loop that never ran.
    """

    batches: int = 0
    examples: int = 0  # Counted along each batch's first axis, or 0 if unknown.
    other_multiply_adds: int = 0
    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    call_shapes: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    partly_run: list[str] = dataclasses.field(default_factory=list)
    windows: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles a workload. Fields that an earlier release lacked get their defaults."""
        vars(self).update(vars(Workload()) | state)


@dataclasses.dataclass
class Findings:
    """The ranges, statistics and sample of batches that calibration keeps.

    Attributes:
        first_shapes: The shapes of the batch that the layers were found with.
        sample: The batches that the guard measures on. Nothing is fitted to the first `held_out`.
            It is empty, as the statistics are, if the batches were only shapes.
        method: The method's name, None for the plain call, a function, or False for a function that
            was not saved.
        edited: The inputs whose ranges were set by hand.
    """

    ranges: dict[str, tuple[float, float]]
    statistics: dict[str, InputStatistics]
    first_shapes: Batch
    sample: Sequence[Batch]
    held_out: int
    workload: Workload
    method: Any
    edited: set[str] = dataclasses.field(default_factory=set)
