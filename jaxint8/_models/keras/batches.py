"""Reads batches as Keras's `predict` does."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras

from jaxint8._models.api import Arguments


def _input_count(model: Any) -> int | None:
    """Returns the number of arrays that the model was built for, if Keras recorded it."""
    if isinstance(inputs := getattr(model, "inputs", None), list):
        return len(inputs)
    shapes = (keras.Layer.get_build_config(model) or {}).get("input_shape")
    if not isinstance(shapes, tuple | list | dict):
        return None
    return len(keras.tree.flatten(keras.tree.map_shape_structure(len, shapes)))


def _takes_several(model: Any) -> bool:
    parameters = inspect.signature(model.call).parameters.values()
    positional = [own for own in parameters if own.kind <= own.POSITIONAL_OR_KEYWORD]
    return sum(own.default is own.empty for own in positional) > 1


def readings(model: Any, method: Any, batch: Any) -> list[Arguments]:
    """Returns the calls that a batch may stand for, as `Api.readings` does.

    A dict or a sequence is the model's one argument, or else `(x, y)` or `(x, y, sample_weight)`.
    A call that needs more arguments takes them as a Flax model's does.
    """
    if isinstance(batch, Mapping):
        return [((), batch), ((dict(batch),), {})]
    whole: Arguments = (batch,), {}
    if not isinstance(batch, tuple | list):
        return [whole]
    if method is not None or _takes_several(model):
        return [(batch, {})]
    if not 1 <= len(batch) <= 3 or isinstance(batch[0], str | bytes):
        return [whole]
    unlabelled: Arguments = (batch[0],), {}
    count = _input_count(model)
    if count is None or len(keras.tree.flatten(batch)) <= count:
        return [whole, unlabelled]
    return [unlabelled, whole, unlabelled]
