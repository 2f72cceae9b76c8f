"""What is timed: one pretrained model in Flax and in ONNX, with its data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.peers import Feed

Batch = tuple[np.ndarray, ...]
"""The Flax model's arguments. Each has the batch as its first axis."""


@dataclass(frozen=True)
class Subject:
    """A model with one output, whose last axis holds the vectors that are compared."""

    name: str
    model: Any
    variables: Any
    calibration: list[Batch]
    held_out: dict[str, list[Batch]]  # By the name of their shape. The first of each is timed.
    onnx_model: Any  # The same function, in float, with free batch and length.
    feed: Callable[..., Feed]  # From the Flax model's arguments to the ONNX model's.
    # From `onnx_model` and `calibration_feeds()` to ONNX Runtime's INT8 model.
    onnxruntime_recipe: Callable[[Any, list[Feed]], Any]
    is_transformer: bool = True
    classifies: bool = False  # Then it is scored by KL divergence, and not by cosine.
    # The same model in other libraries, each as a function and its parameters.
    ports: dict[str, tuple[Callable[..., Any], Any]] = field(default_factory=dict)

    def calibration_feeds(self) -> list[Feed]:
        """A row at a time, since NNCF averages the ranges of its samples."""
        rows = (row for batch in self.calibration for row in zip(*batch, strict=True))
        return [self.feed(*(x[None] for x in row)) for row in rows]
