"""Passes weight references through a JAX transformation, which accepts only pytrees of arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxint8._weights.reference import Reference, is_reference


class _Numbering:
    """Numbers objects by identity, which is how references compare their leaves and indices."""

    def __init__(self, known: Sequence[Any] = ()) -> None:
        self.objects = list(known)
        self._numbers = {id(own): number for number, own in enumerate(known)}

    def __call__(self, own: Any) -> int:
        number = self._numbers.setdefault(id(own), len(self.objects))
        if number == len(self.objects):
            self.objects.append(own)
        return number


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parcel:
    """A pytree of operands or results, without the weights that its references point to.

    Attributes:
        entries: For each value, its number among `arrays`, or the numbered fields of a reference.
    """

    arrays: list[Any]
    entries: tuple[Any, ...] = dataclasses.field(metadata={"static": True})

    def opened(self, leaves: Sequence[Any]) -> list[Any]:
        return [
            self.arrays[entry]
            if isinstance(entry, int)
            else Reference(*Reference(*entry).fields(leaves.__getitem__, self.arrays.__getitem__))
            for entry in self.entries
        ]


def packed(values: Sequence[Any], known: Sequence[Any] = ()) -> tuple[Parcel, list[Any]]:
    """Returns a `Parcel` of the values, and the leaves that open it, the `known` ones first."""
    leaves, arrays = _Numbering(known), _Numbering()
    entries = tuple(x.fields(leaves, arrays) if is_reference(x) else arrays(x) for x in values)
    return Parcel(arrays.objects, entries), leaves.objects
