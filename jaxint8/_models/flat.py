"""Defines the quantized form of a callable pytree, such as an Equinox model.

`jit` flattens its arguments on every call, and runs Python for each node of a custom class. So the
model is flattened once, here, and is rebuilt only when it is traced or called eagerly.
"""

import dataclasses
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import jax

from jaxint8._models.entry import call_quantized
from jaxint8._weights.quantized import is_quantized, quantized_in


@dataclasses.dataclass(eq=False, repr=False)
class Outline:
    """Everything in a model but its arrays.

    Attributes:
        leaves: The leaves that are not arrays, with None in place of each array.
        record: The report of the whole model, as JSON.
        is_whole: Whether this is that model, and not one of its sub-modules or methods.
        method: The function that calibration ran. Only `compare` reads it, and pickles omit it.
    """

    name: str
    structure: Any
    leaves: tuple[Any, ...]
    record: str | None
    is_whole: bool
    method: Any = None
    _twins: object = dataclasses.field(default_factory=object, init=False)

    def _key(self) -> tuple[Any, ...]:
        types = tuple(map(type, self.leaves))
        return self.record, self.is_whole, types, self.leaves, self.structure

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Outline):
            return NotImplemented
        # `jit` compares on every call, so outlines that proved equal once share a token.
        if self._twins is not other._twins and self._key() == other._key():
            self._twins = other._twins = min(self._twins, other._twins, key=id)
        return self._twins is other._twins

    def __hash__(self) -> int:
        return hash(self.record)

    def __repr__(self) -> str:
        return self.name


class FlatModel:
    """A quantized model that is a pytree of plain arrays. Use it like the model it was made from.

    Its methods and sub-modules run in INT8 too. It cannot be changed in place.
    """

    __slots__ = ("__weakref__", "_flat_arrays", "_flat_outline")
    _flat_arrays: tuple[Any, ...]
    _flat_outline: Outline

    def __init__(self, outline: Outline, arrays: Sequence[Any]) -> None:
        object.__setattr__(self, "_flat_outline", outline)
        object.__setattr__(self, "_flat_arrays", tuple(arrays))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        call.__name__ = self._flat_outline.name
        return call_quantized(
            call, unflattened(self), args, kwargs, self._flat_outline.record, True
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_flat_")):
            raise AttributeError(name)
        model = unflattened(self)
        value = getattr(model, name)
        if inspect.ismethod(value) and value.__self__ is model:  # Equinox's are pytrees already.
            value = jax.tree_util.Partial(value.__func__, model)
        return _with_flat_parts(value, self._flat_outline.record)

    def __getitem__(self, key: Any) -> Any:
        return _with_flat_parts(unflattened(self)[key], self._flat_outline.record)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"A quantized model is immutable. Set '{name}' in the float model, and quantize that."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return flattened, (
            unflattened(self),
            self._flat_outline.record,
            self._flat_outline.is_whole,
        )

    def __repr__(self) -> str:
        return f"Quantized({self._flat_outline.name})"


jax.tree_util.register_pytree_node(
    FlatModel, operator.attrgetter("_flat_arrays", "_flat_outline"), FlatModel
)


def is_flat(node: Any) -> bool:
    return isinstance(node, FlatModel)


def flattened(model: Any, record: str | None, is_whole: bool, method: Any = None) -> FlatModel:
    leaves, structure = jax.tree.flatten(model)
    others = tuple(None if isinstance(leaf, jax.Array | jax.Ref) else leaf for leaf in leaves)
    arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is None]
    outline = Outline(type(model).__name__, structure, others, record, is_whole, method)
    return FlatModel(outline, arrays)


def unflattened(model: FlatModel) -> Any:
    """Returns the model in its own classes, with quantized weights in place of some arrays."""
    arrays, outline = iter(model._flat_arrays), model._flat_outline
    return outline.structure.unflatten(next(arrays) if x is None else x for x in outline.leaves)


def _with_flat_parts(value: Any, record: str | None) -> Any:
    """Returns the value with a flat model in place of each callable that has quantized weights."""

    def part(node: Any) -> Any:
        return flattened(node, record, False) if callable(node) and quantized_in(node) else node

    if not quantized_in(value):
        return value
    return jax.tree.map(part, value, is_leaf=lambda node: callable(node) or is_quantized(node))
