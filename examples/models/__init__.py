"""Trained models in stock Flax, each with data and a metric. None of them imports jaxint8.

Every model module has `load(...) -> Example`. To score a linen example:

    model, variables, _, batches, metric_fn = pydoc_lm.load()
    args = [b if isinstance(b, tuple) else (b,) for b in batches]
    metric_fn([model.apply(variables, *a) for a in args])

An NNX example has `variables=None` and is called as `model(*a)`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Batch = np.ndarray | tuple[np.ndarray, ...]
"""The model's one argument, or a tuple of its positional arguments."""


class Example(NamedTuple):
    """A trained model, calibration data, disjoint evaluation data and a way to score it."""

    model: Any
    variables: Any
    calibration_batches: Sequence[Batch]
    eval_batches: Sequence[Batch]
    metric_fn: Callable[[Sequence[Any]], dict[str, float]]
    """Takes the model's outputs for all of `eval_batches`, in order."""
