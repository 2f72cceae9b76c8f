"""Names the weights of a Keras model, and matches them with those of another instance."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxint8._models.mismatch import Mismatch


def _nested_paths(layer: Any, outer: tuple[str, ...] = ()) -> Iterator[tuple[int, str]]:
    for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
        yield id(variable), "/".join((*outer, variable.name))
    for inner in layer._layers:
        yield from _nested_paths(inner, (*outer, inner.name))


def names_of(model: Any) -> list[str]:
    """Returns a distinct name for each of `model.weights`, which is its Keras path if possible.

    Keras leaves a functional model's name out of its weights' paths, so two may be equal. Those
    are named after all the layers around them instead, and numbered if they still are.
    """
    weights, nested = model.weights, dict(reversed(list(_nested_paths(model))))
    counts = collections.Counter(own.path for own in weights)
    paths = [own.path if counts[own.path] == 1 else nested[id(own)] for own in weights]
    seen = collections.Counter[str]()
    names = []
    for path in paths:
        seen[path] += 1
        names.append(path if seen[path] == 1 else f"{path}#{seen[path]}")
    return names


def _stem(name: str) -> list[str]:
    """The names of a weight and its layer, without the numbers that Keras adds."""
    return [re.sub(r"(_\d+)*(#\d+)?$", "", part) for part in name.split("/")[-2:]]


def matched(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    """Returns, for each of our weights, its name in another instance of the same definition.

    Keras numbers unnamed layers through the whole process, so `dense` may be `dense_7` there.
    Weights are then matched by their order, as in Keras's own files.
    """
    if set(ours) == set(theirs):
        return list(ours)
    if len(ours) != len(theirs):
        raise Mismatch(f"it has {len(theirs)} weights, and the model has {len(ours)}")
    for own, other in zip(ours, theirs, strict=True):
        if any(a != b for a, b in zip(_stem(own)[::-1], _stem(other)[::-1], strict=False)):
            raise Mismatch(f"it has '{other}' where the model has '{own}'")
    return list(theirs)
