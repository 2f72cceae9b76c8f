"""What is timed: one model in JAX and in ONNX, with its data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.peers import Feed

Batch = tuple[np.ndarray, ...]
"""The JAX model's arguments. Each has the batch as its first axis."""


@dataclass(frozen=True)
class Variant:
    """Another spelling of a subject's function, which is also quantized and raced."""

    model: Any
    variables: Any
    convert: Callable[[Batch], Batch] = lambda batch: batch  # From the subject's arguments.
    is_pytree: bool = False  # Then `variables` is the model itself, and `model` only calls it.


@dataclass(frozen=True, eq=False)
class Subject:
    """A model with one output, whose last axis holds the vectors that are compared."""

    name: str
    model: Any  # A linen module, or a function of the variables and a batch.
    variables: Any
    calibration: list[Batch]
    held_out: dict[str, list[Batch]]  # By the name of their shape. The first of each is timed.
    onnx_model: Any  # The same function, in float, for every shape in `held_out` and for one row.
    feed: Callable[..., Feed]  # From the JAX model's arguments to the ONNX model's.
    # From `onnx_model` and `calibration_feeds()` to ONNX Runtime's INT8 model.
    onnxruntime_recipe: Callable[[Any, list[Feed]], Any]
    is_transformer: bool = True
    classifies: bool = False  # Then it is scored by KL divergence, and not by cosine.
    # From the ONNX model's output to the JAX model's. Like `feed`, it is not timed.
    restore: Callable[[np.ndarray], np.ndarray] = np.asarray
    options: dict[str, Any] = field(default_factory=dict)  # For `jaxint8.quantize`.
    # By contestant. Each is built only if it races.
    variants: dict[str, Callable[[], Variant]] = field(default_factory=dict)

    def calibration_feeds(self) -> list[Feed]:
        """Returns one feed for each row, since NNCF averages the ranges of its samples."""
        rows = (row for batch in self.calibration for row in zip(*batch, strict=True))
        return [self.feed(*(x[None] for x in row)) for row in rows]
